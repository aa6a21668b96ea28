#include "server/transport/grpc/completion_queue_threads.h"

#include <malloc.h>
#include <pthread.h>

#include <chrono>
#include <system_error>
#include <thread>

#include "server/transport/process_limits.h"

namespace attnd {
namespace {

// With fewer pollers, one of gRPC's internal threads would take over polling the sockets.
constexpr int kMinPollingThreadCount = 2;
constexpr std::chrono::seconds kThreadIdleTimeout{2};

}  // namespace

CompletionQueueThreads::CompletionQueueThreads(grpc::CompletionQueue& queue) : queue_(queue) {
  TryAddThread();
}

CompletionQueueThreads::~CompletionQueueThreads() {
  queue_.Shutdown();
  MutexLock lock(mutex_);
  thread_exited_.wait(lock,
                      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return thread_count_ == 0; });
}

void CompletionQueueThreads::TryAddThread() {
  const MutexLock lock(mutex_);
  if (thread_count_ > kMinPollingThreadCount && !HasAddressSpaceForThread()) return;
  try {
    ++polling_thread_count_;
    std::thread(&CompletionQueueThreads::ProcessEvents, this).detach();
    ++thread_count_;
  } catch (const std::system_error&) {
    --polling_thread_count_;  // Events wait for one of the existing threads.
  }
}

void CompletionQueueThreads::ProcessEvents() {
  pthread_setname_np(pthread_self(), "attnd-call");
  while (true) {
    void* tag = nullptr;
    bool ok = false;
    const auto result =
        queue_.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kThreadIdleTimeout);
    const int other_poller_count = --polling_thread_count_;
    if (result == grpc::CompletionQueue::GOT_EVENT) {
      if (other_poller_count < kMinPollingThreadCount) TryAddThread();
      (*static_cast<CompletionCallback*>(tag))(ok);
    } else if (result == grpc::CompletionQueue::SHUTDOWN ||
               other_poller_count > kMinPollingThreadCount) {
      // The last surplus thread returns free memory to the kernel. Otherwise each of malloc's
      // arenas would stay at its peak size after a burst of calls.
      if (other_poller_count == kMinPollingThreadCount + 1) malloc_trim(0);
      break;
    }
    ++polling_thread_count_;
  }
  const MutexLock lock(mutex_);
  --thread_count_;
  thread_exited_.notify_all();
}

}  // namespace attnd
