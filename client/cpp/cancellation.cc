#include "client/cpp/cancellation.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace attnd {
namespace {

thread_local CancellationScope* innermost_scope = nullptr;

}  // namespace

CancellationScope::CancellationScope(std::function<bool()> should_cancel)
    : should_cancel_(std::move(should_cancel)),
      outer_scope_(std::exchange(innermost_scope, this)),
      next_poll_time_(std::chrono::steady_clock::now() + kCancellationPollInterval) {}

CancellationScope::~CancellationScope() { innermost_scope = outer_scope_; }

absl::Status CancellationScope::CheckCancellation() {
  for (CancellationScope* scope = innermost_scope; scope != nullptr; scope = scope->outer_scope_) {
    const TimePoint now = std::chrono::steady_clock::now();
    if (!scope->is_cancelled_ && now >= scope->next_poll_time_) {
      scope->next_poll_time_ = now + kCancellationPollInterval;
      scope->is_cancelled_ = scope->should_cancel_();
    }
    if (scope->is_cancelled_) return absl::CancelledError("the call was interrupted");
  }
  return absl::OkStatus();
}

absl::Status WaitCancellably(absl::FunctionRef<bool(TimePoint)> wait_until, TimePoint deadline) {
  while (true) {
    const TimePoint poll_deadline =
        std::min(deadline, std::chrono::steady_clock::now() + kCancellationPollInterval);
    if (wait_until(poll_deadline)) return absl::OkStatus();
    if (poll_deadline == deadline) return absl::DeadlineExceededError("the deadline passed");
    ATTND_RETURN_IF_ERROR(CancellationScope::CheckCancellation());
  }
}

}  // namespace attnd
