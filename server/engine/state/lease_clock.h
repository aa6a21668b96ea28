// The clock by which the leases of sequences and pins are measured.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>

namespace attnd {

using Clock = std::chrono::steady_clock;

// Follows `source`, but advances by at most `max_tick_interval` between calls to Tick. Time in
// which the server is paused, and so cannot receive renewals, therefore does not expire leases.
// Only the scheduler's executor may use this class.
class LeaseClock {
 public:
  LeaseClock(std::function<Clock::time_point()> source, Clock::duration max_tick_interval)
      : source_(std::move(source)), max_tick_interval_(max_tick_interval) {}

  Clock::time_point Now() const { return ConvertSourceTime(source_()); }

  void Tick() {
    const Clock::time_point source_time = source_();
    tick_time_ = ConvertSourceTime(source_time);
    tick_source_time_ = source_time;
  }

 private:
  Clock::time_point ConvertSourceTime(Clock::time_point source_time) const {
    return tick_time_ + std::min(source_time - tick_source_time_, max_tick_interval_);
  }

  const std::function<Clock::time_point()> source_;
  const Clock::duration max_tick_interval_;
  // The time of the last tick, on the source clock and on this clock.
  Clock::time_point tick_source_time_ = source_();
  Clock::time_point tick_time_;
};

}  // namespace attnd
