// The online softmax update for one query tile and one key block.
#pragma once

#include "kernels/cpu/isa/query_tile.h"

namespace attnd::cpu::ATTND_ISA {

// Computes total = total × rescale + block_sum. Summing each key block from zero keeps the rounding
// error of a long context close to that of a short one.
ATTND_INLINE void RescaleAndAccumulate(float rescale, Vec block_sum, float* total) {
  hn::Store(hn::MulAdd(hn::Load(kFloatTag, total), Splat(rescale), block_sum), kFloatTag, total);
}

// Updates each row's running maximum, and sets rescale = 2^(old max − new max).
template <int kRows>
ATTND_INLINE void UpdateMaxima(QueryTile& query_tile) {
  SoftmaxStats* stats = query_tile.result.stats;
  const Range keys = query_tile.keys;
  Vec max[kRows];
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) max[row] = Splat(stats[row].max);
  for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      max[row] = hn::Max(max[row], hn::Load(kFloatTag, query_tile.GetScores(row, key)));
    }
  }
  // The maxima rarely increase after the first few key blocks, so this test usually avoids the
  // horizontal reductions.
  auto has_increased = hn::FirstN(kFloatTag, 0);
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
    has_increased = hn::Or(has_increased, hn::Gt(max[row], Splat(stats[row].max)));
    query_tile.rescale[row] = 1;
  }
  if (hn::AllFalse(kFloatTag, has_increased)) return;
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
    max[row] = hn::MaxOfLanes(kFloatTag, max[row]);
    query_tile.rescale[row] = hn::GetLane(Exp2<false>(hn::Sub(Splat(stats[row].max), max[row])));
    stats[row].max = hn::GetLane(max[row]);
  }
}

// Computes the unnormalised probabilities 2^(score − max), adds them to the softmax denominators,
// and passes each vector of them to consume(row, key, probabilities).
template <int kRows, bool kIsLowPrecision, class Consumer>
ATTND_INLINE void ComputeProbabilities(QueryTile& query_tile, Consumer consume) {
  UpdateMaxima<kRows>(query_tile);
  const Range keys = query_tile.keys;
  Vec max[kRows];
  Vec sum[kRows];
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
    max[row] = Splat(query_tile.result.stats[row].max);
    sum[row] = hn::Zero(kFloatTag);
  }
  for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      const Vec probabilities = Exp2<kIsLowPrecision>(
          hn::Sub(hn::Load(kFloatTag, query_tile.GetScores(row, key)), max[row]));
      sum[row] = hn::Add(sum[row], probabilities);
      consume(row, key, probabilities);
    }
  }
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
    RescaleAndAccumulate(query_tile.rescale[row], sum[row],
                         query_tile.lane_sums + row * query_tile.lane_sum_count());
  }
}

}  // namespace attnd::cpu::ATTND_ISA
