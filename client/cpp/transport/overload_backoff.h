// Client-side load shedding for large calls to an overloaded server.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "common/mutex.h"
#include "proto/api/entry_error.h"

namespace attnd {

inline bool IsQueueFull(const absl::Status& status) {
  const std::vector<Fault> entry_errors = FaultsOf(status);
  return !entry_errors.empty() && entry_errors[0].reason == Reason::kQueueFull;
}

// A server must read a whole request before it can reject it, which takes time from the work that
// it has accepted. So after it rejects a large call with QUEUE_FULL, large calls of at least half
// that size fail in the client for a short time. Thread-safe.
class OverloadBackoff {
 public:
  // Returns `send()`, or QUEUE_FULL during a backoff. `tensor_bytes` is the size of the input and
  // output tensors of the call's first request chunk.
  template <class SendFunction>
  absl::Status SendUnlessOverloaded(int64_t tensor_bytes, SendFunction send)
      ABSL_LOCKS_EXCLUDED(mutex_) {
    if (tensor_bytes < kMinLargeCallBytes) return send();
    MutexLock lock(mutex_);
    if (Clock::now() < backoff_end_time_ && tensor_bytes >= rejected_bytes_ / 2) {
      return EntryErrorList::FailAllEntries(
          1, Reason::kQueueFull,
          "the queue is full: the server has just rejected a call of similar size; try again");
    }
    lock.Unlock();
    absl::Status status = send();
    if (!IsQueueFull(status)) return status;
    lock.Lock();
    rejected_bytes_ = tensor_bytes;
    backoff_end_time_ =
        Clock::now() + std::min<Clock::duration>(tensor_bytes * kBackoffPerByte, kMaxBackoff);
    return status;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int64_t kMinLargeCallBytes = 1 << 20;
  // This is tens of times as long as the server takes to receive a byte.
  static constexpr std::chrono::nanoseconds kBackoffPerByte{10};
  static constexpr std::chrono::milliseconds kMaxBackoff{500};

  Mutex mutex_;
  Clock::time_point backoff_end_time_ ABSL_GUARDED_BY(mutex_);
  int64_t rejected_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnd
