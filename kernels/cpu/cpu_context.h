// The resources that a CPU batch runs on: the page pool, the kernels and a set of workers.
#pragma once

#include <atomic>
#include <bit>
#include <vector>

#include "kernels/core/backend.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/preemption.h"
#include "kernels/cpu/worker_pool.h"

namespace attnd::cpu {

// The most rows in a work item. Their queries and accumulators (150 KB at head size 128) share L2
// with two key blocks (260 KB).
inline constexpr int64_t kMaxTileRows = 192;

// A growable, cache-line-aligned buffer. It persists between batches, so a typical step does not
// allocate.
class ScratchBuffer final : public Scratch {
 public:
  std::byte* Reserve(int64_t bytes) override {
    if (bytes > std::ssize(lines_) * 64) lines_.resize(CeilDiv(bytes, 64));
    return reinterpret_cast<std::byte*>(lines_.data());
  }
  PartialResults ReservePartials(int64_t row_count, int64_t width) {
    auto* values =
        reinterpret_cast<float*>(Reserve(row_count * (width * 4 + int64_t{sizeof(SoftmaxStats)})));
    return {values, reinterpret_cast<SoftmaxStats*>(values + row_count * width), width};
  }

 private:
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };
  std::vector<CacheLine> lines_;
};

// One worker's temporary memory. No results carry over in it from one work item to the next.
struct alignas(64) WorkerState {
  QueryRow rows[kMaxTileRows];
  ScratchBuffer result;          // The partial results of an unsplit tile.
  ScratchBuffer segment_result;  // The partial results of one segment, in batch-invariant mode.
  ScratchBuffer scratch;
  PreemptionPoint preemption_point;
};

inline HeadFormat GetHeadFormat(const LayerSpec& layer) {
  return {layer.key_format(), layer.value_format(), layer.qk_dim,
          layer.v_dim,        layer.v_from_k,       layer.rotation_block()};
}

struct CpuContext {
  const BackendInfo& info;
  std::byte* const pool;
  const InstructionSet instruction_set;
  const int forced_split_count;
  const bool should_spin_when_idle;
  // True while a preempting batch, in another context, is using the cores.
  std::atomic<bool> is_paused = false;
  std::vector<WorkerState> worker_states = std::vector<WorkerState>(info.thread_count);
  WorkerPool worker_pool = WorkerPool(info.thread_count, should_spin_when_idle);

  const Kernel& GetKernel(const LayerSpec& layer) const {
    const bool is_bf16 = layer.k_type == DataType::kBf16 && layer.v_type == DataType::kBf16;
    return is_bf16 ? *instruction_set.bf16_kernel : *instruction_set.kernel;
  }

  // Uses only the block table of `entry`.
  LayerPages GetLayerPages(const LayerSpec& layer, const BatchEntry& entry) const {
    const int64_t kv_tile_tokens = Min(info.page_tokens, kKvTileTokens);
    return {.format = GetHeadFormat(layer),
            .base = pool + entry.layer_offset,
            .pages = entry.pages.data(),
            .first_page = entry.first_page,
            .page_shift = std::countr_zero<uint64_t>(info.page_tokens),
            .kv_tile_shift = std::countr_zero<uint64_t>(kv_tile_tokens),
            .kv_tile_bytes = kv_tile_tokens * GetHeadFormat(layer).bytes(),
            .kv_heads = layer.kv_heads,
            .are_initialized = entry.are_pages_initialized};
  }
};

}  // namespace attnd::cpu
