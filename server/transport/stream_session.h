// Serves the ordered calls of one gRPC stream or one shared-memory connection.
#pragma once

#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "server/transport/auth/auth_tokens.h"
#include "server/transport/handlers.h"

namespace attnd {

// A client may pipeline steps, sending one before it has read the reply to the previous one. If a
// step fails, the session aborts each later step on the same sequences that was sent before the
// client read that failure. Requests are indexed from 0 in order of arrival. Not thread-safe.
class StreamSession {
 public:
  using RequestParser = absl::FunctionRef<absl::Status(v1::StreamRequest&)>;
  using ReplySender = absl::FunctionRef<void(v1::StreamResponse&, Payload&)>;

  // `region` is the client's shared memory. It is empty for gRPC.
  StreamSession(Handlers& handlers, Authenticator authenticator, CallContext context,
                ShmRegionView region = {})
      : handlers_(handlers),
        authenticator_(std::move(authenticator)),
        context_(std::move(context)),
        region_(region) {}

  // Serves a request whose bytes have just arrived. A failed call is reported in its reply. This
  // fails only if the auth token is no longer valid; it has then sent no reply, and the caller must
  // end the session.
  absl::Status ServeRequest(RequestParser parse_request, ReplySender send_reply);

  // If called from a RequestParser, it also applies to the request that is being parsed.
  void set_region(ShmRegionView region) { region_ = region; }
  // Returns whether the last call was a successful step, so that the next may be its next chunk.
  bool IsStepInProgress() const { return last_step_hash_.has_value(); }

 private:
  absl::Status DispatchRequest(const v1::StreamRequest& request, Clock::time_point receive_time,
                               v1::StreamResponse& response, Payload& payload);
  // Fails if `step` follows a failed step on one of its sequences whose reply was not among the
  // first `read_reply_count`.
  absl::Status CheckUnreadFailures(const v1::StepRequest& step, int64_t read_reply_count);
  void RecordStepFailure(const v1::StepRequest& step);

  Handlers& handlers_;
  Authenticator authenticator_;
  CallContext context_;
  ShmRegionView region_;
  int64_t request_index_ = 0;
  // Maps the hash of a sequence's handle to the index of its latest failed step, until the client
  // has read that reply.
  absl::flat_hash_map<size_t, int64_t> unread_failures_;
  // The index of the latest failed request whose sequences are not in `unread_failures_`, because
  // it was rejected before it was parsed or because that map was full.
  int64_t untracked_failure_index_ = -1;
  // The hash of the last step's request ID and layer, which all chunks of a step share.
  std::optional<size_t> last_step_hash_;
};

}  // namespace attnd
