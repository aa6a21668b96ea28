#include "client/cpp/cluster/cluster.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "client/cpp/cluster/sharded_step.h"
#include "client/cpp/errors.h"
#include "common/status.h"

namespace attnd {
namespace {

using Selection = ServerSet::Selection;
using ModelInfos = std::vector<ModelInfo>;

// Returns whether a migration failed only because the caller is still using the sequence.
bool IsSequenceBusy(const absl::Status& status) {
  return std::ranges::any_of(FaultsOf(status), [](const Fault& error) {
    return error.reason == Reason::kMidPass || error.reason == Reason::kTreePending;
  });
}

// Combines the servers' descriptions of each model. A new sequence can use the free tokens of all
// servers if it is sharded, and otherwise only those of one.
ModelInfos MergeModelInfos(const std::vector<ModelInfos>& infos_by_server, bool is_sharded) {
  ModelInfos merged_infos;
  for (const ModelInfos& infos : infos_by_server) {
    for (const ModelInfo& info : infos) {
      const auto merged = std::ranges::find_if(
          merged_infos, [&](const ModelInfo& other) { return other.spec.name == info.spec.name; });
      if (merged == merged_infos.end()) {
        merged_infos.push_back(info);
        continue;
      }
      merged->sequences += info.sequences;
      for (const auto field : {&ModelInfo::free_tokens, &ModelInfo::free_context_tokens}) {
        int64_t& total = (*merged).*field;
        total = is_sharded ? Min(kMaxSequenceTokens, total + info.*field) : Max(total, info.*field);
      }
    }
  }
  return merged_infos;
}

}  // namespace

absl::StatusOr<ServerInfo> Cluster::GetInfo() {
  const auto get_info = [](const ServerPtr& server) { return server->session->GetInfo(); };
  ATTND_ASSIGN_OR_RETURN(const auto infos, servers_.Broadcast<ServerInfo>(get_info));
  ServerInfo total = infos[0];
  total.prefixes = {};
  total.tiers = {};
  total.instance_id = 0;  // Each server's own session detects that server's restarts.
  for (const ServerInfo& info : std::span(infos).subspan(1)) {
    for (const auto field :
         {&ServerInfo::threads, &ServerInfo::cache_bytes, &ServerInfo::free_bytes,
          &ServerInfo::used_pages, &ServerInfo::free_pages, &ServerInfo::sequences}) {
      total.*field += info.*field;
    }
    // The largest page size is a multiple of every other.
    total.page_tokens = Max(total.page_tokens, info.page_tokens);
    total.lease = std::max(total.lease, info.lease);
  }
  lease_duration_ = total.lease;
  return total;
}

absl::StatusOr<ModelInfos> Cluster::RunModelCall(const ModelCall& call) {
  const bool gets_one_model =
      call.operation == ModelCall::Operation::kGet && call.names.size() == 1;
  const ModelSpecPtr cached_model = gets_one_model ? FindCachedModel(call.names[0]) : nullptr;
  const auto call_server = [&](const ServerPtr& server) -> absl::StatusOr<ModelInfos> {
    const bool is_draining = servers_.IsDraining(server->address);
    absl::StatusOr<ModelInfos> infos = server->session->RunModelCall(call);
    if (absl::IsNotFound(infos.status()) && cached_model != nullptr && !is_draining) {
      // The server may be new or may have restarted.
      ATTND_ASSIGN_OR_RETURN(ModelInfo info, server->session->EnsureModel(*cached_model));
      infos = ModelInfos{std::move(info)};
    }
    ATTND_RETURN_IF_ERROR(infos.status());
    for (ModelInfo& info : *infos) {
      info.id = GetClusterModelId(info.spec);
      info.instance_id = 0;
      if (is_draining) info.free_tokens = info.free_context_tokens = 0;
    }
    return infos;
  };
  const Selection selection =
      call.operation == ModelCall::Operation::kCreate ? Selection::kNotDraining : Selection::kAll;
  ATTND_ASSIGN_OR_RETURN(const std::vector<ModelInfos> infos_by_server,
                         servers_.Broadcast<ModelInfos>(call_server, selection));
  ModelInfos merged_infos = MergeModelInfos(infos_by_server, /*is_sharded=*/shard_tokens_ > 0);
  const MutexLock lock(models_mutex_);
  for (const std::string& name : call.names) models_by_name_.erase(name);
  for (const ModelInfo& info : merged_infos)
    models_by_name_[info.spec.name] = std::make_shared<ModelSpec>(info.spec);
  return merged_infos;
}

Cluster::ModelSpecPtr Cluster::FindCachedModel(const std::string& name) {
  const MutexLock lock(models_mutex_);
  return models_by_name_.contains(name) ? models_by_name_[name] : nullptr;
}

absl::StatusOr<Cluster::ModelSpecPtr> Cluster::GetModelSpec(const std::string& name) {
  if (ModelSpecPtr spec = FindCachedModel(name)) return spec;
  ATTND_ASSIGN_OR_RETURN(
      const ModelInfos infos,
      RunModelCall(ModelCall{.operation = ModelCall::Operation::kGet, .names = {name}}));
  ATTND_RETURN_IF_ERROR(CheckSingleResult("models", infos.size()));
  return std::make_shared<const ModelSpec>(infos[0].spec);
}

absl::StatusOr<int64_t> Cluster::RunPrefixCall(const PrefixCall& call) {
  const auto call_server = [&](const ServerPtr& server) {
    return server->session->RunPrefixCall(call);
  };
  const Selection selection =
      call.operation == PrefixCall::Operation::kUnpin ? Selection::kAll : Selection::kNotDraining;
  ATTND_ASSIGN_OR_RETURN(const std::vector<int64_t> token_counts,
                         servers_.Broadcast<int64_t>(call_server, selection));
  return std::ranges::max(token_counts);
}

absl::StatusOr<std::vector<SequenceInfo>> Cluster::RunSequenceCall(const SequenceCall& call) {
  // Each server's own session renews the leases of the shards on that server.
  if (std::holds_alternative<RenewCall>(call)) return std::vector<SequenceInfo>();
  if (const auto* const release_call = std::get_if<ReleaseCall>(&call)) {
    for (const std::string& handle : release_call->sequences)
      ATTND_RETURN_IF_ERROR(sequences_.Release(handle));
    return std::vector<SequenceInfo>();
  }
  const auto* const open_call = std::get_if<OpenCall>(&call);
  ATTND_ASSIGN_OR_RETURN(SequenceInfo info,
                         open_call != nullptr ? OpenSequence(*open_call) : RunCallOnSequence(call));
  return std::vector{std::move(info)};
}

absl::StatusOr<SequenceInfo> Cluster::OpenSequence(const OpenCall& call) {
  ATTND_ASSIGN_OR_RETURN(const ModelSpecPtr model, GetModelSpec(call.model));
  while (true) {
    ATTND_ASSIGN_OR_RETURN(ServerCapacities candidates,
                           servers_.QueryCapacity(*model, call.prefix));
    const auto choose_server = [&] { return ChooseServerForSequence(candidates); };
    ATTND_ASSIGN_OR_RETURN(Shard shard, Shard::Open(candidates, choose_server, call));
    const std::string address = shard.server->address;
    SequenceInfo info =
        sequences_.Add(std::make_unique<ShardedSequence>(model, shard_tokens_, std::move(shard)));
    if (!servers_.IsDraining(address)) return info;
    // A drain began after the capacity query, and may have missed this sequence.
    ATTND_RETURN_IF_ERROR(sequences_.Release(info.handle));
  }
}

absl::Status Cluster::AdoptSequence(const std::string& handle) {
  using Match = std::pair<ServerPtr, SequenceInfo>;
  const auto find_sequence = [&](const ServerPtr& server) -> absl::StatusOr<Match> {
    ATTND_ASSIGN_OR_RETURN(SequenceInfo info,
                           server->session->RunSingleSequenceCall(GetCall{{handle}}));
    return Match(server, std::move(info));
  };
  ATTND_ASSIGN_OR_RETURN(const auto matches, servers_.Broadcast<Match>(find_sequence));
  const auto& [server, info] = matches[0];
  ATTND_ASSIGN_OR_RETURN(const ModelSpecPtr model, GetModelSpec(info.model));
  if (info.lengths.size() != model->layers.size())
    return absl::FailedPreconditionError("the servers have different models named " +
                                         EscapeForMessage(info.model));
  // Other processes may have this handle, so the sequence is never sharded.
  Shard shard{server, std::make_unique<ClientSequence>(server->session, info)};
  sequences_.Add(std::make_unique<ShardedSequence>(model, /*shard_tokens=*/0, std::move(shard)));
  return absl::OkStatus();
}

absl::StatusOr<SequenceInfo> Cluster::RunCallOnSequence(const SequenceCall& call) {
  const std::string handle = std::move(GetSequenceHandles(call).at(0));
  // Model::Adopt sends a GetCall, whose handle may be new to this client.
  if (std::holds_alternative<GetCall>(call) && !sequences_.LockSequence(handle).ok())
    ATTND_RETURN_IF_ERROR(AdoptSequence(handle));
  ATTND_ASSIGN_OR_RETURN(const SequenceLock sequence, sequences_.LockSequence(handle));
  if (const auto* const truncate_call = std::get_if<TruncateCall>(&call)) {
    ATTND_RETURN_IF_ERROR(sequence->Truncate(*truncate_call));
    return sequence->GetCachedInfo();
  }
  if (const auto* const extend_call = std::get_if<ExtendCall>(&call)) {
    ATTND_RETURN_IF_ERROR(sequence->ExtendTokenIds(*extend_call));
    return sequence->GetCachedInfo();
  }
  ATTND_RETURN_IF_ERROR(sequence->FlushPendingChanges());
  if (std::holds_alternative<ForkCall>(call)) {
    ATTND_ASSIGN_OR_RETURN(std::unique_ptr<ShardedSequence> child, sequence->Fork());
    return sequences_.Add(std::move(child));
  }
  if (const auto* const reserve_call = std::get_if<ReserveCall>(&call)) {
    ATTND_RETURN_IF_ERROR(sequence->ReserveTokens(reserve_call->entries[0].token_count, servers_));
    return sequence->GetCachedInfo();
  }
  sequences_.Reattach(handle);
  return sequence->FetchInfo(/*include_outline=*/std::holds_alternative<GetOutlineCall>(call));
}

// Only a sequence with one shard can be copied, so the call goes to the first shard.
absl::StatusOr<std::string> Cluster::TransferKv(const KvTransferCall& call) {
  KvTransferCall shard_call = call;
  ServerPtr server;
  {
    // The lock is released before the transfer, so that several layers can be copied concurrently.
    ATTND_ASSIGN_OR_RETURN(const SequenceLock sequence, sequences_.LockSequence(call.sequence));
    ATTND_RETURN_IF_ERROR(sequence->FlushPendingChanges());
    const Shard& shard = sequence->shards()[0];
    if (call.version != sequence->version())
      return EntryErrorList::FailAllEntries(1, Reason::kWrongPosition,
                                            "the sequence was truncated while it was being copied");
    server = shard.server;
    shard_call.sequence = shard.sequence->handle;
    shard_call.version = shard.sequence->GetVersion();
  }
  ATTND_ASSIGN_OR_RETURN(Service* const service, server->session->GetReadyService());
  return service->TransferKv(shard_call);
}

StepsResult Cluster::RunSteps(std::span<const Step> steps) {
  StepsResult result;
  for (const Step& step : steps) {
    const absl::StatusOr<StepTimes> times = LockAndRunStep(step);
    result.status = times.status();
    if (!times.ok()) break;
    result.AddSuccess(*times);
  }
  return result;
}

absl::StatusOr<StepTimes> Cluster::LockAndRunStep(const Step& step) {
  std::vector<const std::string*> handles;
  handles.reserve(step.entries.size());
  for (const StepEntry& entry : step.entries) handles.push_back(&entry.sequence);
  ATTND_ASSIGN_OR_RETURN(const SequenceLock lock, sequences_.LockSequences(handles));
  return RunShardedStep(step, lock.sequences(), servers_);
}

// Stateless calls are distributed round-robin. A call fails over to the next server if one is
// unreachable or has lost its device.
absl::StatusOr<StepTimes> Cluster::RunAttention(const AttentionArgs& args) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<ServerPtr> servers,
                         servers_.SelectServers(Selection::kNotDraining));
  const size_t first_server_index = stateless_call_count_++;
  for (size_t attempt = 0;; ++attempt) {
    const ClusterServer& server = *servers[(first_server_index + attempt) % servers.size()];
    const bool is_last_attempt = attempt + 1 == servers.size();
    absl::StatusOr<StepTimes> result = [&]() -> absl::StatusOr<StepTimes> {
      // A probe detects an unresponsive server long before the call's own timeout.
      const CancellationScope scope([&] {
        if (is_last_attempt) return false;
        server.health->StartBackgroundProbe();
        return server.health->is_unresponsive();
      });
      ATTND_ASSIGN_OR_RETURN(Service* const service, server.session->GetReadyService());
      return service->RunAttention(args);
    }();
    const absl::Status& status = result.status();
    if (status.ok() || is_last_attempt) return result;
    ATTND_RETURN_IF_ERROR(CancellationScope::CheckCancellation());
    const bool should_fail_over = absl::IsCancelled(status) || absl::IsDataLoss(status) ||
                                  absl::IsUnavailable(status) ||
                                  server.health->ConfirmOutage(status);
    if (!should_fail_over) return result;
  }
}

absl::StatusOr<std::vector<std::string>> Cluster::ListServers() {
  return servers_.Broadcast<std::string>([](const ServerPtr& server) { return server->address; });
}

absl::StatusOr<std::vector<std::string>> Cluster::GetShardServers(const std::string& handle) {
  ATTND_ASSIGN_OR_RETURN(const SequenceLock sequence, sequences_.LockSequence(handle));
  ATTND_RETURN_IF_ERROR(sequence->loss_status());
  std::vector<std::string> addresses;
  for (const Shard& shard : sequence->shards()) addresses.push_back(shard.server->address);
  return addresses;
}

absl::Status Cluster::SetDraining(const std::string& address, bool is_draining) {
  if (!servers_.IsKnownAddress(address))
    return absl::NotFoundError(
        absl::StrCat(EscapeForMessage(address), " is not the address of one of the servers"));
  servers_.SetDraining(address, is_draining);
  return absl::OkStatus();
}

absl::Status Cluster::MigrateSequencesFrom(const std::string& address,
                                           std::chrono::milliseconds timeout) {
  auto last_migration_time = std::chrono::steady_clock::now();
  // The scan repeats until it finds nothing, because a sequence may be forked during a scan.
  for (bool has_found_shard = true; std::exchange(has_found_shard, false);
       std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    ATTND_RETURN_IF_ERROR(CancellationScope::CheckCancellation());
    absl::Status busy_error;
    for (const std::string& handle : sequences_.ListAttachedHandles()) {
      const absl::StatusOr<SequenceLock> sequence = sequences_.LockSequence(handle);
      if (absl::IsCancelled(sequence.status())) return sequence.status();
      if (!sequence.ok() || !(*sequence)->HasShardOn(address)) continue;
      has_found_shard = true;
      absl::Status status = (*sequence)->FlushPendingChanges();
      if (status.ok()) status = (*sequence)->MigrateShardsFrom(address, servers_);
      if (status.ok()) last_migration_time = std::chrono::steady_clock::now();
      if (!IsSequenceBusy(status)) ATTND_RETURN_IF_ERROR(status);
      busy_error.Update(status);
    }
    if (!busy_error.ok() && std::chrono::steady_clock::now() > last_migration_time + timeout)
      return busy_error;
  }
  return absl::OkStatus();
}

}  // namespace attnd
