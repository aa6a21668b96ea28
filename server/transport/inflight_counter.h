// Counts the calls in flight, so that shutdown can wait for them.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>

#include "absl/status/status.h"
#include "common/mutex.h"

namespace attnd {

// Thread-safe.
class InflightCounter {
 public:
  // Counts one call for as long as the guard exists, unless draining has begun.
  class Guard {
   public:
    explicit Guard(InflightCounter& counter)
        : counter_(counter), is_admitted_(counter.TryIncrement()) {}
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() {
      if (is_admitted_) counter_.Decrement();
    }

    // UNAVAILABLE if the call must be rejected because the server is draining.
    absl::Status status() const {
      return is_admitted_ ? absl::OkStatus() : absl::UnavailableError("the server is stopping");
    }

   private:
    InflightCounter& counter_;
    const bool is_admitted_;
  };

  // Rejects all later calls, and returns whether the calls in flight finished within `timeout`.
  bool Drain(std::chrono::milliseconds timeout) ABSL_LOCKS_EXCLUDED(mutex_) {
    MutexLock lock(mutex_);
    is_draining_ = true;
    return drained_.wait_for(
        lock, timeout, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return call_count_ == 0; });
  }

 private:
  bool TryIncrement() ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    if (!is_draining_) ++call_count_;
    return !is_draining_;
  }

  void Decrement() ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    if (--call_count_ == 0 && is_draining_) drained_.notify_all();
  }

  Mutex mutex_;
  std::condition_variable drained_;
  int64_t call_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_draining_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace attnd
