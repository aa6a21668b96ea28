#include "kernels/vulkan/vulkan_backend.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_join.h"
#include "common/mutex.h"
#include "common/status.h"
#include "kernels/gpu/transfer_queue.h"
#include "kernels/plan/batch_splitter.h"
#include "kernels/vulkan/page_codec.h"
#include "kernels/vulkan/shaders/tiling.h"

namespace attnd {
namespace vulkan {
namespace {

using gpu::DescriptorWriter;
using gpu::PageStore;
using gpu::Pipeline;
using gpu::StagingRing;
using gpu::TransferQueue;
using gpu::descriptor::Address;

constexpr int64_t kDefaultPageTokens = 64;
// Writing and merging a KV split's partial result costs as much as attending to tens of keys.
constexpr int64_t kMinSplitKeys = 256;
// Limits one workgroup's run time to about 0.1 s, even on a small integrated GPU.
constexpr int64_t kMaxSplitKeys = 16384;

bool HasBias(const BatchEntry& entry) {
  return entry.mask.bias.data != nullptr && IsFloat(entry.mask.bias.type);
}

// The pipelines that have no specialization constants, and so serve every layer.
struct CommonPipelines {
  const Pipeline* append;
  const Pipeline* move_tokens;
  const Pipeline* pack_queries;
  const Pipeline* merge_splits;
};

class VulkanBackend final : public Backend {
 public:
  VulkanBackend(BackendInfo info, std::shared_ptr<Device> device, VulkanLimits limits,
                const BackendOptions& options, CommonPipelines pipelines, PageStore pages,
                StagingRing ring, std::unique_ptr<TransferQueue> transfer_queue)
      : info_(std::move(info)),
        device_(std::move(device)),
        limits_(std::move(limits)),
        matrix_shape_(info_.kernels == "matrix" ? ChooseMatrixShape(limits_.device) : std::nullopt),
        // Plan for four workgroups per core, so that computation hides memory latency.
        plan_options_{.worker_count = 4 * limits_.device.core_count,
                      .max_tile_heads = 1,
                      .key_alignment = kKeyBlockSize,
                      .use_guided_scheduling = false,
                      .min_split_keys = kMinSplitKeys,
                      .max_split_keys = kMaxSplitKeys,
                      .split_policy = options.batch_invariant ? SplitPolicy::kAtEverySegment
                                                              : SplitPolicy::kAnywhere,
                      .always_store_partials = true,
                      .forced_split_count = options.forced_split_count},
        pipelines_(pipelines),
        pages_(std::move(pages)),
        ring_(std::move(ring)),
        transfer_queue_(std::move(transfer_queue)) {}

  const BackendInfo& info() const override { return info_; }
  absl::Status health() const override ABSL_LOCKS_EXCLUDED(health_mutex_) {
    const MutexLock lock(health_mutex_);
    return health_;
  }
  std::optional<DeviceTimes> device_times() const override {
    return DeviceTimes{ring_.timings().before_timestamp + ring_.timings().after_timestamp,
                       ring_.timings().after_timestamp};
  }

  int64_t GetLayerPageBytes(const LayerSpec& layer) const override {
    return GetKernelConfig(layer).page_bytes();
  }

  absl::Status PrepareLayer(const LayerSpec& layer, bool has_bias) override {
    const KernelConfig config = GetKernelConfig(layer);
    for (const bool is_prefill : {false, true}) {
      const AttentionVariant variant = config.GetVariant(is_prefill, has_bias);
      ATTND_RETURN_IF_ERROR(
          device_->GetOrCompilePipeline(variant.shader, variant.constants).status());
    }
    return absl::OkStatus();
  }

  void Submit(const Batch& batch, Completion done) override {
    const absl::Status status = RunAndWait([&] {
      BatchSplitter splitter(batch.layer, limits_.byte_cost);
      for (const BatchEntry& entry : batch.entries) AddEntry(splitter, entry);
      splitter.GroupByPrefix(cascade_finder_);
      const KernelConfig config = GetKernelConfig(batch.layer);
      micro_batch_.layer = batch.layer;
      while (!splitter.is_exhausted()) {
        micro_batch_.entries.clear();
        splitter.TakeMicroBatch(limits_.submission_cost, micro_batch_);
        ATTND_RETURN_IF_ERROR(SubmitMicroBatch(config));
      }
      return absl::OkStatus();
    });
    for (const BatchEntry& entry : batch.entries) {
      if (status.ok() && entry.has_nan_row != nullptr && HasNanRow(entry.out))
        *entry.has_nan_row = true;
    }
    done(status);
  }

  void MoveTokens(std::span<const TokenMoves> moves, Completion done) override {
    done(RunAndWait([&] {
      ATTND_ASSIGN_OR_RETURN(StagingRing::Slot* const slot, ring_.AcquireSlot());
      std::vector<Address> params(moves.size());
      ATTND_RETURN_IF_ERROR(ring_.WriteDescriptors(*slot, pages_, [&](DescriptorWriter& writer) {
        for (size_t i = 0; i < moves.size(); ++i)
          params[i] = writer.WriteMoves(GetKernelConfig(*moves[i].layer).layer_params(), moves[i]);
      }));
      for (size_t i = 0; i < moves.size(); ++i) {
        const LayerSpec& layer = *moves[i].layer;
        RecordDispatch(*slot, *pipelines_.move_tokens, params[i], {0, layer.kv_heads},
                       layer.v_from_k ? 1 : 2);
      }
      return StagingRing::Submit(*slot);
    }));
  }

  void CopyPages(std::span<const PageCopy> copies, Completion done) override {
    done(RunAndWait([&] {
      ATTND_ASSIGN_OR_RETURN(StagingRing::Slot* const slot, ring_.AcquireSlot());
      for (const PageCopy& copy : copies) {
        const auto [source, source_offset] = pages_.Locate(copy.source);
        const auto [destination, destination_offset] = pages_.Locate(copy.destination);
        slot->commands->CopyBuffer(source, source_offset, destination, destination_offset,
                                   copy.bytes);
      }
      return StagingRing::Submit(*slot);
    }));
  }

  absl::Status Download(std::span<const HostCopy> copies) override {
    return RunIfHealthy([&] {
      return transfer_queue_->CopyAndWait(pages_, copies, TransferQueue::Direction::kToHost);
    });
  }
  absl::Status Upload(std::span<const HostCopy> copies) override {
    return RunIfHealthy([&] {
      return transfer_queue_->CopyAndWait(pages_, copies, TransferQueue::Direction::kToDevice);
    });
  }

  void SerializePage(const LayerSpec& layer, std::byte* page, int64_t token_count,
                     std::byte* serialized) const override {
    vulkan::SerializePage(layer, GetKernelConfig(layer), page, token_count, serialized);
  }
  void DeserializePage(const LayerSpec& layer, const std::byte* serialized, int64_t token_count,
                       std::byte* page) const override {
    vulkan::DeserializePage(layer, GetKernelConfig(layer), serialized, token_count, page);
  }

 private:
  KernelConfig GetKernelConfig(const LayerSpec& layer) const {
    return {layer, limits_.device, matrix_shape_, info_.page_tokens};
  }

  // Calls `work` unless the device has failed. DATA_LOSS is permanent, because any page may be
  // corrupt after it.
  absl::Status RunIfHealthy(absl::FunctionRef<absl::Status()> work)
      ABSL_LOCKS_EXCLUDED(health_mutex_) {
    ATTND_RETURN_IF_ERROR(health());
    absl::Status status = work();
    const MutexLock lock(health_mutex_);
    if (absl::IsDataLoss(status)) health_ = status;
    return status;
  }

  // Calls `submit`, and waits for every submission that it started.
  absl::Status RunAndWait(absl::FunctionRef<absl::Status()> submit) {
    return RunIfHealthy([&] { return ring_.RunAndDrain(submit); });
  }

  // The splitter requires an entry's K and Q to be the same tokens, so add any other entry as an
  // append followed by a query. This is valid because a submission appends before it attends.
  static void AddEntry(BatchSplitter& splitter, BatchEntry entry) {
    if (entry.k.shape.tokens != entry.q.shape.tokens || !entry.key_ranges.empty()) {
      BatchEntry append{entry.pages,  entry.first_page, entry.layer_offset,
                        entry.length, entry.k,          entry.v};
      append.key_transform = entry.key_transform;
      append.are_pages_initialized = entry.are_pages_initialized;
      append.table_version = entry.table_version;
      splitter.AddEntry(append);
      entry.k = entry.v = {};
    }
    splitter.AddEntry(entry);
  }

  // Records as many dispatches as the device's grid size limit requires for `workgroups`.
  void RecordDispatch(StagingRing::Slot& slot, const Pipeline& pipeline, Address params,
                      Range workgroups, uint32_t grid_y = 1) const {
    for (int64_t first = workgroups.begin; first < workgroups.end;
         first += limits_.device.max_workgroup_count) {
      slot.commands->Dispatch(pipeline, {params, static_cast<uint32_t>(first)},
                              Min(limits_.device.max_workgroup_count, workgroups.end - first),
                              grid_y);
    }
  }

  // Plans and submits micro_batch_: append K and V and pack Q, then attend, then merge KV splits.
  absl::Status SubmitMicroBatch(const KernelConfig& config) {
    const LayerSpec& layer = micro_batch_.layer;
    const std::vector<CascadeLevel>& levels =
        cascade_finder_.FindLevels(layer, micro_batch_.entries);
    const AttentionVariant prefix_variant =
        config.GetVariant(config.ShouldUsePrefillTiles(levels), false);
    const AttentionVariant suffix_variant =
        config.GetVariant(config.ShouldUsePrefillTiles(micro_batch_),
                          std::ranges::any_of(micro_batch_.entries, HasBias));
    plan_options_.max_prefix_tile_rows = prefix_variant.tile_rows;
    plan_options_.max_tile_rows = plan_options_.row_alignment = suffix_variant.tile_rows;
    const Plan plan = MakePlan(micro_batch_, levels, plan_options_);

    ATTND_ASSIGN_OR_RETURN(StagingRing::Slot* const slot, ring_.AcquireSlot());
    DescriptorWriter::StageAddresses stages;
    ATTND_RETURN_IF_ERROR(ring_.WriteDescriptors(*slot, pages_, [&](DescriptorWriter& writer) {
      stages = writer.WriteBatch(config.layer_params(), micro_batch_, plan, plan_options_,
                                 slot->readbacks);
    }));
    const Range suffix_rows{0, std::ssize(plan.suffix_stage.tiles) * suffix_variant.tile_rows};
    RecordDispatch(*slot, *pipelines_.append, stages.suffix,
                   {0, gpu::CountAppendedTokens(micro_batch_) * layer.kv_heads},
                   layer.v_from_k ? 1 : 2);
    RecordDispatch(*slot, *pipelines_.pack_queries, stages.prefix,
                   {0, std::ssize(plan.prefix_stage.tiles) * prefix_variant.tile_rows});
    RecordDispatch(*slot, *pipelines_.pack_queries, stages.suffix, suffix_rows);
    slot->commands->InsertBarrier();
    // The stages write different partial results, so they need no barrier between them.
    double recorded_cost = 0;
    ATTND_RETURN_IF_ERROR(
        RecordAttention(*slot, plan.prefix_stage, prefix_variant, stages.prefix, recorded_cost));
    ATTND_RETURN_IF_ERROR(
        RecordAttention(*slot, plan.suffix_stage, suffix_variant, stages.suffix, recorded_cost));
    slot->commands->InsertBarrier();
    RecordDispatch(*slot, *pipelines_.merge_splits, stages.suffix, suffix_rows);
    return StagingRing::Submit(*slot);
  }

  // Records the attention dispatches of `stage`. A few queries over a very long context cannot be
  // divided into smaller micro-batches, so this starts a new submission whenever the work items
  // reach 16 times the target cost. `recorded_cost` is the cost recorded in the current submission.
  absl::Status RecordAttention(StagingRing::Slot& slot, const Stage& stage,
                               const AttentionVariant& variant, Address params,
                               double& recorded_cost) {
    if (stage.items.empty()) return absl::OkStatus();
    ATTND_ASSIGN_OR_RETURN(const Pipeline* const pipeline,
                           device_->GetOrCompilePipeline(variant.shader, variant.constants));
    const double max_cost = 16 * limits_.submission_cost;
    for (Range items; items.end < std::ssize(stage.items);) {
      if (recorded_cost >= max_cost) {
        ATTND_RETURN_IF_ERROR(ring_.SubmitAndRestart(slot));
        recorded_cost = 0;
      }
      // device_times() reports the time after this timestamp as attention time.
      if (recorded_cost == 0) slot.commands->WriteTimestamp();
      for (items.begin = items.end; recorded_cost < max_cost && items.end < std::ssize(stage.items);
           ++items.end) {
        const WorkItem& item = stage.items[items.end];
        recorded_cost += EstimateAttentionCost(
            micro_batch_.layer, stage.tiles[item.tile_index].row_count(), Max(1, item.keys.size()));
      }
      RecordDispatch(slot, *pipeline, params, items, variant.grid_y);
    }
    return absl::OkStatus();
  }

  const BackendInfo info_;
  // Declared before the objects that it created, so that it is destroyed after them.
  const std::shared_ptr<Device> device_;
  const VulkanLimits limits_;
  const std::optional<MatrixShape> matrix_shape_;
  PlanOptions plan_options_;
  const CommonPipelines pipelines_;
  const PageStore pages_;
  StagingRing ring_;
  const std::unique_ptr<TransferQueue> transfer_queue_;
  Batch micro_batch_;
  CascadeFinder cascade_finder_{info_.cascade_options};
  mutable Mutex health_mutex_;
  absl::Status health_ ABSL_GUARDED_BY(health_mutex_);
};

}  // namespace
}  // namespace vulkan

VulkanLimits VulkanLimits::GetDefaults(const vulkan::DeviceDescription& device) {
  // Target about 1 ms per submission, far below the drivers' 2 s watchdog timeout. A core reaches
  // about 1.5 TFLOP/s with cooperative matrices, and a tenth of that without them. The host copies
  // about 8 MB in 1 ms.
  const bool is_software = device.kind == vulkan::DeviceDescription::Kind::kSoftware;
  const double submission_cost = device.core_count * (is_software                    ? 1e7
                                                      : device.matrix_shapes.empty() ? 1.5e8
                                                                                     : 1.5e9);
  return {device, submission_cost, submission_cost / 8e6, 16 << 20};
}

std::vector<std::string> ListVulkanKernels(const vulkan::DeviceDescription& device) {
  if (vulkan::ChooseMatrixShape(device)) return {"matrix", "scalar"};
  return {"scalar"};
}

absl::StatusOr<std::unique_ptr<Backend>> MakeVulkanBackend(std::shared_ptr<vulkan::Device> device,
                                                           const VulkanLimits& limits,
                                                           const BackendOptions& options) {
  using vulkan::Shader;
  const std::vector<std::string> kernels = ListVulkanKernels(limits.device);
  if (!options.kernels.empty() && !std::ranges::contains(kernels, options.kernels)) {
    return InvalidArgumentError("kernels is %s; %s supports %s", EscapeForMessage(options.kernels),
                                limits.device.name, absl::StrJoin(kernels, ", "));
  }
  const int64_t page_tokens =
      options.page_tokens > 0 ? options.page_tokens : vulkan::kDefaultPageTokens;
  BackendInfo info{
      .name = "vulkan",
      .device = limits.device.name,
      .kernels = options.kernels.empty() ? kernels[0] : options.kernels,
      .pool_bytes = options.pool_bytes,
      .has_device_memory = limits.device.kind == vulkan::DeviceDescription::Kind::kDiscrete,
      .extent_bytes = static_cast<int64_t>(
          std::bit_floor<uint64_t>(Min(limits.device.max_buffer_bytes, int64_t{1} << 31))),
      .page_tokens = page_tokens,
      .micro_batch_cost = 4 * limits.submission_cost,
      .cascade_options = {page_tokens, options.batch_invariant, options.force_cascade}};
  vulkan::CommonPipelines pipelines{};
  ATTND_ASSIGN_OR_RETURN(pipelines.append, device->GetOrCompilePipeline(Shader::kAppend, {}));
  ATTND_ASSIGN_OR_RETURN(pipelines.move_tokens,
                         device->GetOrCompilePipeline(Shader::kMoveTokens, {}));
  ATTND_ASSIGN_OR_RETURN(pipelines.pack_queries,
                         device->GetOrCompilePipeline(Shader::kPackQueries, {}));
  ATTND_ASSIGN_OR_RETURN(pipelines.merge_splits,
                         device->GetOrCompilePipeline(Shader::kMergeSplits, {}));
  // The scratch buffer is larger because partial results are f32 and a tile may have several.
  ATTND_ASSIGN_OR_RETURN(
      gpu::StagingRing ring,
      gpu::StagingRing::Create(*device, limits.staging_bytes, 8 * limits.staging_bytes));
  // Transfers share the device's one queue with batches, so a batch may wait for one chunk. A 4 MiB
  // chunk takes about 0.1 ms over PCIe 5.
  ATTND_ASSIGN_OR_RETURN(auto transfer_queue,
                         gpu::TransferQueue::Create(*device, limits.staging_bytes / 4));
  ATTND_ASSIGN_OR_RETURN(gpu::PageStore pages,
                         gpu::PageStore::Allocate(*device, info.pool_bytes, info.extent_bytes));
  return std::make_unique<vulkan::VulkanBackend>(std::move(info), std::move(device), limits,
                                                 options, pipelines, std::move(pages),
                                                 std::move(ring), std::move(transfer_queue));
}

}  // namespace attnd
