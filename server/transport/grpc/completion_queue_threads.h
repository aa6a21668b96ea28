// An elastic pool of threads that process the events of a gRPC completion queue.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>

#include "common/mutex.h"
#include "grpcpp/completion_queue.h"

namespace attnd {

// Every tag in the completion queue must point to one of these.
using CompletionCallback = std::function<void(bool ok)>;

// The thread that reads a request from its socket also runs the call, which avoids the thread
// wake-up that gRPC's synchronous server needs. A callback may therefore block. The pool grows to
// one thread per running call, plus a few that poll, and shrinks when threads are idle.
class CompletionQueueThreads {
 public:
  explicit CompletionQueueThreads(grpc::CompletionQueue& queue);
  // Shuts the queue down and drains it. The queue's gRPC server must have been shut down.
  ~CompletionQueueThreads();

 private:
  void TryAddThread() ABSL_LOCKS_EXCLUDED(mutex_);
  void ProcessEvents() ABSL_LOCKS_EXCLUDED(mutex_);

  grpc::CompletionQueue& queue_;
  std::atomic<int> polling_thread_count_ = 0;

  Mutex mutex_;
  std::condition_variable thread_exited_;
  int thread_count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnd
