// The client's state for one sequence on a server. It implements a Sequence, and each shard of a
// cluster's sequence.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/session.h"
#include "client/cpp/steps/failed_append.h"
#include "common/mutex.h"
#include "common/status.h"

namespace attnd {

// A *change* is a truncation or a registration of token IDs. It is stored as `pending_change`
// before it is sent, and stays there until the server's answer is known. So a change whose reply is
// lost is resent before the sequence's next use, and the client and the server agree again.
//
// Thread-safe. No member function may be called with `mutex` held, unless it is annotated so.
struct ClientSequence {
  // Starts renewing the sequence's lease.
  ClientSequence(std::shared_ptr<Session> owning_session, SequenceInfo info);
  // Waits for the last step, and releases the sequence unless lease renewal has been stopped.
  ~ClientSequence();

  // These return the values last known to the client, and ignore `pending_change`.
  int64_t GetLength(int64_t layer) const ABSL_LOCKS_EXCLUDED(mutex);
  int64_t GetMinLength() const ABSL_LOCKS_EXCLUDED(mutex);
  int64_t GetMaxLength() const ABSL_LOCKS_EXCLUDED(mutex);
  uint64_t GetVersion() const ABSL_LOCKS_EXCLUDED(mutex);
  int64_t GetTokenIdCount() const ABSL_LOCKS_EXCLUDED(mutex);
  // Copies the version, lengths and token ID count from a server's reply.
  void UpdateFromReply(const SequenceInfo& info) ABSL_LOCKS_EXCLUDED(mutex);

  // Waits for the queued steps. It returns this thread's errors, such as its cancellation, but not
  // a step's.
  absl::Status WaitForSteps() const ABSL_LOCKS_EXCLUDED(mutex);
  // Makes `step`, which may be null, the last step. Appends the previous one to `predecessors`,
  // unless its result has been reported to the caller.
  void SetLastStep(const std::shared_ptr<StepFuture>& step, StepFutures& predecessors)
      ABSL_LOCKS_EXCLUDED(mutex);

  // Waits for the queued steps, flushes the pending change, and runs a call on this sequence alone.
  absl::StatusOr<SequenceInfo> RunCall(const SequenceCall& call) ABSL_LOCKS_EXCLUDED(mutex);
  // Does the same for a change, which is an entry that SetPendingChange accepts.
  template <class Change>
  absl::Status ApplyChange(Change change) ABSL_LOCKS_EXCLUDED(mutex) {
    ATTND_RETURN_IF_ERROR(WaitForSteps());
    ATTND_RETURN_IF_ERROR(FlushPendingChange());
    SetPendingChange(std::move(change));
    return FlushPendingChange();
  }

  // Stores a change without sending it, and fills in its handle and version. An extension's
  // position is set to the current token ID count. Any earlier change must have been flushed.
  void SetPendingChange(TruncateCall::Entry truncation) ABSL_LOCKS_EXCLUDED(mutex);
  void SetPendingChange(ExtendCall::Entry extension) ABSL_LOCKS_EXCLUDED(mutex);
  // Sends the pending change, if there is one. It must succeed before the sequence is used.
  absl::Status FlushPendingChange() ABSL_LOCKS_EXCLUDED(mutex);
  bool HasPendingChange() const ABSL_LOCKS_EXCLUDED(mutex);
  // Returns null unless the pending change is a truncation.
  const TruncateCall::Entry* GetPendingTruncation() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // With `should_release`, it also schedules the sequence's release. It does not wait for steps or
  // for the server, and does nothing if renewal has already been stopped.
  void StopLeaseRenewal(bool should_release) ABSL_LOCKS_EXCLUDED(mutex);
  void ResumeLeaseRenewal() ABSL_LOCKS_EXCLUDED(mutex);

  const std::shared_ptr<Session> session;
  const std::string handle;
  const std::string model_name;

  mutable Mutex mutex;  // It is never held during a call to the server.
  uint64_t version ABSL_GUARDED_BY(mutex);
  std::vector<int64_t> lengths ABSL_GUARDED_BY(mutex);  // Indexed by layer.
  int64_t token_id_count ABSL_GUARDED_BY(mutex);
  // A TruncateCall or an ExtendCall, with one entry.
  std::optional<SequenceCall> pending_change ABSL_GUARDED_BY(mutex);
  std::optional<FailedAppend> failed_append ABSL_GUARDED_BY(mutex);
  std::shared_ptr<StepFuture> last_step ABSL_GUARDED_BY(mutex);
  bool is_renewing_lease ABSL_GUARDED_BY(mutex) = true;
};

// Calls SetLastStep on each sequence, and returns the predecessors.
StepFutures ChainStep(std::span<ClientSequence* const> sequences,
                      const std::shared_ptr<StepFuture>& step);

// Waits for the sequences' queued steps. Returns ABORTED, once, if one of them failed and that
// failure has not been reported to the caller.
absl::Status ReportFailedSteps(const Session& session, std::span<ClientSequence* const> sequences);

}  // namespace attnd
