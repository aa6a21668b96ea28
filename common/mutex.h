// std::mutex with the annotations that Clang's -Wthread-safety checks. absl::Mutex is not used
// because Debian's build of it is invisible to ThreadSanitizer.
#pragma once

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace attnd {

class ABSL_LOCKABLE Mutex : public std::mutex {};

// Holds a Mutex for a scope. It can be passed to std::condition_variable's wait functions.
class ABSL_SCOPED_LOCKABLE MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : unique_lock(mutex) {}
  // NOLINTNEXTLINE(performance-trivially-destructible,modernize-use-equals-default)
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {}

  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { unlock(); }
};

}  // namespace attnd
