// Implements StepFuture and its public wrapper, PendingStep.
#include "client/cpp/steps/step_future.h"

#include "attnd/client.h"
#include "client/cpp/cancellation.h"
#include "client/cpp/errors.h"
#include "client/cpp/session.h"

namespace attnd {

absl::Status StepFuture::WaitForCompletion(const Session& session) const {
  if (!is_complete() && session.IsInForkedChild()) return ForkedProcessError();
  return WaitForFuture(result_);
}

absl::StatusOr<StepTimes> StepFuture::WaitForResult(const Session& session) const {
  if (!is_complete() && session.IsInForkedChild()) return ForkedProcessError();
  return result_.get();
}

absl::Status WaitForPredecessors(const Session& session, const StepFutures& predecessors) {
  absl::Status status;
  for (const std::shared_ptr<StepFuture>& predecessor : predecessors)
    status.Update(predecessor->WaitForResult(session).status());
  if (status.ok() || absl::IsAborted(status)) return status;
  return absl::AbortedError(
      "an earlier step of the same sequence failed, so this call did not run: " +
      status.ToString(absl::StatusToStringMode::kWithNoExtraData));
}

PendingStep::PendingStep(std::shared_ptr<Session> session, std::shared_ptr<StepFuture> future)
    : session_(std::move(session)), future_(std::move(future)) {}
PendingStep::PendingStep(PendingStep&&) noexcept = default;
PendingStep::~PendingStep() { Join(); }

PendingStep& PendingStep::operator=(PendingStep other) noexcept {
  session_.swap(other.session_);
  future_.swap(other.future_);
  return *this;
}

bool PendingStep::done() const { return future_->is_complete() || future_->is_skipped(); }

void PendingStep::Cancel() const { future_->Cancel(); }

void PendingStep::Join() const {
  if (future_ == nullptr || done()) return;
  const absl::Status status = WaitCancellably([&](TimePoint deadline) {
    return future_->WaitUntil(deadline) || done() || session_->IsInForkedChild();
  });
  if (!status.ok()) Cancel();
  // Even after a cancellation, a step that has started may use its tensors until it completes.
  if (!done()) future_->WaitForResult(*session_).IgnoreError();
}

absl::StatusOr<StepTimes> PendingStep::Wait() {
  Join();
  // A skipped step stays unreported, because one of its predecessors may have failed as well.
  if (future_->is_skipped()) return absl::CancelledError("the step was cancelled before it ran");
  absl::StatusOr<StepTimes> result = future_->WaitForResult(*session_);
  // An interrupted caller sees the interrupt instead of a predecessor's failure, so that failure
  // stays unreported.
  if (!absl::IsAborted(result.status()) || CancellationScope::CheckCancellation().ok())
    future_->MarkReported();
  return result;
}

}  // namespace attnd
