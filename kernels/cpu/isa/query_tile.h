// The state that the stages of the attention loop share: Q·Kᵀ, score modification, softmax and P·V.
#pragma once

#include <numbers>

#include "kernels/cpu/isa/gemm/microkernels.h"

namespace attnd::cpu::ATTND_ISA {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// The maximum length of a key block, and so of a row of scores.
inline constexpr int64_t kMaxKeyBlockSize = 256;

// Returns an element's index in a left-hand GEMM operand (Q, scores or P). These have the shape
// [reduction index / 16][kQueryTileRows][16].
ATTND_INLINE constexpr int64_t GetOperandIndex(int64_t row, int64_t reduction_index) {
  return (reduction_index & -kBlock) * kQueryTileRows + row * kBlock +
         (reduction_index & (kBlock - 1));
}

// For quantised keys, the factors for one group of a packed query. Both include softmax scale ×
// log2(e).
struct QueryScale {
  float scale;  // Converts the packed values to real values.
  float sum;    // The sum of the group's values, which multiplies int4's zero point.
};

// Up to kQueryTileRows query rows and the key block that they are attending to. Key indices are
// relative to the start of the key block.
struct QueryTile {
  QueryTile(const AttendTask& attend_task, int64_t reader_count)
      : task(attend_task),
        k(MatrixLayout::ForKeys(attend_task.pages)),
        v(MatrixLayout::ForValues(attend_task.pages)),
        prefetcher(attend_task.pages.kv_tile_bytes, reader_count) {}

  ATTND_INLINE float* GetScores(int64_t row, int64_t key) {
    return scores + GetOperandIndex(row, key);
  }
  ATTND_INLINE std::byte* GetKvTile(int64_t key) const {
    return kv_tiles[key >> task.pages.kv_tile_shift];
  }
  ATTND_INLINE U32Vector LoadPackedScales(const MatrixLayout& matrix, int64_t group,
                                          int64_t key) const {
    return LoadUnaligned<U32Vector>(
        matrix.GetPackedScale(GetKvTile(key), task.pages, group, task.pages.GetTileSlot(key)));
  }

  // The floats per row in `lane_sums`: one vector for the softmax denominator, then one per group
  // of V for Σ probability × zero point. The lanes are summed after the last key block.
  ATTND_INLINE int64_t lane_sum_count() const { return (1 + v.group_count) * kLanes; }

  alignas(64) float scores[kMaxKeyBlockSize * kQueryTileRows];  // Multiplied by log2(e).
  alignas(64) std::byte probabilities[sizeof scores];  // P, converted to the operand type of P·V.
  float rescale[kQueryTileRows];  // 2^(old max − new max), which rescales each row's accumulators.

  const AttendTask& task;
  const MatrixLayout k;
  const MatrixLayout v;
  Prefetcher prefetcher;

  // The current key block.
  int64_t block_start_key = 0;
  std::byte* const* kv_tiles = nullptr;
  // With v_from_k, the transposed copies; otherwise kv_tiles.
  std::byte* const* value_tiles = nullptr;

  // The keys to compute, aligned to kBlock.
  Range keys;
  // Each of these starts at the query tile's first row.
  const QueryRow* rows = nullptr;
  std::byte* queries = nullptr;
  QueryScale* query_scales = nullptr;  // [rows, k.group_count]
  float* lane_sums = nullptr;
  PartialResults result = {};
};

}  // namespace attnd::cpu::ATTND_ISA
