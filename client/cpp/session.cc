#include "client/cpp/session.h"

#include <unistd.h>

#include "client/cpp/errors.h"
#include "common/random_id.h"
#include "common/status.h"
#include "proto/api/model_comparison.h"

namespace attnd {
namespace {

TransportHooks& FindTransportHooks(Service& service) {
  // It is never destroyed, because a session may outlive static objects.
  static auto* const default_hooks = new TransportHooks();
  auto* const hooks = dynamic_cast<TransportHooks*>(&service);
  return hooks != nullptr ? *hooks : *default_hooks;
}

}  // namespace

std::shared_ptr<Session> Session::Create(std::shared_ptr<Service> service, bool is_cluster) {
  // A forked child leaks the session: it has no threads to join, and must not release its parent's
  // sequences.
  return {new Session(std::move(service), is_cluster), [](Session* session) {
            if (!session->IsInForkedChild()) delete session;
          }};
}

Session::Session(std::shared_ptr<Service> service, bool is_cluster)
    : service_(std::move(service)),
      transport_hooks_(FindTransportHooks(*service_)),
      is_cluster_(is_cluster),
      creator_pid_(getpid()),
      pin_holder_(GenerateRandomId()),
      lease_renewer_(*service_, transport_hooks_) {}

Session::~Session() {
  if (has_pins_) StopLeaseRenewal(pin_holder_, /*should_release=*/true, std::nullopt);
}

bool Session::IsInForkedChild() const { return getpid() != creator_pid_; }

absl::StatusOr<Service*> Session::GetReadyService() {
  if (IsInForkedChild()) return ForkedProcessError();
  ATTND_RETURN_IF_ERROR(lease_renewer_.FlushReleases());
  return service_.get();
}

absl::StatusOr<ServerInfo> Session::GetInfo() {
  ATTND_ASSIGN_OR_RETURN(Service* const service, GetReadyService());
  ATTND_ASSIGN_OR_RETURN(ServerInfo info, service->GetInfo());
  SetLeaseDuration(info.lease);
  instance_id_ = info.instance_id;
  return info;
}

absl::StatusOr<std::vector<ModelInfo>> Session::RunModelCall(const ModelCall& call) {
  ATTND_ASSIGN_OR_RETURN(Service* const service, GetReadyService());
  ATTND_ASSIGN_OR_RETURN(std::vector<ModelInfo> infos, service->RunModelCall(call));
  const bool is_new_instance = !infos.empty() && infos[0].instance_id != instance_id_;
  if (is_new_instance) ATTND_RETURN_IF_ERROR(GetInfo().status());
  const MutexLock lock(models_mutex_);
  for (const ModelInfo& info : infos) models_by_name_[info.spec.name] = {info.instance_id};
  if (call.operation == ModelCall::Operation::kDelete) {
    for (const std::string& name : call.names) models_by_name_[name].is_deleted = true;
  }
  return infos;
}

absl::StatusOr<ModelInfo> Session::EnsureModel(const ModelSpec& spec) {
  if (IsInForkedChild()) return ForkedProcessError();
  // Read the record before the call. If another thread then creates the model, the newer record
  // would make NOT_FOUND look like a deletion.
  std::optional<ModelRecord> record;
  if (const MutexLock lock(models_mutex_); models_by_name_.contains(spec.name))
    record = models_by_name_[spec.name];
  auto infos = RunModelCall({.operation = ModelCall::Operation::kGet, .names = {spec.name}});
  if (absl::IsNotFound(infos.status())) {
    ATTND_ASSIGN_OR_RETURN(const ServerInfo server_info, GetInfo());
    // If this same server process once had the model, it was deleted and not lost in a restart.
    if (record && (record->is_deleted || record->instance_id == server_info.instance_id)) {
      const MutexLock lock(models_mutex_);
      models_by_name_[spec.name].is_deleted = true;
      return absl::NotFoundError(absl::StrCat("there is no model named ",
                                              EscapeForMessage(spec.name), ": it was deleted"));
    }
    infos = RunModelCall({.operation = ModelCall::Operation::kCreate, .models = {spec}});
  }
  ATTND_RETURN_IF_ERROR(infos.status());
  ATTND_RETURN_IF_ERROR(CheckSingleResult("models", infos->size()));
  if (const absl::Status status = CheckSameModel(spec, infos->front().spec); !status.ok()) {
    return absl::FailedPreconditionError(absl::StrCat("the server has a different model named ",
                                                      EscapeForMessage(spec.name), ": ",
                                                      status.message()));
  }
  return std::move(infos->front());
}

absl::StatusOr<int64_t> Session::RunPrefixCall(PrefixCall call) {
  ATTND_ASSIGN_OR_RETURN(Service* const service, GetReadyService());
  if (call.operation != PrefixCall::Operation::kMatch) call.holder = pin_holder_;
  if (call.operation == PrefixCall::Operation::kPin && !has_pins_.exchange(true))
    StartLeaseRenewal(pin_holder_);
  return service->RunPrefixCall(call);
}

absl::StatusOr<SequenceInfo> Session::RunSingleSequenceCall(const SequenceCall& call) {
  ATTND_ASSIGN_OR_RETURN(Service* const service, GetReadyService());
  ATTND_ASSIGN_OR_RETURN(std::vector<SequenceInfo> infos, service->RunSequenceCall(call));
  ATTND_RETURN_IF_ERROR(CheckSingleResult("sequences", infos.size()));
  return std::move(infos[0]);
}

void Session::StopLeaseRenewal(const std::string& handle, bool should_release,
                               std::optional<SequenceCall> pending_change) {
  // In a cluster, each shard has its own pending change. Sending this one too would let one
  // unresponsive server block the releases on the others.
  if (is_cluster_) pending_change.reset();
  if (!IsInForkedChild())
    lease_renewer_.StopRenewal(handle, should_release, std::move(pending_change));
}

absl::Status CheckSameModel(const ModelSpec& left, const ModelSpec& right) {
  ATTND_ASSIGN_OR_RETURN(const std::optional<std::string> field,
                         FindModelDifference(left, right, ModelComparison::kCacheContents));
  if (!field) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("models %s and %s differ in %s; expected the same on both servers",
                      EscapeForMessage(left.name), EscapeForMessage(right.name), *field));
}

}  // namespace attnd
