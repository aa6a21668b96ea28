// x86 dot-product instructions, which multiply two or four pairs per 32-bit lane and so exceed the
// throughput of f32. See vector.h for the Arithmetic interface.
#pragma once

#include "kernels/cpu/isa/gemm/vector.h"

namespace attnd::cpu::ATTND_ISA {

ATTND_INLINE I32Vector RoundToInt32(Vec values) {
#ifdef __AVX512F__
  return CastBits<I32Vector>(_mm512_maskz_cvtps_epi32(0xffff, values.raw));
#else
  return CastBits<I32Vector>(_mm256_cvtps_epi32(values.raw));
#endif
}

// Used for int8 and int4 caches. Q and P are quantised to 15 bits. With 8 bits, each would add as
// much error as the int8 cache itself, and P would lose every probability below 1/500 of its key
// block's largest.
struct Int16Arithmetic {
  using Operand = int16_t;
  static constexpr int kValuesPerMulAdd = 2;

  ATTND_INLINE static Vec MulAdd(Vec a, Vec b, Vec sum) {
    // This uses inline assembly because GCC spills the accumulators around the intrinsics.
#ifdef __AVX512VNNI__
    asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
    Vec products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum.raw), "=&v"(products.raw)
        : "v"(a.raw), "v"(b.raw));
#endif
    return sum;
  }
  ATTND_INLINE static Vec ToFloats(Vec sum) { return FloatArithmetic::FromIntegers(sum); }
  ATTND_INLINE static void StoreOperand(Vec values, int16_t* destination) {
    using NarrowVector [[gnu::vector_size(2 * kLanes)]] = int16_t;
    StoreUnaligned(__builtin_convertvector(RoundToInt32(values), NarrowVector), destination);
  }

  // Decodes the value that starts at bit `shift` of each 16-bit half.
  template <DataType kType>
  ATTND_INLINE static Vec Decode(U32Vector elements, int shift) {
    if constexpr (kType == DataType::kInt8) {
      return CastBits<Vec>(CastBits<I16Vector>(CastBits<U16Vector>(elements) << (8 - shift)) >> 8);
    } else {
      const U16Vector shifted = CastBits<U16Vector>(elements) >> shift;
      return CastBits<Vec>(shift == 12 ? shifted : shifted & 15);
    }
  }
};

#ifdef __AVX512VNNI__
// Used for Q·Kᵀ with int4 keys. Q is quantised to 8 bits per group, which adds a fifteenth of the
// keys' own quantisation error.
struct Int8Arithmetic {
  using Operand = int8_t;
  static constexpr int kValuesPerMulAdd = 4;

  ATTND_INLINE static Vec MulAdd(Vec a, Vec codes, Vec sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(codes.raw), "v"(a.raw));
    return sum;
  }
  ATTND_INLINE static Vec ToFloats(Vec sum) { return FloatArithmetic::FromIntegers(sum); }
  // Permutes the values to match Decode, which yields a packed element's low nibbles and then its
  // high nibbles.
  ATTND_INLINE static void StoreOperand(Vec values, int8_t* destination) {
    using NarrowVector [[gnu::vector_size(kLanes)]] = int8_t;
    const auto bytes = CastBits<NarrowVector>(
        _mm512_maskz_cvtepi32_epi8(0xffff, CastBits<__m512i>(RoundToInt32(values))));
    StoreUnaligned(
        __builtin_shufflevector(bytes, bytes, 0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15),
        destination);
  }

  template <DataType kType>
  ATTND_INLINE static Vec Decode(U32Vector elements, int shift) {
    static_assert(kType == DataType::kInt4);
    return CastBits<Vec>((shift == 0 ? elements : elements >> 4) & 0x0f0f0f0f);
  }
};
#endif

#ifdef __AVX512BF16__
// Used for bf16 and fp8 caches. Q and P are rounded to bf16.
struct Bf16Arithmetic {
  using Operand = Bf16;
  static constexpr int kValuesPerMulAdd = 2;

  ATTND_INLINE static Vec MulAdd(Vec a, Vec b, Vec sum) {
    return {_mm512_dpbf16_ps(sum.raw, CastBits<__m512bh>(a), CastBits<__m512bh>(b))};
  }
  ATTND_INLINE static Vec ToFloats(Vec sum) { return sum; }
  ATTND_INLINE static void StoreOperand(Vec values, Bf16* destination) {
    StoreUnaligned(_mm512_cvtneps_pbh(values.raw), destination);
  }

  template <DataType kType>
  ATTND_INLINE static Vec Decode(U32Vector elements, int shift) {
    static_assert(kType == DataType::kFp8);
    const auto aligned_bits =
        CastBits<U32Vector>(CastBits<I16Vector>(CastBits<U16Vector>(elements) << (8 - shift)) >> 4);
    return CastBits<Vec>((aligned_bits & 0x87f087f0) | (kFp8Exponent | kFp8Exponent >> 16));
  }
};
#endif

}  // namespace attnd::cpu::ATTND_ISA
