// SIMD types and helpers, over Highway, for the instruction set that the macro ATTND_ISA names.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "hwy/highway.h"
#include "kernels/numerics/convert.h"

// An array of accumulators stays in registers only if the loops over it are unrolled. Sanitizer
// builds do not unroll, because that would multiply their compile time.
#ifdef ATTND_SANITIZED
#define ATTND_UNROLL
#else
#define ATTND_UNROLL _Pragma("GCC unroll 16")
#endif

namespace attnd::cpu::ATTND_ISA {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, 16>;
using Vec = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloatTag;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloatTag));

// GCC vector types of the same size as Vec. They can shift by a count that becomes constant only
// after loop unrolling, which Highway's immediate shifts cannot.
using F32Vector [[gnu::vector_size(4 * kLanes)]] = float;
using U32Vector [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using I32Vector [[gnu::vector_size(4 * kLanes)]] = int32_t;
using U16Vector [[gnu::vector_size(4 * kLanes)]] = uint16_t;
using I16Vector [[gnu::vector_size(4 * kLanes)]] = int16_t;

template <class To, class From>
ATTND_INLINE To CastBits(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
ATTND_INLINE T LoadUnaligned(const void* source) {
  T value;
  std::memcpy(static_cast<void*>(&value), source, sizeof value);
  return value;
}

template <class T>
ATTND_INLINE void StoreUnaligned(T value, void* destination) {
  std::memcpy(destination, &value, sizeof value);
}

// The shape of the GEMM microkernel: kQueryTileRows rows by kMaxGemmVectors vectors. 6 × 4
// accumulators, 4 operands and a broadcast use 29 of 32 registers; 6 × 2 use 15 of 16. An AMX tile
// register has 16 rows.
#ifdef ATTND_AMX_INSTRUCTIONS
inline constexpr int64_t kQueryTileRows = 16;
#else
inline constexpr int64_t kQueryTileRows = 6;
#endif
inline constexpr int kMaxGemmVectors = HWY_ARCH_X86 && kLanes < 16 ? 2 : 4;

// Turns a run-time `count` from 1 to kMaxCount into a template argument: calls
// visit.operator()<count>().
template <int kMaxCount, class Visitor>
ATTND_INLINE void DispatchCount(int64_t count, Visitor visit) {
  if constexpr (kMaxCount > 1) {
    if (count < kMaxCount) return DispatchCount<kMaxCount - 1>(count, visit);
  }
  visit.template operator()<kMaxCount>();
}

// Interleaves the low (kHalf = 0) or high (kHalf = 1) halves of two vectors, treating each
// kElementLanes lanes as one element.
template <int kElementLanes, int kHalf, int... kLane>
ATTND_INLINE U32Vector InterleaveHalves(U32Vector a, U32Vector b,
                                        std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b,
                                 kHalf * kLanes / 2 + kLane / kElementLanes % 2 * kLanes +
                                     kLane / (2 * kElementLanes) * kElementLanes +
                                     kLane % kElementLanes...);
}

// Transposes a square matrix that has one vector per row, treating each kElementLanes lanes as one
// element.
template <int kElementLanes>
ATTND_INLINE void TransposeVectors(U32Vector (&rows)[kLanes / kElementLanes]) {
  constexpr int kCount = kLanes / kElementLanes;
  constexpr auto kLaneIndices = std::make_integer_sequence<int, kLanes>();
  ATTND_UNROLL for (int stage = 1; stage < kCount; stage *= 2) {
    U32Vector interleaved[kCount];
    ATTND_UNROLL for (int i = 0; i < kCount; ++i) {
      const U32Vector a = rows[i / 2];
      const U32Vector b = rows[i / 2 + kCount / 2];
      interleaved[i] = i % 2 == 0 ? InterleaveHalves<kElementLanes, 0>(a, b, kLaneIndices)
                                  : InterleaveHalves<kElementLanes, 1>(a, b, kLaneIndices);
    }
    ATTND_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = interleaved[i];
  }
}

ATTND_INLINE Vec Splat(float value) { return hn::Set(kFloatTag, value); }

ATTND_INLINE float SumLanes(Vec lanes) { return hn::GetLane(hn::SumOfLanes(kFloatTag, lanes)); }
ATTND_INLINE float FindLaneMax(Vec lanes) { return hn::GetLane(hn::MaxOfLanes(kFloatTag, lanes)); }

// Approximates (2^x − 1) / x for |x| ≤ 0.5 with a minimax polynomial. The resulting 2^x has an
// error below 1e-7, or 1.1e-4 if kIsLowPrecision, which is a twentieth of bf16's rounding error.
template <bool kIsLowPrecision>
ATTND_INLINE Vec EvaluateExp2Polynomial(Vec x) {
  if (kIsLowPrecision) {
    return hn::MulAdd(hn::MulAdd(Splat(0.0550089309F), x, Splat(0.242210969F)), x,
                      Splat(0.693282928F));
  }
  Vec polynomial = hn::MulAdd(Splat(0.00132647272F), x, Splat(0.00967151281F));
  polynomial = hn::MulAdd(polynomial, x, Splat(0.0555073374F));
  polynomial = hn::MulAdd(polynomial, x, Splat(0.240222421F));
  return hn::MulAdd(polynomial, x, Splat(0.693146978F));
}

// Decomposes 2^x as power × 2^fraction, where power is a power of two and |fraction| ≤ 0.5.
// Requires −126 ≤ x ≤ 0.
struct Exp2Parts {
  ATTND_INLINE explicit Exp2Parts(Vec x) {
    // The sum's low bits hold round(x) + 127, which is the exponent field of 2^round(x).
    const Vec rounding_bias = Splat(0x1.8p23F + 127);
    const Vec biased = hn::Add(x, rounding_bias);
    fraction = hn::Sub(x, hn::Sub(biased, rounding_bias));
    power = CastBits<Vec>(CastBits<U32Vector>(biased) << 23);
  }

  Vec power;
  Vec fraction;
};

// Returns 2^x for x ≤ 0. The result is exactly 1 at 0, 0 below −126, and NaN for NaN.
template <bool kIsLowPrecision>
ATTND_INLINE Vec Exp2(Vec x) {
#ifdef __AVX512F__
  const Vec integer_part = hn::Round(x);
  const Vec fraction = hn::Sub(x, integer_part);
  return {_mm512_maskz_scalef_ps(
      _mm512_cmp_ps_mask(x.raw, Splat(-126).raw, _CMP_NLT_UQ),
      hn::MulAdd(EvaluateExp2Polynomial<kIsLowPrecision>(fraction), fraction, Splat(1)).raw,
      integer_part.raw)};
#else
  const auto [power, fraction] = Exp2Parts(x);
  return hn::IfThenZeroElse(
      hn::Lt(x, Splat(-126)),
      hn::Mul(hn::MulAdd(EvaluateExp2Polynomial<kIsLowPrecision>(fraction), fraction, Splat(1)),
              power));
#endif
}

// Returns 2^x − 1 for x ≤ 0, with a small relative error even near 0.
ATTND_INLINE Vec Exp2Minus1(Vec x) {
  const auto [power, fraction] = Exp2Parts(x);
  const Vec result = hn::MulAdd(hn::Mul(EvaluateExp2Polynomial<false>(fraction), fraction), power,
                                hn::Sub(power, Splat(1)));
  return hn::IfThenElse(hn::Lt(x, Splat(-126)), Splat(-1), result);
}

}  // namespace attnd::cpu::ATTND_ISA
