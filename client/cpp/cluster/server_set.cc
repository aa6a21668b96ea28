#include "client/cpp/cluster/server_set.h"

#include <algorithm>
#include <future>
#include <utility>

#include "common/status.h"

namespace attnd {
namespace {

constexpr std::chrono::seconds kMinLookupInterval(2);
// This is added to each server's sequence count, so that one or two more sequences do not outweigh
// a cached prefix.
constexpr int64_t kSequenceCountBias = 4;

double GetFreeTokensPerSequence(const ServerCapacity& capacity) {
  return static_cast<double>(capacity.free_tokens) /
         static_cast<double>(capacity.sequence_count + kSequenceCountBias);
}

}  // namespace

ServerPtr ChooseServerForSequence(const ServerCapacities& candidates) {
  const double min_free_tokens =
      GetFreeTokensPerSequence(std::ranges::max(candidates, {}, GetFreeTokensPerSequence)) / 2;
  const auto get_score = [&](const ServerCapacity& capacity) {
    const double free_tokens = GetFreeTokensPerSequence(capacity);
    return std::pair(free_tokens >= min_free_tokens ? capacity.cached_prefix_tokens : -1,
                     free_tokens);
  };
  return std::ranges::max_element(candidates, {}, get_score)->server;
}

ServerPtr ChooseServerForShard(ServerCapacities& candidates, int64_t token_count) {
  ServerCapacity& chosen = *std::ranges::max_element(candidates, {}, &ServerCapacity::free_tokens);
  chosen.free_tokens -= token_count;
  return chosen.server;
}

absl::StatusOr<ServerCapacities> ServerSet::QueryCapacity(const ModelSpec& model,
                                                          const Prefix& prefix) {
  const auto query_server = [&](const ServerPtr& server) -> absl::StatusOr<ServerCapacity> {
    ATTND_ASSIGN_OR_RETURN(const ModelInfo info, server->session->EnsureModel(model));
    ServerCapacity capacity{server, info.free_tokens, info.sequences};
    if (prefix.ids.empty() || model.fingerprint.empty()) return capacity;
    ATTND_ASSIGN_OR_RETURN(
        capacity.cached_prefix_tokens,
        server->session->RunPrefixCall({PrefixCall::Operation::kMatch, model.name, prefix}));
    return capacity;
  };
  return Broadcast<ServerCapacity>(query_server, Selection::kNotDraining);
}

absl::StatusOr<std::vector<ServerPtr>> ServerSet::SelectServers(Selection selection) {
  RefreshServers();
  const MutexLock lock(mutex_);
  if (listed_servers_.empty())
    return lookup_status_.ok() ? absl::UnavailableError("no server is listed") : lookup_status_;
  std::vector<ServerPtr> responsive_servers;
  std::vector<ServerPtr> unresponsive_servers;
  for (const auto& [address, server] : listed_servers_) {
    if (selection == Selection::kNotDraining && draining_addresses_.contains(address)) continue;
    (server->health->is_unresponsive() ? unresponsive_servers : responsive_servers)
        .push_back(server);
  }
  if (responsive_servers.empty() && unresponsive_servers.empty())
    return absl::UnavailableError("no server can be used: each is being drained");
  return responsive_servers.empty() ? unresponsive_servers : responsive_servers;
}

void ServerSet::RefreshServers() {
  bool should_look_up = false;
  const absl::Status wait_status = WaitCancellably([&](TimePoint deadline) {
    MutexLock lock(mutex_);
    const auto is_idle = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !is_looking_up_; };
    if (!lookup_finished_.wait_until(lock, deadline, is_idle)) return false;
    should_look_up = Clock::now() >= next_lookup_time_;
    is_looking_up_ = should_look_up;
    return true;
  });
  if (!wait_status.ok() || !should_look_up) return;
  const absl::StatusOr<std::vector<std::string>> addresses = server_list_.look_up();
  const MutexLock lock(mutex_);
  next_lookup_time_ = Clock::now() + kMinLookupInterval;
  is_looking_up_ = false;
  lookup_finished_.notify_all();
  lookup_status_ = addresses.ok() ? SetListedServers(*addresses) : addresses.status();
}

absl::Status ServerSet::SetListedServers(const std::vector<std::string>& addresses) {
  std::map<std::string, ServerPtr> servers;
  for (const std::string& address : addresses) {
    if (!known_servers_.contains(address)) {
      ATTND_ASSIGN_OR_RETURN(const auto service, server_list_.dial(address, /*is_probe=*/false));
      ATTND_ASSIGN_OR_RETURN(const auto probe, server_list_.dial(address, /*is_probe=*/true));
      known_servers_[address] = std::make_shared<ClusterServer>(
          address, Session::Create(service), std::make_unique<ServerHealth>(address, probe));
    }
    servers[address] = known_servers_[address];
  }
  listed_servers_ = std::move(servers);
  // Remove the servers that are neither listed nor in use.
  for (auto iterator = known_servers_.begin(); iterator != known_servers_.end();) {
    if (const auto entry = iterator++; entry->second.use_count() == 1) {
      draining_addresses_.erase(entry->first);
      // Destroying a session can block on an unresponsive server, so a pool thread does it.
      thread_pool_.Schedule([server = std::move(known_servers_.extract(entry).mapped())] {});
    }
  }
  return absl::OkStatus();
}

bool ServerSet::IsKnownAddress(const std::string& address) {
  RefreshServers();
  const MutexLock lock(mutex_);
  return known_servers_.contains(address);
}

bool ServerSet::IsDraining(const std::string& address) {
  const MutexLock lock(mutex_);
  return draining_addresses_.contains(address);
}

void ServerSet::SetDraining(const std::string& address, bool is_draining) {
  const MutexLock lock(mutex_);
  if (is_draining) {
    draining_addresses_.insert(address);
  } else {
    draining_addresses_.erase(address);
  }
}

absl::Status ServerSet::ProbeServer(const ClusterServer& server) {
  const absl::StatusOr<ServerInfo> info = server.health->Probe();
  if (info.ok()) server.session->SetLeaseDuration(info->lease);
  if (!absl::IsDeadlineExceeded(info.status())) return info.status();
  return absl::UnavailableError(
      absl::StrCat("attnd at ", EscapeForMessage(server.address), " does not respond"));
}

absl::Status ServerSet::CombineStatuses(const std::vector<absl::Status>& statuses) {
  absl::Status not_found_error;
  absl::Status outage_error;
  for (const absl::Status& status : statuses) {
    const bool is_outage = absl::IsUnavailable(status) || absl::IsDataLoss(status);
    if (!status.ok() && !is_outage && !absl::IsNotFound(status)) return status;
    (is_outage ? outage_error : not_found_error).Update(status);
  }
  if (std::ranges::any_of(statuses, &absl::Status::ok)) return absl::OkStatus();
  if (!not_found_error.ok()) return not_found_error;
  return absl::UnavailableError(absl::StrCat("no server can be used: ", outage_error.message()));
}

void ServerSet::RunInParallel(size_t task_count, absl::FunctionRef<void(size_t)> task) {
  CancellationGroup cancellation_group;
  std::vector<std::future<void>> futures;
  for (size_t index = 1; index < task_count; ++index) {
    std::packaged_task<void()> pool_task(
        cancellation_group.WrapTask([task, index] { task(index); }));
    futures.push_back(pool_task.get_future());
    thread_pool_.Schedule(std::move(pool_task));
  }
  if (task_count > 0) task(0);
  for (std::future<void>& future : futures) cancellation_group.GetResult(future);
}

}  // namespace attnd
