#include "server/engine/engine.h"

#include <optional>
#include <utility>

#include "common/periodic_task.h"
#include "common/status.h"
#include "proto/api/step_validation.h"
#include "server/engine/input_checks.h"
#include "server/engine/jobs/attention_job.h"
#include "server/engine/jobs/copy_slots_job.h"
#include "server/engine/jobs/function_job.h"
#include "server/engine/jobs/kv_transfer_job.h"
#include "server/engine/jobs/pool_step_job.h"
#include "server/engine/jobs/sequence_call_job.h"
#include "server/engine/jobs/step_job.h"
#include "server/engine/state/prefixes.h"

namespace attnd {
namespace {

// If both are set, concatenates `rope` to each head of `tensor`, and clears `rope`. Returns the
// storage that `tensor` then points into.
std::optional<Tensor> JoinRope(std::optional<TensorView>& tensor, std::optional<TensorView>& rope) {
  if (!tensor || !rope) return std::nullopt;
  std::optional<Tensor> joined = ConcatenateAlongDim(*tensor, *rope);
  tensor = joined->view();
  rope.reset();
  return joined;
}

}  // namespace

Engine::Engine(std::unique_ptr<Backend> backend, EngineOptions options)
    : options_(std::move(options)),
      lease_clock_(options_.now, options_.lease / 4),
      backend_(std::move(backend)),
      scheduler_(*backend_, options_.scheduler),
      pool_(options_.host_pool
                ? PagePool(static_cast<int64_t>(options_.host_pool.get_deleter().bytes))
                : PagePool(backend_->info().pool_bytes, backend_->info().extent_bytes)),
      offload_(*backend_, pool_, std::move(options_.host_pool),
               {.on_progress = [this] { scheduler_.NotifyExecutor(); },
                .is_batch_preempted = [this] { return scheduler_.is_batch_preempted(); }}),
      models_(*backend_, pool_),
      sequences_(offload_, models_, lease_clock_),
      pins_(pool_, lease_clock_),
      block_pools_(offload_, models_, lease_clock_),
      lease_timer_(StartPeriodicTask(options_.lease / 8, [this] { ExpireLeases(); })) {}

template <class T>
absl::StatusOr<T> Engine::RunOnExecutor(const CallContext& context,
                                        absl::FunctionRef<absl::StatusOr<T>()> function) {
  absl::StatusOr<T> result;
  const auto store_result = [&] {
    result = function();
    return result.status();
  };
  FunctionJob job(store_result);
  ATTND_RETURN_IF_ERROR(scheduler_.RunJob(job, context).status());
  return result;
}

absl::StatusOr<ServerInfo> Engine::GetInfo() {
  return RunOnExecutor<ServerInfo>({}, [&] {
    const BackendInfo& backend = backend_->info();
    const int64_t page_bytes = models_.GetMaxPageBytes();
    TierInfo tiers = offload_.GetTierInfo();
    const MutexLock lock(transfer_stats_mutex_);
    tiers.exported = export_stats_;
    tiers.imported = import_stats_;
    return ServerInfo{.version = ATTND_VERSION,
                      .backend = backend.name,
                      .device = backend.device,
                      .kernels = backend.kernels,
                      .threads = backend.thread_count,
                      .page_tokens = backend.page_tokens,
                      .lease = options_.lease,
                      .cache_bytes = pool_.capacity(),
                      .free_bytes = pool_.free_bytes(),
                      .used_pages = pool_.used_page_count(),
                      .free_pages = page_bytes > 0 ? pool_.CountAllocatablePages(page_bytes) : 0,
                      .models = models_.size(),
                      .sequences = sequences_.size(),
                      .prefixes = sequences_.GetPrefixCacheInfo(),
                      .tiers = tiers,
                      .instance_id = models_.instance_id()};
  });
}

absl::StatusOr<std::vector<ModelInfo>> Engine::Call(const ModelCall& call,
                                                    const CallContext& context) {
  ATTND_RETURN_IF_ERROR(context.ReserveMemory(EstimateWorkingBytes(call)));
  ATTND_ASSIGN_OR_RETURN(const ModelTable::ModelList resolved_models, models_.ResolveModels(call));
  // These lists outlive the job, so that callbacks and destructors do not delay the executor.
  ModelTable::ModelList created_models;
  ModelTable::ModelList deleted_models;
  using ModelInfos = std::vector<ModelInfo>;
  auto infos = RunOnExecutor<ModelInfos>(context, [&]() -> absl::StatusOr<ModelInfos> {
    if (call.operation == ModelCall::Operation::kCreate)
      return models_.CreateModels(context.tenant, resolved_models, created_models);
    if (call.operation == ModelCall::Operation::kGet)
      return models_.GetModels(context.tenant, call.names);
    ATTND_ASSIGN_OR_RETURN(deleted_models, models_.DeleteModels(context.tenant, call.names));
    for (const auto& model : deleted_models) pins_.RemoveModelPins(*model);
    return ModelInfos();
  });
  for (const auto& model : created_models) {
    if (options_.on_model_created) options_.on_model_created(context.tenant, model->spec);
  }
  return infos;
}

absl::StatusOr<std::vector<SequenceInfo>> Engine::Call(const SequenceCall& call,
                                                       const CallContext& context) {
  SequenceCallJob job(call, context.tenant, sequences_, pins_, block_pools_);
  ATTND_RETURN_IF_ERROR(scheduler_.RunJob(job, context).status());
  return job.TakeResult();
}

absl::StatusOr<std::string> Engine::Call(const KvTransferCall& call, const CallContext& context) {
  const Clock::time_point start_time = Clock::now();
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<ModelState> model,
                         models_.FindModel(context.tenant, call.model));
  ATTND_ASSIGN_OR_RETURN(std::string records,
                         RunKvTransfer(call, *model, sequences_, scheduler_, context));
  const MutexLock lock(transfer_stats_mutex_);
  Traffic& stats = call.is_import ? import_stats_ : export_stats_;
  stats.Add(std::ssize(call.serialized_kv) + std::ssize(records), Clock::now() - start_time);
  return records;
}

absl::StatusOr<int64_t> Engine::Call(const PrefixCall& call, const CallContext& context) {
  return RunOnExecutor<int64_t>(context, [&]() -> absl::StatusOr<int64_t> {
    ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<ModelState> model,
                           models_.FindModel(context.tenant, call.model));
    if (call.operation == PrefixCall::Operation::kPin) return pins_.PinPrefix(model, call);
    if (call.operation == PrefixCall::Operation::kUnpin) return pins_.UnpinPrefix(*model, call);
    ATTND_ASSIGN_OR_RETURN(const BlockHashChain chain, BuildHashChain(*model, call.prefix));
    return FindPrefixForOpen(*model, chain).token_count;
  });
}

absl::StatusOr<BlockPoolInfo> Engine::Call(const BlockPoolCall& call, const CallContext& context) {
  if (const auto* copy_call = std::get_if<CopySlotsCall>(&call)) {
    CopySlotsJob job(*copy_call, context.tenant, block_pools_);
    ATTND_RETURN_IF_ERROR(scheduler_.RunJob(job, context).status());
    return BlockPoolInfo();
  }
  return RunOnExecutor<BlockPoolInfo>(context, [&] {
    if (const auto* reserve_call = std::get_if<ReserveBlockPoolCall>(&call))
      return block_pools_.ReservePool(context.tenant, *reserve_call);
    return block_pools_.GetMaxBlockCount(context.tenant, std::get<GetMaxBlockCountCall>(call));
  });
}

absl::StatusOr<std::vector<SequenceSummary>> Engine::ListSequences(const SequenceFilter& filter,
                                                                   const CallContext& context) {
  if (!filter.model.empty())
    ATTND_RETURN_IF_ERROR(models_.FindModel(context.tenant, filter.model).status());
  return RunOnExecutor<std::vector<SequenceSummary>>(context, [&] {
    return ListCacheUsers(sequences_, pins_, block_pools_, context.tenant, filter,
                          lease_clock_.Now());
  });
}

absl::Status Engine::RemoveSequences(const std::vector<std::string>& ids,
                                     const CallContext& context) {
  const auto remove_pins = [&] {
    return RemovePinsAndPrepareRelease(sequences_, pins_, block_pools_, context.tenant, ids);
  };
  ATTND_ASSIGN_OR_RETURN(ReleaseCall release_call,
                         RunOnExecutor<ReleaseCall>(context, remove_pins));
  // The release is a separate job, so that it waits for the sequences' queued steps.
  return Call(std::move(release_call), context).status();
}

absl::StatusOr<EngineUsage> Engine::GetUsage() {
  return RunOnExecutor<EngineUsage>({}, [&] {
    return EngineUsage{.models = models_.GetModelUsage(),
                       .tenants = models_.GetTenantUsage(),
                       .relocated_bytes = pool_.relocated_bytes(),
                       .expired_pin_count = pins_.expired_pin_count(),
                       .expired_block_pool_count = block_pools_.expired_pool_count()};
  });
}

void Engine::SetQuota(const std::string& tenant, int64_t limit_bytes) {
  RunOnExecutor<int64_t>({}, [&] {
    return models_.GetOrCreateQuota(tenant)->limit_bytes = limit_bytes;
  }).IgnoreError();
}

void Engine::ExpireLeases() {
  const absl::StatusOr<int64_t> expired_count = RunOnExecutor<int64_t>({}, [&] {
    lease_clock_.Tick();
    pins_.ExpireHolders(options_.lease);
    block_pools_.ExpirePools(options_.lease);
    return sequences_.ExpireSequences(options_.lease);
  });
  if (expired_count.value_or(0) > 0 && options_.on_expiry) options_.on_expiry(*expired_count);
}

absl::StatusOr<StepReport> Engine::RunStep(Step step, const CallContext& context,
                                           OutputAllocator allocate_output) {
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<ModelState> model,
                         models_.FindModel(context.tenant, step.model));
  ATTND_ASSIGN_OR_RETURN(const Shape output_shape, CheckStepFields(step, model->spec));
  ATTND_RETURN_IF_ERROR(context.ReserveMemory(EstimateWorkingBytes(step)));
  std::optional<LayerSpec> layer_with_step_sinks;
  if (step.omit_sink || !step.sinks.empty()) {
    layer_with_step_sinks = model->layers[step.layer];
    layer_with_step_sinks->sinks = step.omit_sink ? std::vector<float>() : step.sinks;
  }
  const LayerSpec& layer =
      layer_with_step_sinks ? *layer_with_step_sinks : model->layers[step.layer];
  const std::optional<Tensor> joined_q = JoinRope(step.q, step.q_rope);
  const std::optional<Tensor> joined_k = JoinRope(step.k, step.k_rope);
  ATTND_RETURN_IF_ERROR(CheckStepKvValues(step, layer));

  if (step.q) {
    ATTND_ASSIGN_OR_RETURN(step.output, allocate_output(output_shape));
    ATTND_RETURN_IF_ERROR(CheckTensor("out", step.output.out, output_shape));
  }

  StepReport report{.is_windowed = layer.is_windowed(),
                    .token_count = output_shape.tokens,
                    .key = {context.tenant, step.model}};
  if (step.pool) {
    PoolStepJob job(step, *step.pool, *model, layer, block_pools_);
    ATTND_ASSIGN_OR_RETURN(report.times, scheduler_.RunJob(job, context));
    return report;
  }
  StepJob job(step, *model, layer, sequences_);
  ATTND_RETURN_IF_ERROR(job.Prepare());
  ATTND_ASSIGN_OR_RETURN(report.times, scheduler_.RunJob(job, context));
  report.prefix_usage = job.prefix_usage();
  return report;
}

absl::StatusOr<StepReport> Engine::RunAttention(AttentionArgs args, const CallContext& context,
                                                OutputAllocator allocate_output) {
  ATTND_ASSIGN_OR_RETURN(const LayerSpec layer, CheckAttentionShapes(args));
  ATTND_RETURN_IF_ERROR(context.ReserveMemory(EstimateWorkingBytes(args)));
  ATTND_ASSIGN_OR_RETURN(args.output, allocate_output(args.output_shape()));
  ATTND_RETURN_IF_ERROR(CheckTensor("out", args.output.out, args.output_shape()));
  const bool has_bias = args.mask && IsFloat(args.mask->first.type);
  ATTND_RETURN_IF_ERROR(backend_->PrepareLayer(layer, has_bias));

  AttentionJob job(args, layer, context.tenant, models_, offload_);
  ATTND_RETURN_IF_ERROR(job.Prepare());
  ATTND_ASSIGN_OR_RETURN(const StepTimes times, scheduler_.RunJob(job, context));
  return StepReport{.times = times,
                    .is_windowed = args.window_left >= 0,
                    .token_count = args.output_shape().tokens,
                    .key = {context.tenant}};
}

absl::StatusOr<StepTimes> Engine::RunAttention(const AttentionArgs& args) {
  ATTND_ASSIGN_OR_RETURN(const StepReport report,
                         RunAttention(args, {}, [&](Shape) { return args.output; }));
  return report.times;
}

StepsResult Engine::RunSteps(std::span<const Step> steps) {
  StepsResult result;
  for (const Step& step : steps) {
    const absl::StatusOr<StepReport> report = RunStep(step, {}, [&](Shape) { return step.output; });
    if (!report.ok()) return {report.status(), result.success_count, result.times};
    result.AddSuccess(report->times);
  }
  return result;
}

}  // namespace attnd
