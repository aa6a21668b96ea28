// A pool of threads for tasks that block, such as calls to a server.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "common/mutex.h"

namespace attnd {

// Tasks start in FIFO order, so a task may wait for one that was scheduled before it. Threads are
// created on demand and last as long as the pool. Thread-safe.
class ThreadPool {
 public:
  using Task = std::move_only_function<void()>;

  explicit ThreadPool(size_t max_thread_count) : max_thread_count_(max_thread_count) {}
  // Waits for every scheduled task. It must not run on one of the pool's threads.
  ~ThreadPool();

  // Returns without waiting. `task` is run and then destroyed on one of the pool's threads.
  void Schedule(Task task) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void RunWorker() ABSL_LOCKS_EXCLUDED(mutex_);

  const size_t max_thread_count_;

  Mutex mutex_;
  std::condition_variable state_changed_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  size_t idle_thread_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd
