// A cluster's membership, the calls that go to all its servers, and its placement policy.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "attnd/client.h"
#include "client/cpp/cluster/server_health.h"
#include "client/cpp/session.h"
#include "common/mutex.h"
#include "common/status.h"
#include "common/thread_pool.h"

namespace attnd {

struct ClusterServer {
  const std::string address;
  const std::shared_ptr<Session> session;
  const std::unique_ptr<ServerHealth> health;
};
using ServerPtr = std::shared_ptr<const ClusterServer>;

// Returns whether `status` means that the server no longer has the sequences that the call named.
inline bool IsSequenceLoss(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsDataLoss(status);
}

// One server's capacity for a new sequence or shard of a particular model.
struct ServerCapacity {
  ServerPtr server;
  int64_t free_tokens = 0;
  int64_t sequence_count = 0;
  int64_t cached_prefix_tokens = 0;
};
using ServerCapacities = std::vector<ServerCapacity>;

// Returns the server with the longest cached prefix, among those that have at least half as many
// free tokens per sequence as the least loaded one. `candidates` must not be empty.
ServerPtr ChooseServerForSequence(const ServerCapacities& candidates);
// Returns the server with the most free tokens, and subtracts `token_count` from them, so that
// consecutive shards spread out. `candidates` must not be empty.
ServerPtr ChooseServerForShard(ServerCapacities& candidates, int64_t token_count);

// The servers that service discovery lists. Thread-safe.
class ServerSet {
 public:
  enum class Selection : uint8_t { kAll, kNotDraining };

  explicit ServerSet(ServerList server_list) : server_list_(std::move(server_list)) {}

  // Probes the selected servers concurrently, and runs `call_server` for each one that responds.
  // Returns the successful results, at least one, in order of address. UNAVAILABLE, DATA_LOSS and
  // NOT_FOUND are ignored if any server succeeds. Any other error is returned.
  template <class Result>
  absl::StatusOr<std::vector<Result>> Broadcast(
      absl::FunctionRef<absl::StatusOr<Result>(const ServerPtr&)> call_server,
      Selection selection = Selection::kAll) {
    ATTND_ASSIGN_OR_RETURN(const std::vector<ServerPtr> servers, SelectServers(selection));
    std::vector<absl::StatusOr<Result>> results(servers.size());
    std::vector<absl::Status> statuses(servers.size());
    RunInParallel(servers.size(), [&](size_t index) {
      statuses[index] = ProbeServer(*servers[index]);
      if (!statuses[index].ok()) return;
      results[index] = call_server(servers[index]);
      statuses[index] = results[index].status();
    });
    if (absl::Status status = CombineStatuses(statuses); !status.ok()) return status;
    std::vector<Result> successes;
    for (absl::StatusOr<Result>& result : results) {
      if (result.ok()) successes.push_back(*std::move(result));
    }
    return successes;
  }

  // Returns the capacity of each responding server that is not draining. It creates the model on
  // any server that is new or has restarted.
  absl::StatusOr<ServerCapacities> QueryCapacity(const ModelSpec& model, const Prefix& prefix = {});

  // Returns at least one server. Unresponsive servers are returned only if there are no others. It
  // first repeats service discovery if the last lookup is more than two seconds old.
  absl::StatusOr<std::vector<ServerPtr>> SelectServers(Selection selection)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Also returns true for a server that is no longer listed but still holds shards.
  bool IsKnownAddress(const std::string& address) ABSL_LOCKS_EXCLUDED(mutex_);
  bool IsDraining(const std::string& address) ABSL_LOCKS_EXCLUDED(mutex_);
  void SetDraining(const std::string& address, bool is_draining) ABSL_LOCKS_EXCLUDED(mutex_);

  // Runs task(0) on this thread and the others on a thread pool, and waits for all of them. A task
  // must not call this function, because the pool could then deadlock.
  void RunInParallel(size_t task_count, absl::FunctionRef<void(size_t)> task);

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr size_t kMaxThreads = 64;

  static absl::Status ProbeServer(const ClusterServer& server);
  static absl::Status CombineStatuses(const std::vector<absl::Status>& statuses);
  // Runs service discovery if it is due. If that fails, the previous list stays in use.
  void RefreshServers() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status SetListedServers(const std::vector<std::string>& addresses)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ServerList server_list_;

  Mutex mutex_;
  // One thread at a time runs a lookup, without holding the mutex, and the others wait for it.
  bool is_looking_up_ ABSL_GUARDED_BY(mutex_) = false;
  std::condition_variable lookup_finished_;
  Clock::time_point next_lookup_time_ ABSL_GUARDED_BY(mutex_);
  absl::Status lookup_status_ ABSL_GUARDED_BY(mutex_);
  // Both maps are keyed by address. The second also has the unlisted servers that are still in use.
  std::map<std::string, ServerPtr> listed_servers_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, ServerPtr> known_servers_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> draining_addresses_ ABSL_GUARDED_BY(mutex_);

  ThreadPool thread_pool_{kMaxThreads};
};

}  // namespace attnd
