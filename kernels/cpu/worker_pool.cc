#include "kernels/cpu/worker_pool.h"

#include <chrono>

#include "hwy/cache_control.h"

namespace attnd::cpu {
namespace {

// An idle worker spins for about the cost of sleeping and being woken. Spinning for longer would
// take CPU time from a frontend that shares the cores.
constexpr std::chrono::microseconds kSpinTime{50};

// Returns true once condition() holds, or false after kSpinTime.
template <class Condition, class Pause>
bool SpinUntil(Condition condition, Pause pause) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    pause();
  }
  return true;
}

}  // namespace

WorkerPool::WorkerPool(int worker_count, bool should_spin_when_idle)
    : should_spin_when_idle_(should_spin_when_idle) {
  for (int worker_index = 1; worker_index < worker_count; ++worker_index)
    threads_.emplace_back(&WorkerPool::RunWorkerLoop, this, worker_index);
}

WorkerPool::~WorkerPool() {
  {
    const MutexLock lock(mutex_);
    is_stopping_ = true;
  }
  wake_condition_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::Run(int64_t task_count, bool should_wake_workers, Task task) {
  if (task_count == 0) return;
  if (task_count == 1) return task(0, 0);
  task_ = &task;
  task_count_ = task_count;
  unfinished_count_ = task_count;
  unclaimed_count_ = task_count;
  if (should_wake_workers && sleeper_count_ > 0) {
    {
      const MutexLock lock(mutex_);
      ++wake_count_;
    }
    wake_condition_.notify_all();
  }
  ClaimAndRunTasks(0);
  while (!SpinUntil([&] { return unfinished_count_ == 0; }, [] { hwy::Pause(); }))
    std::this_thread::yield();
}

void WorkerPool::ClaimAndRunTasks(int worker_index) {
  for (int64_t remaining_count = unclaimed_count_; remaining_count > 0;) {
    if (!unclaimed_count_.compare_exchange_weak(remaining_count, remaining_count - 1)) continue;
    (*task_)(task_count_ - remaining_count, worker_index);
    --unfinished_count_;
    remaining_count = unclaimed_count_;
  }
}

void WorkerPool::RunWorkerLoop(int worker_index) {
  while (true) {
    ClaimAndRunTasks(worker_index);
    // The spin yields, because a client that has just received a reply may be waiting for this
    // core.
    while (should_spin_when_idle_ &&
           SpinUntil([&] { return unclaimed_count_ > 0; }, [] { std::this_thread::yield(); })) {
      ClaimAndRunTasks(worker_index);
    }
    MutexLock lock(mutex_);
    ++sleeper_count_;
    const uint64_t initial_wake_count = wake_count_;
    while (!is_stopping_ && wake_count_ == initial_wake_count && unclaimed_count_ <= 0)
      wake_condition_.wait(lock);
    --sleeper_count_;
    if (is_stopping_) return;
  }
}

}  // namespace attnd::cpu
