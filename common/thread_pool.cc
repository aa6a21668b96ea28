#include "common/thread_pool.h"

#include <utility>

namespace attnd {

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    is_stopping_ = true;
  }
  state_changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Schedule(Task task) {
  {
    const MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (idle_thread_count_ < tasks_.size() && threads_.size() < max_thread_count_)
      threads_.emplace_back(&ThreadPool::RunWorker, this);
  }
  state_changed_.notify_one();
}

void ThreadPool::RunWorker() {
  while (true) {
    MutexLock lock(mutex_);
    ++idle_thread_count_;
    while (!is_stopping_ && tasks_.empty()) state_changed_.wait(lock);
    --idle_thread_count_;
    if (tasks_.empty()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.Unlock();
    task();
  }
}

}  // namespace attnd
