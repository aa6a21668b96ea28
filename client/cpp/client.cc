// Implements Client, except for Connect and ConnectAll, which need gRPC.
#include "attnd/client.h"

#include <cstdlib>

#include "client/cpp/cluster/cluster.h"
#include "client/cpp/errors.h"
#include "client/cpp/session.h"
#include "common/status.h"
#include "proto/api/step_validation.h"

namespace attnd {

absl::StatusOr<Client> Client::Over(std::shared_ptr<Service> service) {
  Client client(Session::Create(std::move(service)));
  ATTND_RETURN_IF_ERROR(client.GetInfo().status());
  return client;
}

absl::StatusOr<Client> Client::OverAll(ServerList servers, int64_t split) {
  ATTND_RETURN_IF_ERROR(CheckRange("split", split, 0, kMaxSequenceTokens));
  const auto cluster = std::make_shared<Cluster>(std::move(servers), split);
  Client client(Session::Create(cluster, /*is_cluster=*/true));
  ATTND_RETURN_IF_ERROR(client.GetInfo().status());
  client.cluster_ = cluster.get();
  return client;
}

absl::StatusOr<Cluster*> Client::GetReadyCluster() const {
  if (cluster_ == nullptr)
    return absl::FailedPreconditionError(
        "this client has one server; expected a client from ConnectAll (connect_all)");
  ATTND_RETURN_IF_ERROR(session_->GetReadyService().status());
  return cluster_;
}

absl::StatusOr<std::vector<std::string>> Client::Servers() const {
  ATTND_ASSIGN_OR_RETURN(Cluster* const cluster, GetReadyCluster());
  return cluster->ListServers();
}

absl::StatusOr<std::vector<std::string>> Client::ServersOf(const Sequence& sequence) const {
  ATTND_ASSIGN_OR_RETURN(Cluster* const cluster, GetReadyCluster());
  return cluster->GetShardServers(sequence.handle());
}

absl::Status Client::Drain(const std::string& address, std::chrono::milliseconds timeout) const {
  ATTND_ASSIGN_OR_RETURN(Cluster* const cluster, GetReadyCluster());
  ATTND_RETURN_IF_ERROR(cluster->SetDraining(address, true));
  return cluster->MigrateSequencesFrom(address, timeout);
}

absl::Status Client::Undrain(const std::string& address) const {
  ATTND_ASSIGN_OR_RETURN(Cluster* const cluster, GetReadyCluster());
  return cluster->SetDraining(address, false);
}

absl::StatusOr<ServerInfo> Client::GetInfo() const { return session_->GetInfo(); }

absl::StatusOr<Model> Client::CreateModel(const ModelSpec& spec) const {
  return RunSingleModelCall({.operation = ModelCall::Operation::kCreate, .models = {spec}});
}

absl::StatusOr<Model> Client::GetModel(const std::string& name) const {
  return RunSingleModelCall({.operation = ModelCall::Operation::kGet, .names = {name}});
}

absl::StatusOr<Model> Client::RunSingleModelCall(const ModelCall& call) const {
  ATTND_ASSIGN_OR_RETURN(std::vector<ModelInfo> infos, session_->RunModelCall(call));
  ATTND_RETURN_IF_ERROR(CheckSingleResult("models", infos.size()));
  return Model(session_, std::move(infos[0]));
}

absl::StatusOr<std::vector<ModelInfo>> Client::ListModels() const {
  return session_->RunModelCall({.operation = ModelCall::Operation::kGet});
}

absl::Status Client::DeleteModel(const std::string& name) const {
  return session_->RunModelCall({.operation = ModelCall::Operation::kDelete, .names = {name}})
      .status();
}

bool Client::SharesMemory() const {
  return session_->GetReadyService().ok() && session_->transport_hooks().SharesMemory();
}

absl::StatusOr<std::shared_ptr<std::byte>> Client::Allocate(int64_t bytes) const {
  ATTND_RETURN_IF_ERROR(CheckRange("the size in bytes", bytes, 0, int64_t{1} << 46));
  ATTND_RETURN_IF_ERROR(session_->GetReadyService().status());
  if (std::shared_ptr<std::byte> shared_memory = session_->transport_hooks().AllocateShared(bytes))
    return shared_memory;
  void* const heap_memory = std::aligned_alloc(64, RoundUp(Max(bytes, 1), 64));
  if (heap_memory == nullptr)
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(heap_memory), std::free);
}

absl::StatusOr<StepTimes> Client::Attention(const AttentionArgs& args) const {
  ATTND_ASSIGN_OR_RETURN(Service* const service, session_->GetReadyService());
  ATTND_RETURN_IF_ERROR(CheckAttentionShapes(args).status());
  ATTND_RETURN_IF_ERROR(CheckTensor("out", args.output.out, args.output_shape()));
  if (args.input_bytes() > kMaxMessageBytes) {
    return InvalidArgumentError(
        "the tensors have %d bytes; expected at most %d, so send fewer rows or heads at once",
        args.input_bytes(), kMaxMessageBytes);
  }
  return service->RunAttention(args);
}

}  // namespace attnd
