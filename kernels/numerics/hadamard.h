// The randomised Hadamard rotation that is applied to quantised keys and to their queries.
//
// Real keys have a few outlier channels, which would otherwise determine the quantisation scale of
// the whole head. The rotation multiplies by fixed random signs and then applies a Hadamard
// transform to each block of dimensions. That spreads the outliers and, being orthogonal, preserves
// q·k.
#pragma once

#include "kernels/numerics/quantize.h"

namespace attnd {

// One bit for each of 256 dimensions, set where the sign is −1. Larger heads repeat the pattern.
inline constexpr struct RotationSignBits {
  constexpr RotationSignBits() {
    uint64_t state = 1;
    for (int bit = 0; bit < 256; ++bit) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      words[bit / 32] |= static_cast<uint32_t>(state >> 63) << bit % 32;
    }
  }
  uint32_t words[8] = {};
} kRotationSignBits;

// The same signs as ±1.
inline constexpr struct RotationSigns {
  static constexpr int64_t kCount = 256;

  constexpr RotationSigns() {
    for (int bit = 0; bit < kCount; ++bit) {
      values[bit] = (kRotationSignBits.words[bit / 32] >> bit % 32 & 1) != 0 ? -1 : 1;
    }
  }
  alignas(64) float values[kCount] = {};
} kRotationSigns;

// In the functions below, Real is float or a SIMD vector of floats (see quantize.h). `block_size`
// is a power of two that divides `count`.
template <class Real>
ATTND_INLINE void ApplySignsAndNormalize(Real* values, int64_t count, int64_t block_size) {
  const float norm = 1 / __builtin_sqrtf(static_cast<float>(block_size));
  for (int64_t first = 0; first < count; first += kBlock) {
    const float* signs = kRotationSigns.values + first % RotationSigns::kCount;
#pragma GCC unroll 1
    for (int64_t i = 0; i < kBlock; ++i) values[first + i] *= signs[i] * norm;
  }
}

// Applies log2(kRadix) butterfly stages to each set of kRadix values that are `stride` apart.
template <int kRadix, class Real>
ATTND_INLINE void ApplyButterflies(Real* values, int64_t count, int64_t stride) {
  for (int64_t group_start = 0; group_start < count; group_start += kRadix * stride) {
    for (Real* first = values + group_start; first < values + group_start + stride; ++first) {
      Real operands[kRadix];
#pragma GCC unroll 16
      for (int i = 0; i < kRadix; ++i) operands[i] = first[i * stride];
#pragma GCC unroll 4
      for (int distance = 1; distance < kRadix; distance *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < kRadix; ++i) {
          if ((i & distance) != 0) continue;
          const Real sum = operands[i] + operands[i + distance];
          operands[i + distance] = operands[i] - operands[i + distance];
          operands[i] = sum;
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRadix; ++i) first[i * stride] = operands[i];
    }
  }
}

// Applies the unnormalised Walsh-Hadamard transform to each block.
template <class Real>
ATTND_INLINE void ApplyHadamard(Real* values, int64_t count, int64_t block_size) {
  int64_t stride = 1;
  for (; 8 * stride <= block_size; stride *= 8) ApplyButterflies<8>(values, count, stride);
  for (; stride < block_size; stride *= 2) ApplyButterflies<2>(values, count, stride);
}

template <class Real>
ATTND_INLINE void ApplyRotation(Real* values, int64_t count, int64_t block_size) {
  ApplySignsAndNormalize(values, count, block_size);
  ApplyHadamard(values, count, block_size);
}

ATTND_INLINE void ApplyInverseRotation(float* values, int64_t count, int64_t block_size) {
  ApplyHadamard(values, count, block_size);
  ApplySignsAndNormalize(values, count, block_size);
}

// Converts one head to f32 and pads it to a multiple of kBlock. The padding is zero if the head
// will be rotated. Otherwise it repeats the last element, which does not widen the range of any
// quantisation group.
ATTND_INLINE void LoadPaddedHead(DataType type, const void* source, int64_t dim, bool will_rotate,
                                 float* destination) {
  LoadValues(type, source, dim, destination);
  for (int64_t i = dim; i % kBlock != 0; ++i)
    destination[i] = will_rotate ? 0 : destination[dim - 1];
}

}  // namespace attnd
