#include "client/cpp/client_block_pool.h"

#include <utility>

#include "client/cpp/errors.h"

namespace attnd {
namespace {

absl::Status MakeLostPoolError(absl::string_view cause) {
  return EntryErrorList::FailAllEntries(
      1, Reason::kUnknownHandle,
      absl::StrCat("the block pool is lost, because ", cause,
                   "; reserve a new pool, and treat all its blocks as empty"));
}

}  // namespace

ClientBlockPool::ClientBlockPool(std::shared_ptr<Session> owning_session,
                                 std::shared_ptr<const ModelSpec> model_spec,
                                 std::vector<BlockGroup> block_groups, BlockPoolInfo pool_info)
    : session(std::move(owning_session)),
      spec(std::move(model_spec)),
      groups(std::move(block_groups)),
      info(std::move(pool_info)) {
  session->StartLeaseRenewal(info.handle);
}

absl::StatusOr<Service*> ClientBlockPool::GetReadyService() const {
  const State state = state_;
  if (state == State::kReserved) return session->GetReadyService();
  return MakeLostPoolError(state == State::kReleased
                               ? "it was released"
                               : "a call that writes to it got no reply, and could still overwrite "
                                 "newer tokens");
}

absl::Status ClientBlockPool::HandleCallError(const absl::Status& status, bool writes_slots) {
  // A model that has a pool cannot be deleted, so a server that lacks the model lacks the pool too.
  if (absl::IsNotFound(status)) {
    return MakeLostPoolError(
        absl::StrCat("the server restarted, its lease expired, or an operator removed it (",
                     status.message(), ")"));
  }
  if (writes_slots && IsOutcomeUnknown(status) &&
      session->transport_hooks().CanRunAbandonedCalls()) {
    MarkReleased(State::kReleasedAfterUnansweredWrite);
    return {status.code(), absl::StrCat(status.message(),
                                        "; the block pool is lost, because the server may still "
                                        "run this write")};
  }
  return status;
}

void ClientBlockPool::MarkReleased(State new_state) {
  if (State expected = State::kReserved; state_.compare_exchange_strong(expected, new_state))
    session->StopLeaseRenewal(info.handle, /*should_release=*/true, std::nullopt);
}

}  // namespace attnd
