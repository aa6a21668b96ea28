// The shared state of an asynchronous step, which Model::Start creates and PendingStep exposes.
#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <vector>

#include "proto/api/service.h"

namespace attnd {

class Session;

// The result and the cancellation state of one asynchronous step. Thread-safe.
class StepFuture {
 public:
  // The worker calls this before it reads the step's tensors. If it returns false, the step has
  // been cancelled and they may have been freed.
  bool TryStart() { return TryLeaveQueue(State::kStarted); }
  // Completes the step. It must be called exactly once, even for a skipped step.
  void SetResult(absl::StatusOr<StepTimes> result) { promise_.set_value(std::move(result)); }
  bool is_complete() const {
    return result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  // Does not block. A step that has started fails, and is rolled back, at its worker's next poll.
  void Cancel() {
    is_cancelled_ = true;
    TryLeaveQueue(State::kSkipped);
  }
  bool is_cancelled() const { return is_cancelled_; }
  // Whether the step was cancelled before it started. It still completes after its predecessors.
  bool is_skipped() const { return state_ == State::kSkipped; }

  // Records that the caller has received the result, so a failure does not abort later steps.
  void MarkReported() { is_reported_ = true; }
  bool is_reported() const { return is_reported_; }

  // Returns whether the step has completed by `deadline`.
  bool WaitUntil(std::chrono::steady_clock::time_point deadline) const {
    return result_.wait_until(deadline) == std::future_status::ready;
  }
  // Returns this thread's errors, such as its cancellation, but not the step's.
  absl::Status WaitForCompletion(const Session& session) const;
  // Cannot be cancelled. A forked child has no workers, so there it fails instead of blocking.
  absl::StatusOr<StepTimes> WaitForResult(const Session& session) const;

 private:
  enum class State : uint8_t { kQueued, kStarted, kSkipped };

  bool TryLeaveQueue(State new_state) {
    State expected = State::kQueued;
    return state_.compare_exchange_strong(expected, new_state);
  }

  std::atomic<State> state_ = State::kQueued;
  std::atomic<bool> is_cancelled_ = false;
  std::atomic<bool> is_reported_ = false;
  std::promise<absl::StatusOr<StepTimes>> promise_;
  const std::shared_future<absl::StatusOr<StepTimes>> result_ = promise_.get_future();
};

using StepFutures = std::vector<std::shared_ptr<StepFuture>>;

// Waits for the steps that precede a call, and returns ABORTED if one failed. The call would
// otherwise use a sequence that lacks that step's tokens.
absl::Status WaitForPredecessors(const Session& session, const StepFutures& predecessors);

}  // namespace attnd
