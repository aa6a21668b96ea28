#include "kernels/cpu/cpu_backend.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "kernels/core/host_backend.h"
#include "kernels/cpu/batch_run.h"

namespace attnd {
namespace cpu {
namespace {

// Each non-sequential access costs as much as reading 8 KiB. With 8 KV heads of size 128 in bf16, a
// layer's part of a 64-token page is 256 KiB.
constexpr int64_t kDefaultPageTokens = 64;
// One core takes about 4 ms for this much bf16 work.
constexpr double kMicroBatchCostPerThread = 2e9;

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(BackendInfo backend_info, HostMemory memory, InstructionSet instruction_set,
             const BackendOptions& options)
      : HostBackend(std::move(backend_info), std::move(memory)),
        primary_{MakeContext(instruction_set, options)},
        preempting_{MakeContext(instruction_set, options)} {}

  int64_t GetLayerPageBytes(const LayerSpec& layer) const override {
    return layer.kv_heads * info().page_tokens * GetHeadFormat(layer).bytes();
  }

  void Submit(const Batch& batch, Completion done) override {
    // A call that arrives while the primary group is busy is a reentrant call from
    // Preemption::RunPendingWork.
    WorkerGroup& group = GetIdleGroup();
    primary_.context.is_paused = primary_.is_busy;
    group.is_busy = true;
    BatchRun(group.context, batch, group.workspace).Run();
    group.is_busy = false;
    if (primary_.context.is_paused.exchange(false)) primary_.context.is_paused.notify_all();
    done(absl::OkStatus());
  }

  void MoveTokens(std::span<const TokenMoves> moves, Completion done) override {
    CpuContext& context = GetIdleGroup().context;
    const auto move_tokens = [&](int64_t index, int /*worker_index*/) {
      auto [layer, entry, slot, source_slots] = moves[index];
      for (const int64_t source_slot : source_slots) {
        context.GetKernel(*layer).copy_token(context.GetLayerPages(*layer, entry), source_slot,
                                             slot++);
      }
    };
    context.worker_pool.Run(std::ssize(moves), /*should_wake_workers=*/false, move_tokens);
    done(absl::OkStatus());
  }

  void SerializePage(const LayerSpec& layer, std::byte* page, int64_t token_count,
                     std::byte* serialized) const override {
    primary_.context.GetKernel(layer).serialize(MakeSinglePageView(layer, page), token_count,
                                                serialized);
  }
  void DeserializePage(const LayerSpec& layer, const std::byte* serialized, int64_t token_count,
                       std::byte* page) const override {
    primary_.context.GetKernel(layer).deserialize(serialized, token_count,
                                                  MakeSinglePageView(layer, page));
  }

 private:
  struct WorkerGroup {
    CpuContext context;
    BatchRun::Workspace workspace;
    bool is_busy = false;
  };

  CpuContext MakeContext(InstructionSet instruction_set, const BackendOptions& options) const {
    return {info(), pool(), instruction_set, options.forced_split_count,
            options.should_spin_when_idle};
  }
  // Describes a host copy of one page as a one-page sequence.
  LayerPages MakeSinglePageView(const LayerSpec& layer, std::byte* page) const {
    static constexpr PageAddress kBlockTable[] = {0};
    LayerPages pages = primary_.context.GetLayerPages(layer, {kBlockTable});
    pages.base = page;
    return pages;
  }
  WorkerGroup& GetIdleGroup() { return primary_.is_busy ? preempting_ : primary_; }

  WorkerGroup primary_;
  // Runs preempting batches, while the primary group's workers sleep in the middle of their items.
  WorkerGroup preempting_;
};

}  // namespace
}  // namespace cpu

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(
    const BackendOptions& options, const std::vector<cpu::InstructionSet>& instruction_sets) {
  const auto instruction_set =
      std::ranges::find_if(instruction_sets, [&](const cpu::InstructionSet& candidate) {
        return options.kernels.empty() || options.kernels == candidate.name;
      });
  if (instruction_set == instruction_sets.end()) {
    return InvalidArgumentError(
        "kernels is %s; expected one that this processor runs: %s",
        EscapeForMessage(options.kernels),
        absl::StrJoin(instruction_sets, ", ",
                      [](std::string* text, const cpu::InstructionSet& supported) {
                        text->append(supported.name);
                      }));
  }
  const int thread_count =
      options.thread_count > 0 ? options.thread_count : GetAvailableCoreCount();
  const int64_t page_tokens =
      options.page_tokens > 0 ? options.page_tokens : cpu::kDefaultPageTokens;
  ATTND_ASSIGN_OR_RETURN(HostMemory pool, MapHostMemory(options.pool_bytes));
  return std::make_unique<cpu::CpuBackend>(
      BackendInfo{.name = "cpu",
                  .device = GetProcessorName(),
                  .kernels = instruction_set->name,
                  .thread_count = thread_count,
                  .pool_bytes = options.pool_bytes,
                  .page_tokens = page_tokens,
                  .micro_batch_cost = cpu::kMicroBatchCostPerThread * thread_count,
                  .cascade_options = {page_tokens, options.batch_invariant, options.force_cascade}},
      std::move(pool), *instruction_set, options);
}

}  // namespace attnd
