// The state that a client's models and sequences share.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/lease_renewer.h"
#include "client/cpp/steps/step_future.h"
#include "client/cpp/transport/transport_hooks.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "proto/api/service.h"

namespace attnd {

// Owns a service, renews leases on it, runs its asynchronous steps, and remembers its models so
// that they can be created again after a restart. A cluster client has one session for the Cluster,
// and one for each server. Thread-safe.
class Session {
 public:
  static std::shared_ptr<Session> Create(std::shared_ptr<Service> service, bool is_cluster = false);

  // Flushes the queued releases and returns the service, so that the memory of a destroyed sequence
  // is free for the next call. Fails in a forked child, or if this thread is cancelled.
  absl::StatusOr<Service*> GetReadyService();
  // The service's hooks, or the defaults if it is not a transport.
  TransportHooks& transport_hooks() const { return transport_hooks_; }

  // Also updates the lease duration, which a restarted server may have changed.
  absl::StatusOr<ServerInfo> GetInfo();
  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call)
      ABSL_LOCKS_EXCLUDED(models_mutex_);
  // Fills in the call's `holder`. The session's pins are released when it is destroyed.
  absl::StatusOr<int64_t> RunPrefixCall(PrefixCall call);
  // `call` must open or name exactly one sequence, and must be one whose reply describes it.
  absl::StatusOr<SequenceInfo> RunSingleSequenceCall(const SequenceCall& call);

  // Describes the server's model named `spec.name`, creating it if the server is new or has
  // restarted. Returns NOT_FOUND if the model is known to have been deleted, and
  // FAILED_PRECONDITION if it differs from `spec`.
  absl::StatusOr<ModelInfo> EnsureModel(const ModelSpec& spec) ABSL_LOCKS_EXCLUDED(models_mutex_);

  // These three forward to LeaseRenewer, which documents them.
  void SetLeaseDuration(std::chrono::milliseconds lease_duration) {
    lease_renewer_.SetLeaseDuration(lease_duration);
  }
  void StartLeaseRenewal(const std::string& handle) { lease_renewer_.StartRenewal(handle); }
  void StopLeaseRenewal(const std::string& handle, bool should_release,
                        std::optional<SequenceCall> pending_change);

  // Hold this mutex while chaining a step to its predecessors and scheduling it. Every step is then
  // queued after its predecessors, so waiting for them cannot deadlock the thread pool.
  Mutex& step_order_mutex() ABSL_LOCK_RETURNED(step_order_mutex_) { return step_order_mutex_; }
  // Runs `task` on a worker thread. The task must not own the session, whose destructor could then
  // run on a thread that it has to join.
  void ScheduleStep(ThreadPool::Task task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(step_order_mutex_) {
    step_threads_.Schedule(std::move(task));
  }

  bool is_cluster() const { return is_cluster_; }
  // Returns whether this process was forked from the one that created the session.
  bool IsInForkedChild() const;

 private:
  struct ModelRecord {
    uint64_t instance_id = 0;  // Identifies the server process that last had the model.
    bool is_deleted = false;
  };

  // Each thread has one step in flight at the server. Further steps wait in the pool's queue.
  static constexpr size_t kMaxStepThreads = 64;

  Session(std::shared_ptr<Service> service, bool is_cluster);
  ~Session();

  const std::shared_ptr<Service> service_;
  TransportHooks& transport_hooks_;
  const bool is_cluster_;
  const pid_t creator_pid_;
  const std::string pin_holder_;  // The handle under which the session's pins are leased.
  std::atomic<bool> has_pins_ = false;
  std::atomic<uint64_t> instance_id_ = 0;  // The server process that answered the last GetInfo.
  LeaseRenewer lease_renewer_;

  Mutex models_mutex_;
  std::map<std::string, ModelRecord> models_by_name_ ABSL_GUARDED_BY(models_mutex_);

  Mutex step_order_mutex_;
  ThreadPool step_threads_ ABSL_GUARDED_BY(step_order_mutex_){kMaxStepThreads};
};

// Returns FAILED_PRECONDITION unless the same cached K and V give the same results in both models.
absl::Status CheckSameModel(const ModelSpec& left, const ModelSpec& right);

}  // namespace attnd
