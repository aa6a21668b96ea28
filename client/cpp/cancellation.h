// Cancels a client call that is blocked, for example on Ctrl-C. Every wait that depends on a server
// goes through WaitCancellably, which polls the calling thread's cancellation scopes.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <future>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace attnd {

using TimePoint = std::chrono::steady_clock::time_point;

inline constexpr std::chrono::milliseconds kCancellationPollInterval{50};

// While a scope exists, its thread's calls fail with CANCELLED once `should_cancel` has returned
// true. The predicate runs on that thread, at most once in each kCancellationPollInterval, so a
// short call never runs it. Scopes can be nested.
class CancellationScope {
 public:
  explicit CancellationScope(std::function<bool()> should_cancel);
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope();

  // Returns CANCELLED if any of this thread's scopes has been cancelled.
  static absl::Status CheckCancellation();

 private:
  const std::function<bool()> should_cancel_;
  CancellationScope* const outer_scope_;
  TimePoint next_poll_time_;
  bool is_cancelled_ = false;
};

// Calls `wait_until` with short deadlines until it returns true. Returns CANCELLED if the thread is
// cancelled, or DEADLINE_EXCEEDED at `deadline`. `wait_until` must hold no lock when it returns
// false, because a scope's predicate may acquire Python's GIL.
absl::Status WaitCancellably(absl::FunctionRef<bool(TimePoint)> wait_until,
                             TimePoint deadline = TimePoint::max());

// Waits until a std::future or std::shared_future is ready, or this thread is cancelled.
template <class Future>
absl::Status WaitForFuture(const Future& future) {
  return WaitCancellably(
      [&](TimePoint deadline) { return future.wait_until(deadline) == std::future_status::ready; });
}

// Propagates one thread's cancellation to tasks that it runs on other threads. The group must
// outlive those tasks.
class CancellationGroup {
 public:
  // Returns a callable that runs `task` in a scope that is cancelled together with the group.
  template <class Task>
  auto WrapTask(Task task) {
    return [this, task = std::move(task)] {
      const CancellationScope scope([this] { return is_cancelled_.load(); });
      return task();
    };
  }

  // Waits for a task and returns its result. If this thread is cancelled first, it cancels all the
  // group's tasks, and still waits for this one.
  template <class Result>
  Result GetResult(std::future<Result>& future) {
    if (!WaitForFuture(future).ok()) is_cancelled_ = true;
    return future.get();
  }

 private:
  std::atomic<bool> is_cancelled_ = false;
};

}  // namespace attnd
