// Keeps a client's sequences and pins alive on the server, which frees them if their leases expire.
#pragma once

#include <atomic>
#include <condition_variable>
#include <optional>
#include <string>
#include <thread>
#include <unordered_set>
#include <vector>

#include "client/cpp/cancellation.h"
#include "client/cpp/transport/transport_hooks.h"
#include "common/mutex.h"
#include "proto/api/service.h"

namespace attnd {

// Runs a thread that renews leases and sends queued releases. It retries both until the server
// responds. Thread-safe.
class LeaseRenewer {
 public:
  // `service` and `transport_hooks` must outlive this object.
  LeaseRenewer(Service& service, TransportHooks& transport_hooks)
      : service_(service),
        transport_hooks_(transport_hooks),
        renewal_thread_(&LeaseRenewer::RunRenewalLoop, this) {}
  // Waits at most kShutdownTimeout for the last releases. The server frees any sequence that they
  // miss when its lease expires.
  ~LeaseRenewer();

  // Leases are renewed four times in each `lease_duration`.
  void SetLeaseDuration(std::chrono::milliseconds lease_duration) ABSL_LOCKS_EXCLUDED(mutex_);
  // Adds a reference to `handle`, whose lease is renewed as long as it has any.
  void StartRenewal(const std::string& handle) ABSL_LOCKS_EXCLUDED(mutex_);
  // Removes a reference, without calling the server. If it was the last one and `should_release` is
  // set, it queues a release. `pending_change` is sent before that release, because it may roll
  // back a failed step whose pages would otherwise stay in the prefix cache.
  void StopRenewal(const std::string& handle, bool should_release,
                   std::optional<SequenceCall> pending_change) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns once every queued release has been attempted. It fails only if it is cancelled.
  absl::Status FlushReleases() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct QueuedRelease {
    std::string handle;
    std::optional<SequenceCall> pending_change;
  };

  static constexpr std::chrono::seconds kShutdownTimeout{1};
  static constexpr std::chrono::milliseconds kRetryInterval{1000};

  void RunRenewalLoop() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status SendReleases(const std::vector<QueuedRelease>& releases);
  void RequeueFailedReleases() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Service& service_;
  TransportHooks& transport_hooks_;
  // Counts the releases that are queued or being sent, so that FlushReleases rarely needs the lock.
  std::atomic<int64_t> unsent_release_count_ = 0;
  std::atomic<TimePoint> shutdown_deadline_ = TimePoint::max();

  Mutex mutex_;
  std::condition_variable state_changed_;
  std::chrono::milliseconds renewal_interval_ ABSL_GUARDED_BY(mutex_) = std::chrono::seconds(1);
  std::unordered_multiset<std::string> renewed_handles_ ABSL_GUARDED_BY(mutex_);
  std::vector<QueuedRelease> queued_releases_ ABSL_GUARDED_BY(mutex_);
  // These are queued again after the next successful renewal.
  std::vector<QueuedRelease> failed_releases_ ABSL_GUARDED_BY(mutex_);
  bool is_sending_releases_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread renewal_thread_;  // It is declared last, because it uses the other members.
};

}  // namespace attnd
