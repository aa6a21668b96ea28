// Modifies a query tile's scores for the attention variants. The order is softcap, ALiBi, the
// explicit mask, and then the row's key range.
#pragma once

#include <cmath>

#include "kernels/cpu/isa/query_tile.h"

namespace attnd::cpu::ATTND_ISA {

// Computes score = softcap × tanh(score / softcap), using tanh|x| = −m / (2 + m), where m =
// e^(−2|x|) − 1.
template <int kRows>
void ApplySoftcap(QueryTile& query_tile) {
  const Vec exponent_scale = Splat(-2 / query_tile.task.softcap);
  const Vec log2_softcap = Splat(query_tile.task.softcap * kLog2E);
  const Range keys = query_tile.keys;
  Vec offsets[kRows];
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
    offsets[row] = Splat(query_tile.rows[row].score_offset);
  }
  for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      float* scores = query_tile.GetScores(row, key);
      const Vec score = hn::Add(hn::Load(kFloatTag, scores), offsets[row]);
      const Vec m = Exp2Minus1(hn::Mul(hn::Abs(score), exponent_scale));
      hn::Store(hn::CopySign(hn::Div(hn::Mul(m, log2_softcap), hn::Add(m, Splat(2))), score),
                kFloatTag, scores);
    }
  }
}

// The floats 0, 1, 2 and so on. Loading them is faster than incrementing a float vector, which
// forms a dependency chain.
inline constexpr struct KeyIndices {
  constexpr KeyIndices() {
    for (int key = 0; key < kMaxKeyBlockSize; ++key) values[key] = static_cast<float>(key);
  }
  alignas(64) float values[kMaxKeyBlockSize] = {};
} kKeyIndices;

// Computes score −= slope × |key position − query position|. Keys in a speculation tree take the
// scalar loop, because their positions differ from their slots.
ATTND_INLINE void AddAlibi(QueryTile& query_tile, int64_t row) {
  const int64_t query_position = query_tile.rows[row].position - query_tile.block_start_key;
  const float bias_per_distance = -query_tile.rows[row].alibi_slope * kLog2E;
  const TreeKeyPositions& tree = query_tile.task.tree_positions;
  const int64_t first_node = tree.first_slot - query_tile.block_start_key;
  const Range keys = query_tile.keys;
  const Range nodes = Range{first_node, first_node + std::ssize(tree.nodes)}.Intersect(keys);

  const int64_t vector_loop_end = nodes.size() > 0 ? nodes.begin & -kLanes : keys.end;
  const Vec query_vector = Splat(static_cast<float>(query_position));
  for (int64_t key = keys.begin; key < vector_loop_end; key += kLanes) {
    float* scores = query_tile.GetScores(row, key);
    const Vec distance =
        hn::Abs(hn::Sub(LoadUnaligned<Vec>(kKeyIndices.values + key), query_vector));
    hn::Store(hn::MulAdd(distance, Splat(bias_per_distance), hn::Load(kFloatTag, scores)),
              kFloatTag, scores);
  }
  for (int64_t key = vector_loop_end; nodes.size() > 0 && key < nodes.end; ++key) {
    const int64_t position = key < nodes.begin ? key
                                               : tree.nodes.data()[key - first_node].position -
                                                     query_tile.block_start_key;
    float& score = *query_tile.GetScores(row, key);
    score = hn::GetLane(hn::MulAdd(hn::Abs(Splat(static_cast<float>(position - query_position))),
                                   Splat(bias_per_distance), Splat(score)));
  }
}

// For the keys in `visible_keys`, adds the mask's biases and sets masked scores to −∞.
inline void ApplyMask(QueryTile& query_tile, int64_t row, Range visible_keys) {
  const MaskRow& mask = query_tile.rows[row].mask;
  const U32Vector lane_bits =
      1U << CastBits<U32Vector>(hn::Iota(hn::RebindToUnsigned<FloatTag>(), 0));
  for (int64_t first = visible_keys.begin, end = 0; first < visible_keys.end; first = end) {
    const int64_t block_start =
        ((query_tile.block_start_key + first) & -kMaskBlock) - query_tile.block_start_key;
    end = Min(visible_keys.end, block_start + kMaskBlock);
    const MaskWord word = mask.GetWord(query_tile.block_start_key + first);
    if (word.biased != 0) {
      alignas(64) float bias[kMaskBlock] = {};
      LoadValues(mask.bias_type,
                 mask.bias + (query_tile.block_start_key + first) * GetElementSize(mask.bias_type),
                 end - first, bias + (first - block_start));
      for (int64_t key = first & -kLanes; key < end; key += kLanes) {
        float* scores = query_tile.GetScores(row, key);
        hn::Store(hn::MulAdd(hn::Load(kFloatTag, bias + (key - block_start)), Splat(kLog2E),
                             hn::Load(kFloatTag, scores)),
                  kFloatTag, scores);
      }
    }
    for (int64_t key = first & -kLanes; ~word.visible != 0 && key < end; key += kLanes) {
      float* scores = query_tile.GetScores(row, key);
      const U32Vector visible =
          static_cast<uint32_t>(word.visible >> (key - block_start)) & lane_bits;
      StoreUnaligned(
          visible != 0 ? LoadUnaligned<U32Vector>(scores) : CastBits<U32Vector>(Splat(-INFINITY)),
          scores);
    }
  }
}

// Sets the scores of keys outside `visible_keys` to −∞. It does nothing for a key block that lies
// entirely inside that range.
ATTND_INLINE void MaskOutsideRange(QueryTile& query_tile, int64_t row, Range visible_keys) {
  const auto mask_vector = [&](int64_t first) {
    float* scores = query_tile.GetScores(row, first);
    const Vec key = hn::Add(hn::Iota(kFloatTag, 0), Splat(static_cast<float>(first)));
    const auto visible = hn::And(hn::Ge(key, Splat(static_cast<float>(visible_keys.begin))),
                                 hn::Lt(key, Splat(static_cast<float>(visible_keys.end))));
    hn::Store(hn::IfThenElse(visible, hn::Load(kFloatTag, scores), Splat(-INFINITY)), kFloatTag,
              scores);
  };
  for (int64_t key = query_tile.keys.begin; key < visible_keys.begin; key += kLanes)
    mask_vector(key);
  for (int64_t key = visible_keys.end & -kLanes; key < query_tile.keys.end; key += kLanes)
    mask_vector(key);
}

// Applies every modification that follows the softcap.
inline void ApplyBiasesAndMasks(QueryTile& query_tile, int64_t row_count) {
  for (int64_t row = 0; row < row_count; ++row) {
    const QueryRow& query = query_tile.rows[row];
    const Range keys = query.keys.Intersect(query_tile.task.keys);
    const Range visible_keys =
        Range{keys.begin - query_tile.block_start_key, keys.end - query_tile.block_start_key}
            .Intersect(query_tile.keys);
    if (query.alibi_slope != 0) AddAlibi(query_tile, row);
    if (query.mask.words != nullptr) ApplyMask(query_tile, row, visible_keys);
    MaskOutsideRange(query_tile, row, visible_keys);
  }
}

}  // namespace attnd::cpu::ATTND_ISA
