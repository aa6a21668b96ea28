// Implements Sequence, the public wrapper of a ClientSequence.
#include <algorithm>

#include "attnd/client.h"
#include "client/cpp/client_sequence.h"
#include "client/cpp/errors.h"
#include "common/random_id.h"
#include "common/status.h"
#include "proto/api/step_validation.h"

namespace attnd {
namespace {

absl::Status CheckEarlierSteps(ClientSequence* sequence) {
  return ReportFailedSteps(*sequence->session, {&sequence, 1});
}

}  // namespace

Sequence::Sequence(std::shared_ptr<Session> session, SequenceInfo info)
    : state_(std::make_unique<ClientSequence>(std::move(session), std::move(info))) {}
Sequence::Sequence(std::unique_ptr<ClientSequence> state) : state_(std::move(state)) {}
Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

const std::string& Sequence::handle() const { return state_->handle; }

absl::StatusOr<int64_t> Sequence::Length(int64_t layer) const {
  ClientSequence& state = *state_;
  ATTND_RETURN_IF_ERROR(state.WaitForSteps());
  MutexLock lock(state.mutex);
  const TruncateCall::Entry* truncation = state.GetPendingTruncation();
  if (truncation != nullptr && truncation->path) {
    // Only the server knows how many tokens remain after a tree path is kept.
    lock.Unlock();
    ATTND_RETURN_IF_ERROR(state.FlushPendingChange());
    lock.Lock();
    truncation = state.GetPendingTruncation();
  }
  ATTND_RETURN_IF_ERROR(CheckLayerIndex(layer, state.lengths.size()));
  const int64_t length = state.lengths[layer];
  const bool is_truncated = truncation != nullptr && truncation->layer.value_or(layer) == layer;
  return is_truncated ? std::clamp<int64_t>(truncation->length, 0, length) : length;
}

absl::StatusOr<int64_t> Sequence::MinTruncate() {
  ATTND_ASSIGN_OR_RETURN(const SequenceInfo info, state_->RunCall(GetCall{{handle()}}));
  return info.min_truncate;
}

absl::Status Sequence::Synchronize() {
  ATTND_RETURN_IF_ERROR(CheckEarlierSteps(state_.get()));
  ATTND_RETURN_IF_ERROR(state_->FlushPendingChange());
  return StopCachingAfterFailure(*state_);
}

void Sequence::RecordRejectedStep(int64_t layer) {
  RecordFailedAppend(*state_, layer, [] { return std::optional<size_t>(); });
}

absl::StatusOr<Sequence> Sequence::Fork() {
  ATTND_RETURN_IF_ERROR(Synchronize());
  ATTND_ASSIGN_OR_RETURN(SequenceInfo info,
                         state_->RunCall(ForkCall{{handle()}, GenerateRandomId()}));
  return Sequence(state_->session, std::move(info));
}

absl::Status Sequence::Truncate(int64_t length) {
  return state_->ApplyChange(TruncateCall::Entry{.length = length});
}

absl::Status Sequence::KeepPath(std::vector<int64_t> nodes) {
  ATTND_RETURN_IF_ERROR(CheckEarlierSteps(state_.get()));
  return state_->ApplyChange(TruncateCall::Entry{.path = std::move(nodes)});
}

absl::Status Sequence::ExtendTokens(std::vector<uint32_t> ids) {
  ATTND_RETURN_IF_ERROR(CheckEarlierSteps(state_.get()));
  return state_->ApplyChange(ExtendCall::Entry{.ids = std::move(ids)});
}

absl::StatusOr<int64_t> Sequence::NamedTokens() {
  ATTND_RETURN_IF_ERROR(state_->WaitForSteps());
  ATTND_RETURN_IF_ERROR(state_->FlushPendingChange());
  return state_->GetTokenIdCount();
}

absl::Status Sequence::Reserve(int64_t tokens) {
  return state_->RunCall(ReserveCall{{{.sequence = handle(), .token_count = tokens}}}).status();
}

absl::Status Sequence::Release() {
  ATTND_RETURN_IF_ERROR(state_->WaitForSteps());
  // A pending rollback goes first, to remove the failed step's pages from the prefix cache. In a
  // cluster, each shard does that when it is released.
  absl::Status status =
      state_->session->is_cluster() ? absl::OkStatus() : state_->FlushPendingChange();
  if (!IsOutcomeUnknown(status)) {
    ATTND_ASSIGN_OR_RETURN(Service* const service, state_->session->GetReadyService());
    status = service->RunSequenceCall(SequenceCall(ReleaseCall{{handle()}})).status();
  }
  state_->StopLeaseRenewal(/*should_release=*/!status.ok());
  return status;
}

void Sequence::ReleaseInBackground() { state_->StopLeaseRenewal(/*should_release=*/true); }

const std::string& Sequence::Detach() {
  state_->StopLeaseRenewal(/*should_release=*/!Synchronize().ok());
  return handle();
}

}  // namespace attnd
