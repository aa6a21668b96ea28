// The request memory budget: admission control on the memory that calls hold.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "common/mutex.h"

namespace attnd {

// Bounds the memory of calls, from before a request is parsed until its reply has been sent.
//
// A new call is admitted if the running calls, including it, fit in `queue_bytes`. An extra 50% of
// headroom is only for unsent replies, small calls, and the later chunks of a step. Thread-safe.
class RequestMemoryBudget {
 private:
  using Clock = std::chrono::steady_clock;

  struct UnsentReply {
    Clock::time_point overdue_time;
    std::function<void()> cancel;  // Null once it has been called.
  };

 public:
  // A call of at most this size is never counted or rejected. The limit on open calls bounds the
  // total of such calls.
  static constexpr int64_t kMaxUncountedBytes = 64 << 10;
  // A call of at most this size may use the headroom. Renewing 4,096 leases needs less.
  static constexpr int64_t kMaxSmallCallBytes = 2 << 20;

  // The memory of one call, which is released on destruction. Not thread-safe.
  class Reservation {
   public:
    // `is_continuation` lets the call use the headroom. Set it for a later chunk of a step, whose
    // rejection would waste the earlier chunks.
    Reservation(RequestMemoryBudget& budget, bool is_continuation)
        : budget_(budget), is_continuation_(is_continuation) {}
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation();

    // Reserves `added_bytes` more. Call it before allocating them. The error is RESOURCE_EXHAUSTED,
    // with the reason QUEUE_FULL if a retry could succeed after other calls finish.
    absl::Status Add(int64_t added_bytes);

    // Replaces the reservation with one for the call's reply. It must be the last method called.
    // If memory is short and the client is slow to read the reply, another thread calls `cancel`
    // with the budget's mutex held, so `cancel` must not destroy this reservation.
    void ReplaceWithReply(int64_t reply_bytes, std::function<void()> cancel);

   private:
    RequestMemoryBudget& budget_;
    const bool is_continuation_;
    int64_t reserved_bytes_ = 0;
    // The bytes that are included in the budget's totals. It is 0 up to kMaxUncountedBytes.
    int64_t counted_bytes_ = 0;
    std::optional<std::list<UnsentReply>::iterator> reply_;  // Set if those bytes are a reply.
  };

  // A call that runs alone may exceed `queue_bytes`, up to `single_call_bytes`.
  explicit RequestMemoryBudget(int64_t queue_bytes, int64_t single_call_bytes = INT64_MAX)
      : queue_bytes_(queue_bytes),
        max_total_bytes_(queue_bytes + queue_bytes / 2),
        single_call_bytes_(single_call_bytes) {}

 private:
  // Raises one running call's usage from `old_bytes` to `new_bytes`, if that fits.
  absl::Status GrowRunningCall(int64_t old_bytes, int64_t new_bytes, bool can_use_headroom)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns whether it cancelled any reply.
  bool CancelOverdueReplies() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t queue_bytes_;
  const int64_t max_total_bytes_;  // `queue_bytes_` plus the headroom.
  const int64_t single_call_bytes_;

  Mutex mutex_;
  std::condition_variable reply_released_;
  int64_t running_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t reply_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::list<UnsentReply> unsent_replies_ ABSL_GUARDED_BY(mutex_);
};

// Returns the error, with the reason QUEUE_FULL, for a call that is rejected to shed load.
absl::Status QueueFullError(const std::string& detail);

}  // namespace attnd
