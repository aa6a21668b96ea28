// The Hadamard rotation (numerics/hadamard.h) for row-major data, where a row's dimensions occupy
// consecutive SIMD lanes. It is applied to queries, and inverted on the outputs of layers with
// v_from_k.
#pragma once

#include "kernels/cpu/isa/simd.h"
#include "kernels/numerics/hadamard.h"

namespace attnd::cpu::ATTND_ISA {

// Applies the butterfly stages that pair lanes of one vector, starting with those kDistance apart.
template <int kDistance, int... kLane>
ATTND_INLINE F32Vector ApplyLaneButterflies(F32Vector values,
                                            std::integer_sequence<int, kLane...> lane_indices) {
  if constexpr (kDistance < kLanes) {
    const F32Vector signs = {((kLane & kDistance) != 0 ? -1.0F : 1.0F)...};
    const F32Vector partners = __builtin_shufflevector(values, values, (kLane ^ kDistance)...);
    const Vec sums =
        hn::MulAdd(CastBits<Vec>(values), CastBits<Vec>(signs), CastBits<Vec>(partners));
    return ApplyLaneButterflies<2 * kDistance>(CastBits<F32Vector>(sums), lane_indices);
  }
  return values;
}

// Here and below, `values` must be aligned to 64 bytes.
ATTND_INLINE void ApplyRowHadamard(float* values, int64_t count, int64_t block_size) {
  auto* const vectors = reinterpret_cast<F32Vector*>(values);
  for (int64_t i = 0; i < count / kLanes; ++i) {
    vectors[i] = ApplyLaneButterflies<1>(vectors[i], std::make_integer_sequence<int, kLanes>());
  }
  ApplyHadamard(vectors, count / kLanes, block_size / kLanes);
}

ATTND_INLINE void RotateRows(float* values, int64_t row_count, int64_t count, int64_t block_size) {
  for (int64_t row = 0; row < row_count; ++row)
    ApplySignsAndNormalize(values + row * count, count, block_size);
  ApplyRowHadamard(values, row_count * count, block_size);
}

ATTND_INLINE void InvertRowRotation(float* values, int64_t count, int64_t block_size) {
  ApplyRowHadamard(values, count, block_size);
  ApplySignsAndNormalize(values, count, block_size);
}

}  // namespace attnd::cpu::ATTND_ISA
