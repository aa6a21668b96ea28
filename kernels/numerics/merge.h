// Merges partial attention results, each computed over a subset of a row's keys, and normalises the
// total. Split-KV, cascade attention and sharding across servers all use this rule.
#pragma once

#include <cfloat>
#include <cstdint>
#include <numbers>

#include "kernels/numerics/convert.h"

namespace attnd {

// The online-softmax state of one row. Scores are multiplied by log2(e), so exponentials are base
// 2. A partial result is this state plus the unnormalised output Σ 2^(score − max) × V.
//
// `max` and `sum` are not combined into an LSE, because in f32 that would round `sum` away when
// scores are large.
struct SoftmaxStats {
  float max;
  float sum;  // Σ 2^(score − max).

  // Returns the natural log-sum-exp, or −∞ if the row had no keys.
  float ComputeLse() const { return max * std::numbers::ln2_v<float> + __builtin_logf(sum); }

  // The factors by which the two partial outputs must be multiplied before they are added.
  struct RescaleFactors {
    float self;
    float other;
  };
  // Merges `other` into this state. If one side has no keys, the other is preserved bit for bit.
  ATTND_INLINE RescaleFactors MergeState(SoftmaxStats other) {
    const bool has_larger_max = max >= other.max;
    const float smaller_side_factor =
        (has_larger_max ? other.sum : sum) == 0
            ? 0
            : __builtin_exp2f(has_larger_max ? other.max - max : max - other.max);
    const RescaleFactors factors = has_larger_max ? RescaleFactors{1, smaller_side_factor}
                                                  : RescaleFactors{smaller_side_factor, 1};
    *this = {has_larger_max ? max : other.max, sum * factors.self + other.sum * factors.other};
    return factors;
  }
};

// The state of a row with no keys. `max` is finite because −∞ − (−∞) would be NaN.
inline constexpr SoftmaxStats kEmptySoftmaxStats = {-FLT_MAX, 0};

// An attention sink is a partial result with one score and a zero output.
ATTND_INLINE SoftmaxStats MakeSinkStats(float logit) {
  return {logit * std::numbers::log2e_v<float>, 1};
}

// A view of the partial results of consecutive rows: [rows, width] unnormalised outputs, and one
// SoftmaxStats per row.
struct PartialResults {
  float* values;
  SoftmaxStats* stats;
  int64_t width;

  ATTND_INLINE PartialResults SliceFromRow(int64_t row) const {
    return {values + row * width, stats + row, width};
  }
};

// Merges `source` into `destination`. For reproducible rounding, callers merge partial results one
// at a time in key order, regardless of where each was computed.
ATTND_INLINE void MergeRows(const PartialResults& destination, const PartialResults& source,
                            int64_t row_count) {
  for (int64_t row = 0; row < row_count; ++row) {
    const auto [destination_factor, source_factor] =
        destination.stats[row].MergeState(source.stats[row]);
    float* __restrict values = destination.SliceFromRow(row).values;
    const float* __restrict source_values = source.SliceFromRow(row).values;
    for (int64_t i = 0; i < destination.width; ++i)
      values[i] = values[i] * destination_factor + source_values[i] * source_factor;
  }
}

// Merges `sink` (kEmptySoftmaxStats if there is none) into the first row of `row`, and divides by
// the softmax denominator. A row with no visible keys becomes 0. A row whose scores all overflowed
// to −∞ becomes NaN.
ATTND_INLINE void FinalizeRow(const PartialResults& row, SoftmaxStats sink, bool has_visible_keys) {
  const float rescale_factor = row.stats->MergeState(sink).self;
  const float factor = has_visible_keys ? rescale_factor / row.stats->sum : 0;
  for (int64_t i = 0; i < row.width; ++i) row.values[i] *= factor;
}

}  // namespace attnd
