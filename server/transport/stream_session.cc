#include "server/transport/stream_session.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "common/range.h"
#include "common/status.h"
#include "server/transport/request_memory.h"

namespace attnd {
namespace {

constexpr int64_t kMaxTimeoutUs = int64_t{1} << 50;  // 35 years, which cannot overflow a deadline.
// Bounds `unread_failures_` at 136 KiB per stream, however many handles a client sends.
constexpr size_t kMaxTrackedFailures = 4096;

// Returns the name of the request's field that holds its call, such as "decode".
absl::string_view GetCallName(const v1::StreamRequest& request) {
  const auto* field = v1::StreamRequest::descriptor()->FindFieldByNumber(request.call_case());
  return field == nullptr ? "Stream" : absl::string_view(field->name());
}

}  // namespace

absl::Status StreamSession::ServeRequest(RequestParser parse_request, ReplySender send_reply) {
  const Clock::time_point receive_time = Clock::now();
  ATTND_RETURN_IF_ERROR(authenticator_.Authenticate(context_));
  CallArena arena;
  auto& request = arena.CreateMessage<v1::StreamRequest>();
  auto& response = arena.CreateMessage<v1::StreamResponse>();
  const InflightCounter::Guard inflight_guard(handlers_.inflight_counter());
  absl::Status status = inflight_guard.status();
  if (status.ok()) status = parse_request(request);
  if (absl::IsResourceExhausted(status)) untracked_failure_index_ = request_index_;
  Payload payload{region_};
  if (status.ok()) status = DispatchRequest(request, receive_time, response, payload);
  if (!status.ok()) {
    last_step_hash_.reset();
    payload = {};
    handlers_.ReportFailure(status, *response.mutable_error(),
                            {GetCallName(request), context_.tenant});
  }
  send_reply(response, payload);
  ++request_index_;
  return absl::OkStatus();
}

absl::Status StreamSession::DispatchRequest(const v1::StreamRequest& request,
                                            Clock::time_point receive_time,
                                            v1::StreamResponse& response, Payload& payload) {
  CallContext context = context_;
  const std::optional<size_t> previous_step_hash = std::exchange(last_step_hash_, std::nullopt);
  if (request.has_out_place()) payload.out_place = &request.out_place();
  if (request.has_lse_place()) payload.lse_place = &request.lse_place();
  if (request.has_timeout_us()) {
    const std::chrono::microseconds timeout(
        std::clamp<int64_t>(request.timeout_us(), 0, kMaxTimeoutUs));
    context.deadline = std::min(context.deadline, receive_time + timeout);
  }
  if (request.has_attention()) {
    return handlers_.RunAttention(request.attention(), context, receive_time,
                                  *response.mutable_step(), payload);
  }
  if (const std::optional<BlockPoolCall> call = DecodeBlockPoolCall(request))
    return handlers_.RunBlockPoolCall(*call, context, *response.mutable_block_pool());
  if (!request.has_prefill() && !request.has_decode()) {
    return handlers_.RunSequenceCall(request, context, *response.mutable_sequences());
  }

  const v1::StepRequest& step = request.has_prefill() ? request.prefill() : request.decode();
  last_step_hash_ = absl::HashOf(step.request_id(), step.layer());
  context.is_continuation = !step.request_id().empty() && last_step_hash_ == previous_step_hash;
  absl::Status status = CheckUnreadFailures(
      step, request.has_replies_read() ? request.replies_read() : request_index_);
  if (status.ok()) {
    status = handlers_.RunStep(step, request.has_prefill() ? Phase::kPrefill : Phase::kDecode,
                               context, receive_time, *response.mutable_step(), payload);
  }
  if (!status.ok()) RecordStepFailure(step);
  return status;
}

absl::Status StreamSession::CheckUnreadFailures(const v1::StepRequest& step,
                                                int64_t read_reply_count) {
  if (!unread_failures_.empty()) {
    absl::erase_if(unread_failures_,
                   [&](const auto& failure) { return failure.second < read_reply_count; });
    const auto has_failed = [&](const v1::StepEntry& entry) {
      return unread_failures_.contains(absl::HashOf(entry.sequence()));
    };
    if (std::ranges::any_of(step.entries(), has_failed) ||
        (step.has_pool() && unread_failures_.contains(absl::HashOf(step.pool().handle())))) {
      return MakeEarlierStepFailedError();
    }
  }
  if (untracked_failure_index_ < Max(0, read_reply_count)) return absl::OkStatus();
  return QueueFullError(
      "an earlier call on this stream failed, and may have used the same sequences");
}

void StreamSession::RecordStepFailure(const v1::StepRequest& step) {
  const auto record_handle = [&](const std::string& handle) {
    if (unread_failures_.size() == kMaxTrackedFailures) {
      untracked_failure_index_ = request_index_;
    } else {
      unread_failures_[absl::HashOf(handle)] = request_index_;
    }
  };
  for (const v1::StepEntry& entry : step.entries()) record_handle(entry.sequence());
  if (step.has_pool()) record_handle(step.pool().handle());
}

}  // namespace attnd
