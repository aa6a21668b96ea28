// The interface through which a connection hands calls to a transport, and the errors that all
// transports share.
#pragma once

#include <chrono>

#include "absl/functional/function_ref.h"
#include "client/cpp/cancellation.h"
#include "proto/codec/codec.h"

namespace attnd {

// Calls that must run in order, and their progress. If a transport stops early, another transport
// or a retry continues from `success_count`.
struct CallBatch {
  int64_t call_count;
  absl::FunctionRef<void(int64_t call_index, OutgoingCall&)> encode_call;
  // Receives each successful reply, after its output tensors have been written.
  absl::FunctionRef<void(const v1::StreamResponse&)> on_success;

  int64_t success_count = 0;
  absl::Status failure;  // The server's error for the call at index `success_count`.

  bool is_finished() const { return success_count == call_count || !failure.ok(); }
  // Replies must arrive in order. Those that follow a failure are ignored.
  void RecordReply(const v1::StreamResponse& response) {
    if (is_finished()) return;
    if (response.has_error()) {
      failure = Decode(response.error());
    } else {
      on_success(response);
      ++success_count;
    }
  }
};

inline absl::Status ReplyTimeoutError(std::chrono::milliseconds timeout) {
  return absl::DeadlineExceededError("no reply within " + std::to_string(timeout.count()) + " ms");
}

inline absl::Status MalformedReplyError() {
  return absl::InternalError("the server's reply is malformed");
}

// Returns whether `status` means that the client stopped waiting for a reply.
inline bool IsTimeoutOrCancellation(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status);
}

// Calls WaitCancellably, and returns ReplyTimeoutError after `timeout`.
inline absl::Status WaitForReply(absl::FunctionRef<bool(TimePoint)> wait_until,
                                 std::chrono::milliseconds timeout) {
  absl::Status status = WaitCancellably(wait_until, std::chrono::steady_clock::now() + timeout);
  return absl::IsDeadlineExceeded(status) ? ReplyTimeoutError(timeout) : status;
}

}  // namespace attnd
