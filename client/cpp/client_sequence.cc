#include "client/cpp/client_sequence.h"

#include <algorithm>
#include <utility>

#include "client/cpp/errors.h"
#include "common/random_id.h"

namespace attnd {

ClientSequence::ClientSequence(std::shared_ptr<Session> owning_session, SequenceInfo info)
    : session(std::move(owning_session)),
      handle(std::move(info.handle)),
      model_name(std::move(info.model)),
      version(info.version),
      lengths(std::move(info.lengths)),
      token_id_count(info.named_tokens) {
  session->StartLeaseRenewal(handle);
}

ClientSequence::~ClientSequence() {
  // A worker thread uses this object until its step has ended.
  if (last_step != nullptr) last_step->WaitForResult(*session).IgnoreError();
  StopLeaseRenewal(/*should_release=*/true);
}

int64_t ClientSequence::GetLength(int64_t layer) const {
  const MutexLock lock(mutex);
  return lengths[layer];
}

int64_t ClientSequence::GetMinLength() const {
  const MutexLock lock(mutex);
  return std::ranges::min(lengths);
}

int64_t ClientSequence::GetMaxLength() const {
  const MutexLock lock(mutex);
  return std::ranges::max(lengths);
}

uint64_t ClientSequence::GetVersion() const {
  const MutexLock lock(mutex);
  return version;
}

int64_t ClientSequence::GetTokenIdCount() const {
  const MutexLock lock(mutex);
  return token_id_count;
}

void ClientSequence::UpdateFromReply(const SequenceInfo& info) {
  const MutexLock lock(mutex);
  version = info.version;
  lengths = info.lengths;
  token_id_count = info.named_tokens;
  // A failed append matters only while there are IDs for tokens that have not been stored.
  if (failed_append && token_id_count <= std::ranges::max(lengths)) failed_append.reset();
}

absl::Status ClientSequence::WaitForSteps() const {
  MutexLock lock(mutex);
  const std::shared_ptr<StepFuture> step = last_step;
  lock.Unlock();
  return step == nullptr ? absl::OkStatus() : step->WaitForCompletion(*session);
}

void ClientSequence::SetLastStep(const std::shared_ptr<StepFuture>& step,
                                 StepFutures& predecessors) {
  const MutexLock lock(mutex);
  std::shared_ptr<StepFuture> previous_step = std::exchange(last_step, step);
  // The two are equal if a step lists this sequence twice, and a step must not wait for itself.
  if (previous_step != nullptr && previous_step != step && !previous_step->is_reported())
    predecessors.push_back(std::move(previous_step));
}

absl::StatusOr<SequenceInfo> ClientSequence::RunCall(const SequenceCall& call) {
  ATTND_RETURN_IF_ERROR(WaitForSteps());
  ATTND_RETURN_IF_ERROR(FlushPendingChange());
  return session->RunSingleSequenceCall(call);
}

void ClientSequence::SetPendingChange(TruncateCall::Entry truncation) {
  const MutexLock lock(mutex);
  truncation.sequence = handle;
  truncation.version = version;
  pending_change =
      TruncateCall{.entries = {std::move(truncation)}, .request_id = GenerateRandomId()};
}

void ClientSequence::SetPendingChange(ExtendCall::Entry extension) {
  const MutexLock lock(mutex);
  extension.sequence = handle;
  extension.version = version;
  extension.position = token_id_count;
  pending_change = ExtendCall{.entries = {std::move(extension)}};
}

absl::Status ClientSequence::FlushPendingChange() {
  MutexLock lock(mutex);
  if (!pending_change) return absl::OkStatus();
  const SequenceCall change = *pending_change;
  lock.Unlock();
  const absl::StatusOr<SequenceInfo> info = session->RunSingleSequenceCall(change);
  if (info.ok()) UpdateFromReply(*info);
  lock.Lock();
  if (!IsOutcomeUnknown(info.status())) pending_change.reset();
  return info.status();
}

bool ClientSequence::HasPendingChange() const {
  const MutexLock lock(mutex);
  return pending_change.has_value();
}

const TruncateCall::Entry* ClientSequence::GetPendingTruncation() const {
  const auto* const call = pending_change ? std::get_if<TruncateCall>(&*pending_change) : nullptr;
  return call != nullptr ? &call->entries.front() : nullptr;
}

void ClientSequence::StopLeaseRenewal(bool should_release) {
  MutexLock lock(mutex);
  if (!std::exchange(is_renewing_lease, false)) return;
  std::optional<SequenceCall> change = pending_change;
  lock.Unlock();
  session->StopLeaseRenewal(handle, should_release, std::move(change));
}

void ClientSequence::ResumeLeaseRenewal() {
  const MutexLock lock(mutex);
  if (!std::exchange(is_renewing_lease, true)) session->StartLeaseRenewal(handle);
}

StepFutures ChainStep(std::span<ClientSequence* const> sequences,
                      const std::shared_ptr<StepFuture>& step) {
  StepFutures predecessors;
  for (ClientSequence* sequence : sequences) sequence->SetLastStep(step, predecessors);
  return predecessors;
}

absl::Status ReportFailedSteps(const Session& session, std::span<ClientSequence* const> sequences) {
  // Wait before detaching the steps, so that they stay attached if the wait is cancelled.
  for (const ClientSequence* sequence : sequences) ATTND_RETURN_IF_ERROR(sequence->WaitForSteps());
  return WaitForPredecessors(session, ChainStep(sequences, nullptr));
}

}  // namespace attnd
