// Quantisation for the KV cache. Each head of each token is quantised independently, so an append
// never modifies an earlier token. A head becomes one code per element and one 32-bit packed scale
// per group of elements:
//
//   int8  code × scale. There is one group, and its packed scale is an f32.
//   fp8   e4m3(code) × scale, with one f32 scale. There are no subnormals: exponent 0 is a normal
//         binade, so decoding is a shift and a mask. Zero therefore decodes as 2e-5 of the head's
//         largest magnitude.
//   int4  code × scale + zero point. Groups have 32 elements in K and 64 in V. The packed scale has
//         a bf16 scale in its high half and a bf16 zero point in its low half.
//
// Keys are rotated before quantisation (hadamard.h). The results are bit-identical on every
// instruction set.
#pragma once

#include "kernels/numerics/convert.h"

namespace attnd {

// Heads are padded to a multiple of this many elements. The CPU kernels also process tokens and
// reduction dimensions in blocks of this size.
inline constexpr int64_t kBlock = 16;

// The storage format of one head of K or V, for any cache type. Float types have no groups.
struct KvHeadFormat {
  // The int4 group sizes. K has smaller groups because an error in K harms a model three times as
  // much as one in V, and each extra group costs more in P·V than in Q·Kᵀ.
  static constexpr int64_t kKeyGroupSize = 32;
  static constexpr int64_t kValueGroupSize = 64;

  ATTND_INLINE static KvHeadFormat ForKeys(DataType type, int64_t dim) {
    return {type, dim, kKeyGroupSize};
  }
  ATTND_INLINE static KvHeadFormat ForValues(DataType type, int64_t dim) {
    return {type, dim, kValueGroupSize};
  }

  ATTND_INLINE KvHeadFormat(DataType data_type, int64_t dim, int64_t int4_group_size)
      : type(data_type),
        padded_dim(RoundUp(dim, kBlock)),
        group_size(int4_group_size),
        group_count(data_type == DataType::kInt4 ? Max(1, padded_dim / int4_group_size)
                                                 : int64_t{IsQuantized(data_type)}) {}

  // Returns the dimensions in a group. The last group includes any remainder.
  ATTND_INLINE Range GetGroupDims(int64_t group) const {
    return {group * group_size, group + 1 < group_count ? (group + 1) * group_size : padded_dim};
  }
  // The size of one head, including its packed scales.
  ATTND_INLINE int64_t bytes() const {
    return padded_dim * GetBitWidth(type) / 8 + 4 * group_count;
  }

  DataType type;
  int64_t padded_dim;
  int64_t group_size;
  int64_t group_count;
};

// To decode fp8, bits 0 to 6 of the code become bits 20 to 26 of an f32, and these are the upper
// exponent bits. Magnitudes range from 2^-15 to 1.75.
inline constexpr uint32_t kFp8Exponent = 112U << 23;

// In the templates below, Real is either float or a GCC vector of floats that holds a different
// head in each SIMD lane. Bits is uint32_t or a vector of it with the same lane count.

// Returns 1 / scale, or 0 if that could overflow.
template <class Real>
ATTND_INLINE Real SafeReciprocal(Real scale) {
  return scale > 1e-37F ? 1 / scale : Real{};
}

namespace quantize_internal {

// Adding this to a value of magnitude below 2^22 rounds it to the nearest integer (ties to even),
// and leaves that integer in the sum's low bits.
inline constexpr float kRoundingBias = 0x1.8p23F;

template <class To, class From>
ATTND_INLINE To BitCast(From value) {
  return __builtin_bit_cast(To, value);
}

// Reduces term(0) to term(count − 1) with 16 independent accumulators, which are then combined
// pairwise. `count` must be a positive multiple of kBlock.
template <class Term, class Combine>
ATTND_INLINE auto Reduce(int64_t count, Term term, Combine combine) {
  decltype(term(0)) accumulators[kBlock];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kBlock; ++i) accumulators[i] = term(i);
  for (int64_t first = kBlock; first < count; first += kBlock) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kBlock; ++i)
      accumulators[i] = combine(accumulators[i], term(first + i));
  }
#pragma GCC unroll 4
  for (int64_t half = kBlock / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < half; ++i)
      accumulators[i] = combine(accumulators[i], accumulators[i + half]);
  }
  return accumulators[0];
}

inline constexpr auto kMaxOp = [](auto a, auto b) { return a > b ? a : b; };
inline constexpr auto kMinOp = [](auto a, auto b) { return a < b ? a : b; };
inline constexpr auto kAddOp = [](auto a, auto b) { return a + b; };

// Clamps a value, measured in quantisation steps, to [0, 15] and rounds it. Returns the code plus
// kRoundingBias.
template <class Real>
ATTND_INLINE Real RoundToInt4Code(Real steps) {
  return kMinOp(kMaxOp(steps, Real{}), Real{} + 15) + kRoundingBias;
}

// Returns the f32 bits of a finite `value` after rounding it to bf16 precision.
template <class Bits, class Real>
ATTND_INLINE Bits RoundToBf16Bits(Real value) {
  const Bits bits = BitCast<Bits>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

// Quantises one group to int4 and returns its packed scale.
template <class Bits, class Real, class Code>
ATTND_INLINE Bits QuantizeInt4(const Real* __restrict values, int64_t count,
                               Code* __restrict codes) {
  const auto get_value = [&](int64_t i) { return values[i]; };
  Real low = Reduce(count, get_value, kMinOp);
  Real high = Reduce(count, get_value, kMaxOp);

  // Quantises to a trial grid that is 4% narrower than the values' range, then refits the scale and
  // zero point to those codes by least squares. On a real model, this reduces the accuracy loss by
  // a sixth.
  const Real grid_start = low + 0.02F * (high - low);
  const Real step = 0.96F * (high - low) / 15;
  const Real inverse_step = SafeReciprocal(step);
  Real steps[2 * KvHeadFormat::kValueGroupSize];
  Real trial_codes[2 * KvHeadFormat::kValueGroupSize];
  for (int64_t i = 0; i < Max(kBlock, count); ++i) {
    steps[i] = (values[i] - grid_start) * inverse_step;
    trial_codes[i] = RoundToInt4Code(steps[i]) - kRoundingBias;
  }
  const auto compute_mean = [&](auto term) {
    return Reduce(count, term, kAddOp) / static_cast<float>(count);
  };
  const Real mean_code = compute_mean([&](int64_t i) { return trial_codes[i]; });
  const Real mean_step = compute_mean([&](int64_t i) { return steps[i]; });
  const Real variance = compute_mean([&](int64_t i) { return trial_codes[i] * trial_codes[i]; }) -
                        mean_code * mean_code;
  const Real covariance =
      compute_mean([&](int64_t i) { return trial_codes[i] * steps[i]; }) - mean_code * mean_step;
  const Real slope = variance > 0 ? covariance / variance : Real{} + 1;
  low = inverse_step > 0 ? grid_start + step * (mean_step - slope * mean_code) : low;
  high = inverse_step > 0 ? low + 15 * step * slope : high;

  // The zero point is normally rounded to nearest, because rounding in one direction would bias
  // every value, and the bias accumulates over a long context. It is rounded down if the values are
  // close together and far from 0, where rounding up would clip them.
  const Bits zero_nearest = RoundToBf16Bits<Bits>(low);
  const Bits zero_rounded_down =
      (BitCast<Bits>(low) + (low < 0 ? Bits{} + 0xffff : Bits{})) & 0xffff0000;
  const Real zero_point = BitCast<Real>(
      BitCast<Real>(zero_nearest) - low > (high - low) / 32 ? zero_rounded_down : zero_nearest);
  const Bits scale = RoundToBf16Bits<Bits>((high - zero_point) / 15);
  const Real inverse_scale = SafeReciprocal(BitCast<Real>(scale));
  for (int64_t i = 0; i < count; ++i) {
    codes[i] = BitCast<Bits>(RoundToInt4Code((values[i] - zero_point) * inverse_scale)) & 15;
  }
  return scale | BitCast<Bits>(zero_point) >> 16;
}

// Quantises one head to int8 or fp8 and returns the bits of its f32 scale.
template <class Bits, class Real, class Code>
ATTND_INLINE Bits Quantize8Bit(DataType type, const Real* __restrict values, int64_t count,
                               Code* __restrict codes) {
  const auto get_magnitude = [&](int64_t i) {
    return BitCast<Real>(BitCast<Bits>(values[i]) & 0x7fffffff);
  };
  const Real scale = Reduce(count, get_magnitude, kMaxOp) / (type == DataType::kInt8 ? 127 : 1.75F);
  const Real inverse_scale = SafeReciprocal(scale);
  if (type == DataType::kInt8) {
    for (int64_t i = 0; i < count; ++i)
      codes[i] = BitCast<Bits>(values[i] * inverse_scale + kRoundingBias) & 0xff;
  } else {
    for (int64_t i = 0; i < count; ++i) {
      const Bits bits = BitCast<Bits>(kMaxOp(get_magnitude(i) * inverse_scale, Real{} + 0x1p-15F));
      codes[i] = ((bits - kFp8Exponent + 0x7ffff + ((bits >> 20) & 1)) >> 20) |
                 ((BitCast<Bits>(values[i]) >> 24) & 0x80);
    }
  }
  return BitCast<Bits>(scale);
}

}  // namespace quantize_internal

// Quantises one head. `values` and `codes` have format.padded_dim elements, and `scales` receives
// one packed scale per group.
template <class Real, class Code, class Bits>
ATTND_INLINE void Quantize(const KvHeadFormat& format, const Real* values, Code* codes,
                           Bits* scales) {
  using quantize_internal::Quantize8Bit, quantize_internal::QuantizeInt4;
  for (int64_t group = 0; group < format.group_count; ++group) {
    const Range dims = format.GetGroupDims(group);
    scales[group] = format.type == DataType::kInt4
                        ? QuantizeInt4<Bits>(values + dims.begin, dims.size(), codes + dims.begin)
                        : Quantize8Bit<Bits>(format.type, values, dims.size(), codes);
  }
}

inline float Dequantize(DataType type, uint8_t code, uint32_t scale) {
  if (type == DataType::kInt4) {
    return static_cast<float>(code) * BitsToFloat(scale & 0xffff0000) + BitsToFloat(scale << 16);
  }
  if (type == DataType::kInt8)
    return static_cast<float>(static_cast<int8_t>(code)) * BitsToFloat(scale);
  return BitsToFloat((code & 0x80U) << 24 | (code & 0x7fU) << 20 | kFp8Exponent) *
         BitsToFloat(scale);
}

}  // namespace attnd
