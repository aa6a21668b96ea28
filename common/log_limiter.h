#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/mutex.h"

namespace attnd {

// Bounds the rate of one kind of log entry, so that clients cannot fill the log. It admits `burst`
// entries at once, and then one for each `interval`. Thread-safe.
class LogLimiter {
 public:
  using Clock = std::chrono::steady_clock;

  explicit LogLimiter(int burst = 20, Clock::duration interval = std::chrono::seconds(1))
      : interval_(interval), burst_duration_(burst * interval) {}

  // Returns nothing if the entry must be dropped. Otherwise returns a suffix for the entry, which
  // counts those dropped since the previous one and is empty if there were none.
  std::optional<std::string> Admit(Clock::time_point now = Clock::now()) {
    const MutexLock lock(mutex_);
    const Clock::time_point refill_time = std::max(refill_time_, now) + interval_;
    if (refill_time > now + burst_duration_) {
      ++dropped_count_;
      return std::nullopt;
    }
    refill_time_ = refill_time;
    if (dropped_count_ == 0) return "";
    return absl::StrCat(" (", std::exchange(dropped_count_, 0), " similar entries were dropped)");
  }

 private:
  const Clock::duration interval_;
  const Clock::duration burst_duration_;

  Mutex mutex_;
  // The time at which the whole burst is available again.
  Clock::time_point refill_time_ ABSL_GUARDED_BY(mutex_);
  int64_t dropped_count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnd
