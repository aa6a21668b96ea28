#include "server/transport/handlers.h"

#include "common/status.h"
#include "proto/codec/tensor_codec.h"
#include "server/transport/process_limits.h"
#include "spdlog/spdlog.h"

namespace attnd {
namespace {

constexpr size_t kMaxLoggedMessageBytes = 512;

// Allocates a step's output. Unless the output is in shared memory, it is first charged to the
// request memory budget.
template <class Request>
absl::StatusOr<StepOutput> ReserveAndAllocateOutput(const Request& request, Shape shape,
                                                    const CallContext& context,
                                                    v1::StepResponse& response, Payload& payload) {
  const OutputSpec output_spec = OutputSpec::FromRequest(request, shape);
  ATTND_ASSIGN_OR_RETURN(const DataType type, Decode(output_spec.type, "out_type"));
  const int64_t out_bytes = shape.size() * GetElementSize(type);
  const int64_t lse_bytes = output_spec.has_lse ? shape.tokens * shape.heads * 4 : 0;
  // An oversized output is left to AllocateOutput, whose error is more specific.
  if (payload.region.empty() && out_bytes + lse_bytes <= kMaxMessageBytes) {
    // The LSE is stored in the response message, and is copied twice when that is serialized.
    ATTND_RETURN_IF_ERROR(context.ReserveMemory(out_bytes + 3 * lse_bytes));
  }
  return AllocateOutput(request, shape, response, payload);
}

}  // namespace

void Handlers::ReportFailure(const absl::Status& status, v1::Error& error, const FailedCall& call) {
  metrics_.RecordError(status, call.tenant);
  if (const auto suffix = log_limiters_.at(static_cast<size_t>(status.code())).Admit()) {
    spdlog::warn("{} failed{} with {}: {}{}", std::string(call.method),
                 call.tenant.empty() ? "" : " for tenant " + EscapeForMessage(call.tenant),
                 absl::StatusCodeToString(status.code()),
                 std::string(status.message().substr(0, kMaxLoggedMessageBytes)), *suffix);
  }
  if (absl::IsDataLoss(status)) std::call_once(lost_device_once_, on_lost_device_, status);
  Encode(status, error);
}

absl::Status Handlers::GetInfo(v1::GetInfoResponse& response) {
  ATTND_ASSIGN_OR_RETURN(const ServerInfo info, engine_.GetInfo());
  Encode(info, response);
  return absl::OkStatus();
}

absl::Status Handlers::GetMetrics(v1::GetMetricsResponse& response) {
  metrics_.ExportAggregates(response);
  return absl::OkStatus();
}

absl::Status Handlers::ListSequences(const v1::ListSequencesRequest& request,
                                     const CallContext& context,
                                     v1::ListSequencesResponse& response) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<SequenceSummary> summaries,
                         engine_.ListSequences({request.model(), request.after()}, context));
  for (const SequenceSummary& summary : summaries) {
    v1::SequenceSummary& encoded = *response.add_sequences();
    encoded.set_id(summary.id);
    encoded.set_model(summary.model);
    encoded.set_tokens(summary.token_count);
    encoded.set_bytes(summary.bytes);
    encoded.set_idle_ms(summary.idle_time / std::chrono::milliseconds(1));
    encoded.set_pinned(summary.is_pinned);
    encoded.set_block_count(summary.block_count);
  }
  return absl::OkStatus();
}

absl::Status Handlers::RemoveSequences(const v1::RemoveSequencesRequest& request,
                                       const CallContext& context) {
  return engine_.RemoveSequences({request.ids().begin(), request.ids().end()}, context);
}

absl::Status Handlers::RunModelCall(const absl::StatusOr<ModelCall>& call,
                                    const CallContext& context, v1::ModelsResponse& response) {
  ATTND_RETURN_IF_ERROR(call.status());
  if (call->operation == ModelCall::Operation::kCreate) ATTND_RETURN_IF_ERROR(CheckHeapCanGrow());
  ATTND_ASSIGN_OR_RETURN(const std::vector<ModelInfo> models, engine_.Call(*call, context));
  Encode(models, response);
  return absl::OkStatus();
}

absl::Status Handlers::RunSequenceCall(const v1::StreamRequest& request, const CallContext& context,
                                       v1::SequencesResponse& response) {
  ATTND_ASSIGN_OR_RETURN(const SequenceCall call, DecodeSequenceCall(request));
  if (request.has_open() || request.has_fork() || request.has_extend())
    ATTND_RETURN_IF_ERROR(CheckHeapCanGrow());
  ATTND_ASSIGN_OR_RETURN(const std::vector<SequenceInfo> sequences, engine_.Call(call, context));
  Encode(sequences, response);
  return absl::OkStatus();
}

absl::Status Handlers::RunPrefixCall(PrefixCall::Operation operation,
                                     const v1::PrefixRequest& request, const CallContext& context,
                                     v1::PrefixResponse& response) {
  ATTND_ASSIGN_OR_RETURN(const int64_t token_count,
                         engine_.Call(PrefixCall{operation, request.model(),
                                                 Decode(request.prefix()), request.holder()},
                                      context));
  response.set_tokens(token_count);
  return absl::OkStatus();
}

absl::Status Handlers::RunBlockPoolCall(const BlockPoolCall& call, const CallContext& context,
                                        v1::BlockPoolResponse& response) {
  if (std::holds_alternative<ReserveBlockPoolCall>(call)) ATTND_RETURN_IF_ERROR(CheckHeapCanGrow());
  ATTND_ASSIGN_OR_RETURN(const BlockPoolInfo info, engine_.Call(call, context));
  Encode(info, response);
  return absl::OkStatus();
}

absl::Status Handlers::RunKvTransfer(const KvTransferCall& call, const CallContext& context,
                                     v1::RecordsResponse& response) {
  ATTND_ASSIGN_OR_RETURN(*response.mutable_records(), engine_.Call(call, context));
  return absl::OkStatus();
}

absl::Status Handlers::RunStep(const v1::StepRequest& request, Phase phase,
                               const CallContext& context, Clock::time_point receive_time,
                               v1::StepResponse& response, Payload& payload) {
  ATTND_ASSIGN_OR_RETURN(Step step, Decode(request, phase, payload.region));
  const auto allocate_output = [&](Shape shape) {
    return ReserveAndAllocateOutput(request, shape, context, response, payload);
  };
  return FinishStep(engine_.RunStep(std::move(step), context, allocate_output), phase, receive_time,
                    response);
}

absl::Status Handlers::RunAttention(const v1::AttentionRequest& request, const CallContext& context,
                                    Clock::time_point receive_time, v1::StepResponse& response,
                                    Payload& payload) {
  ATTND_ASSIGN_OR_RETURN(AttentionArgs args, Decode(request, payload.region));
  const auto allocate_output = [&](Shape shape) {
    return ReserveAndAllocateOutput(request, shape, context, response, payload);
  };
  return FinishStep(engine_.RunAttention(std::move(args), context, allocate_output),
                    Phase::kStateless, receive_time, response);
}

absl::Status Handlers::FinishStep(const absl::StatusOr<StepReport>& report, Phase phase,
                                  Clock::time_point receive_time, v1::StepResponse& response) {
  ATTND_RETURN_IF_ERROR(report.status());
  response.set_queue_ns(report->times.queue.count());
  response.set_kernel_ns(report->times.kernel.count());
  metrics_.RecordStep(phase, *report, Clock::now() - receive_time);
  return absl::OkStatus();
}

}  // namespace attnd
