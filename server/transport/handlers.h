// The transport-independent part of each call: decode the request, call the engine, and encode the
// response.
#pragma once

#include <array>
#include <functional>
#include <mutex>
#include <string>

#include "common/log_limiter.h"
#include "proto/codec/codec.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/transport/inflight_counter.h"

namespace attnd {

// Identifies a failed call in the log and the metrics.
struct FailedCall {
  absl::string_view method = "Stream";
  std::string tenant;
};

// Thread-safe. Each handler blocks until the engine has finished the call.
class Handlers {
 public:
  // `on_lost_device` is called once, for the first call that fails with DATA_LOSS.
  Handlers(Engine& engine, Metrics& metrics, std::function<void(absl::Status)> on_lost_device)
      : engine_(engine), metrics_(metrics), on_lost_device_(std::move(on_lost_device)) {}

  // Every transport must hold a guard on this counter while it runs a handler.
  InflightCounter& inflight_counter() { return inflight_counter_; }
  // Counts and logs a failed call, and encodes `status` into `error`.
  void ReportFailure(const absl::Status& status, v1::Error& error, const FailedCall& call = {});

  absl::Status GetInfo(v1::GetInfoResponse& response);
  absl::Status GetMetrics(v1::GetMetricsResponse& response);
  absl::Status ListSequences(const v1::ListSequencesRequest& request, const CallContext& context,
                             v1::ListSequencesResponse& response);
  absl::Status RemoveSequences(const v1::RemoveSequencesRequest& request,
                               const CallContext& context);
  absl::Status RunModelCall(const absl::StatusOr<ModelCall>& call, const CallContext& context,
                            v1::ModelsResponse& response);
  absl::Status RunSequenceCall(const v1::StreamRequest& request, const CallContext& context,
                               v1::SequencesResponse& response);
  absl::Status RunPrefixCall(PrefixCall::Operation operation, const v1::PrefixRequest& request,
                             const CallContext& context, v1::PrefixResponse& response);
  absl::Status RunBlockPoolCall(const BlockPoolCall& call, const CallContext& context,
                                v1::BlockPoolResponse& response);
  // Exports or imports serialized KV.
  absl::Status RunKvTransfer(const KvTransferCall& call, const CallContext& context,
                             v1::RecordsResponse& response);
  // These two write the output tensor to `payload`. `receive_time` is when the request arrived.
  absl::Status RunStep(const v1::StepRequest& request, Phase phase, const CallContext& context,
                       Clock::time_point receive_time, v1::StepResponse& response,
                       Payload& payload);
  absl::Status RunAttention(const v1::AttentionRequest& request, const CallContext& context,
                            Clock::time_point receive_time, v1::StepResponse& response,
                            Payload& payload);

 private:
  // Adds a successful step's timings to `response` and to the metrics, or returns its error.
  absl::Status FinishStep(const absl::StatusOr<StepReport>& report, Phase phase,
                          Clock::time_point receive_time, v1::StepResponse& response);

  Engine& engine_;
  Metrics& metrics_;
  InflightCounter inflight_counter_;
  const std::function<void(absl::Status)> on_lost_device_;
  std::once_flag lost_device_once_;
  // Each status code has its own limiter, so that a flood of one error does not hide the others.
  std::array<LogLimiter, static_cast<size_t>(absl::StatusCode::kUnauthenticated) + 1> log_limiters_;
};

}  // namespace attnd
