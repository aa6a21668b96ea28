// A per-sequence affine transform that makes keys easier to quantise.
//
// Real keys can have a large mean, or channels with very different scales, which would waste a
// quantised type's range. Each sequence therefore has an invertible transform per KV head, applied
// before the Hadamard rotation (hadamard.h):
//
//   k' = scale ⊙ (I + w wᵀ) (k − offset)        q' = (I + w wᵀ)⁻¹ q ⊘ scale
//
// Then q·k = q'·k' + q·offset. The last term is the same for all keys of a query row, so only the
// softcap, the sink and the LSE depend on it. `w` stretches the keys along the queries' dominant
// direction, where an error in K affects the scores most. The attention loops use only q' and k'.
#pragma once

#include "kernels/numerics/quantize.h"

namespace attnd {

// `count` must be a multiple of kBlock. The summation order is fixed, so the result is
// bit-identical on every instruction set.
ATTND_INLINE float ComputeDotProduct(const float* a, const float* b, int64_t count) {
  float sums[kBlock] = {};
  for (int64_t first = 0; first < count; first += kBlock) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < kBlock; ++i) sums[i] += a[first + i] * b[first + i];
  }
  for (int64_t i = 0; i < 4; ++i) sums[i] = sums[i] + sums[i + 4] + (sums[i + 8] + sums[i + 12]);
  return sums[0] + sums[2] + (sums[1] + sums[3]);
}

// A view of [kv_heads, 3, padded_dim] floats: the offset, w and scale of each head. In the padding,
// offset and w are 0 and scale is any positive value. The methods apply to the view's first head
// (see SelectHead), and take vectors that are zero-padded to padded_dim.
struct KeyTransform {
  static constexpr int64_t kVectorCount = 3;

  const float* values = nullptr;  // Null for the identity.
  int64_t padded_dim = 0;

  ATTND_INLINE bool is_identity() const { return values == nullptr; }
  ATTND_INLINE const float* offset() const { return values; }
  ATTND_INLINE const float* direction() const { return values + padded_dim; }
  ATTND_INLINE const float* scale() const { return values + 2 * padded_dim; }

  ATTND_INLINE KeyTransform SelectHead(int64_t kv_head) const {
    return {is_identity() ? nullptr : values + kv_head * kVectorCount * padded_dim, padded_dim};
  }

  ATTND_INLINE void TransformKey(float* __restrict key) const {
    if (is_identity()) return;
    for (int64_t i = 0; i < padded_dim; ++i) key[i] -= offset()[i];
    const float stretch = ComputeDotProduct(key, direction(), padded_dim);
    for (int64_t i = 0; i < padded_dim; ++i)
      key[i] = (key[i] + stretch * direction()[i]) * scale()[i];
  }

  ATTND_INLINE void TransformQuery(float* __restrict query) const {
    if (is_identity()) return;
    const float shrink = ComputeDotProduct(query, direction(), padded_dim) /
                         (1 + ComputeDotProduct(direction(), direction(), padded_dim));
    for (int64_t i = 0; i < padded_dim; ++i)
      query[i] = (query[i] - shrink * direction()[i]) / scale()[i];
  }

  // For layers with v_from_k, where w is 0, converts Σ p × k' to Σ p × k in the first `count`
  // channels. `probability_sum` is Σ p.
  ATTND_INLINE void RestoreValues(float* __restrict sums, int64_t count,
                                  float probability_sum) const {
    if (is_identity()) return;
    for (int64_t i = 0; i < count; ++i)
      sums[i] = sums[i] / scale()[i] + probability_sum * offset()[i];
  }
};

}  // namespace attnd
