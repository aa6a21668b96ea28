#include "embedded/embedded_service.h"

#include <atomic>
#include <future>

#include "client/cpp/cancellation.h"
#include "common/status.h"
#include "embedded/tensor_staging.h"

namespace attnd {
namespace {

// A call with at most this many tokens runs on the calling thread and cannot be cancelled. It ends
// soon anyway, and two thread switches could take as long as its kernels.
constexpr int64_t kMaxInlineTokens = 64;

}  // namespace

absl::StatusOr<StepTimes> EmbeddedService::RunCancellably(
    int64_t token_count, absl::FunctionRef<absl::StatusOr<StepReport>(const CallContext&)> call) {
  ATTND_RETURN_IF_ERROR(CancellationScope::CheckCancellation());
  const auto run_call = [&](const CallContext& context) -> absl::StatusOr<StepTimes> {
    ATTND_ASSIGN_OR_RETURN(const StepReport report, call(context));
    return report.times;
  };
  if (token_count <= kMaxInlineTokens) return run_call({});

  // The thread that enters the engine may become its executor. That thread must not poll the
  // cancellation scopes, because they run Python's signal handlers, which may call the engine.
  std::atomic<bool> is_cancelled = false;
  std::packaged_task<absl::StatusOr<StepTimes>()> task(
      [&] { return run_call({.is_cancelled = [&] { return is_cancelled.load(); }}); });
  std::future<absl::StatusOr<StepTimes>> result = task.get_future();
  call_threads_.Schedule(std::move(task));
  if (!WaitForFuture(result).ok()) is_cancelled = true;
  // Even a cancelled call uses the caller's tensors until it returns.
  return result.get();
}

absl::StatusOr<StepTimes> EmbeddedService::RunStep(Step step) {
  TensorStaging staging;
  for (const auto input : {&Step::q, &Step::k, &Step::v, &Step::q_rope, &Step::k_rope})
    staging.StageInput(step.*input);
  StepOutput output = step.output;
  if (step.q) staging.StageOutput(output);
  const int64_t token_count = step.CountTensorTokens();
  absl::StatusOr<StepTimes> times = RunCancellably(token_count, [&](const CallContext& context) {
    return engine_->RunStep(std::move(step), context, [&](Shape) { return output; });
  });
  if (times.ok()) staging.CopyOutput();
  return times;
}

StepsResult EmbeddedService::RunSteps(std::span<const Step> steps) {
  StepsResult result;
  for (const Step& step : steps) {
    const absl::StatusOr<StepTimes> times = RunStep(step);
    if (!times.ok()) return {times.status(), result.success_count, result.times};
    result.AddSuccess(*times);
  }
  return result;
}

absl::StatusOr<StepTimes> EmbeddedService::RunAttention(const AttentionArgs& args) {
  ATTND_RETURN_IF_ERROR(CheckRange("the output's size in bytes",
                                   args.output.out.bytes() + args.output.lse_bytes(), 0,
                                   kMaxMessageBytes));
  AttentionArgs staged_args = args;
  TensorStaging staging;
  for (BatchedTensorView* input : {&staged_args.q, &staged_args.k, &staged_args.v})
    staging.StageInput(*input);
  if (staged_args.mask) staging.StageInput(*staged_args.mask);
  StepOutput output = args.output;
  staging.StageOutput(output);
  absl::StatusOr<StepTimes> times =
      RunCancellably(args.output_shape().tokens, [&](const CallContext& context) {
        return engine_->RunAttention(std::move(staged_args), context,
                                     [&](Shape) { return output; });
      });
  if (times.ok()) staging.CopyOutput();
  return times;
}

}  // namespace attnd
