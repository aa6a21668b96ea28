// A low-latency parallel-for, which the CPU backend uses for each stage of a batch.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/mutex.h"

namespace attnd::cpu {

// Runs one parallel loop at a time. The calling thread is worker 0 and also executes tasks. It
// waits only for tasks that have been claimed, so a worker thread that is asleep or descheduled
// reduces parallelism but does not block the loop.
class WorkerPool {
 public:
  using Task = absl::FunctionRef<void(int64_t task_index, int worker_index)>;

  // Without `should_spin_when_idle`, a thread sleeps as soon as no task is left to claim.
  WorkerPool(int worker_count, bool should_spin_when_idle);
  ~WorkerPool();

  // Starts tasks 0 to task_count − 1 in order, and returns when all have finished. Sleeping threads
  // are woken only if `should_wake_workers`, because that costs the caller a few microseconds and
  // they take tens of microseconds to start.
  void Run(int64_t task_count, bool should_wake_workers, Task task) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void RunWorkerLoop(int worker_index) ABSL_LOCKS_EXCLUDED(mutex_);
  void ClaimAndRunTasks(int worker_index);

  const bool should_spin_when_idle_;
  // These are written before `unclaimed_count_`, and are read only by a worker that has claimed a
  // task.
  const Task* task_ = nullptr;
  int64_t task_count_ = 0;
  alignas(64) std::atomic<int64_t> unclaimed_count_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_count_ = 0;

  alignas(64) std::atomic<int> sleeper_count_ = 0;
  Mutex mutex_;
  std::condition_variable wake_condition_;
  uint64_t wake_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace attnd::cpu
