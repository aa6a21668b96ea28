// Cooperative preemption of a long CPU batch.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "kernels/cpu/kernel.h"

namespace attnd::cpu {

// One worker's checkpoint in a preemptible batch. It gives the core to preempting work. It also
// yields periodically to the threads that receive requests, which the OS scheduler would otherwise
// leave waiting for milliseconds.
class PreemptionPoint final : public Checkpoint {
 public:
  // Call this before each preemptible batch. Worker 0 passes `preemption` and runs the preempting
  // work. The other workers pass null, and sleep while `is_paused` is true.
  void Reset(Preemption* preemption, std::atomic<bool>& is_paused) {
    preemption_ = preemption;
    is_paused_ = &is_paused;
  }

  void YieldIfRequested() override {
    if (const Clock::time_point start = Clock::now(); start >= next_yield_time_) {
      std::this_thread::yield();
      // Running for at least as long as the yield took limits a busy competing process to half of
      // the core.
      const Clock::time_point end = Clock::now();
      next_yield_time_ = end + (end - start) + kYieldPeriod;
    }
    is_paused_->wait(true);
    if (preemption_ == nullptr || !preemption_->IsRequested()) return;
    preemption_->RunPendingWork();
    // Yield at the next checkpoint, so that the threads that the preempting work woke can run.
    next_yield_time_ = {};
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kYieldPeriod{100};

  Preemption* preemption_ = nullptr;
  std::atomic<bool>* is_paused_ = nullptr;
  Clock::time_point next_yield_time_;
};

}  // namespace attnd::cpu
