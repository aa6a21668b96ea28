#include "kernels/core/backend.h"

#include <condition_variable>
#include <utility>

#include "common/mutex.h"

namespace attnd {
namespace {

// Passes a status from a completion callback to the thread that waits for it.
class CompletionWaiter {
 public:
  void Complete(absl::Status status) ABSL_LOCKS_EXCLUDED(mutex_) {
    // The notification stays under the lock because the waiter destroys this object when it wakes.
    const MutexLock lock(mutex_);
    status_ = std::move(status);
    is_complete_ = true;
    completed_.notify_one();
  }

  absl::Status Wait() ABSL_LOCKS_EXCLUDED(mutex_) {
    MutexLock lock(mutex_);
    while (!is_complete_) completed_.wait(lock);
    return status_;
  }

 private:
  Mutex mutex_;
  std::condition_variable completed_;
  bool is_complete_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::Status CallAndWait(absl::FunctionRef<void(Backend::Completion)> start) {
  CompletionWaiter waiter;
  start([&waiter](absl::Status status) { waiter.Complete(std::move(status)); });
  return waiter.Wait();
}

}  // namespace attnd
