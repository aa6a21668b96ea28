// Selects this instruction set's GEMM microkernel for each cache type.
#pragma once

#include "kernels/cpu/isa/gemm/vector.h"
#ifdef __AVX2__
#include "kernels/cpu/isa/gemm/x86.h"
#endif
#ifdef ATTND_AMX_INSTRUCTIONS
#include "kernels/cpu/isa/gemm/amx.h"
#endif
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#include "kernels/cpu/isa/gemm/neon_bf16.h"
#endif

namespace attnd::cpu::ATTND_ISA {

template <DataType kType>
constexpr auto ChooseGemm() {
  if constexpr (kType == DataType::kF32) {
    return DirectGemm<FloatArithmetic>();
#if defined(ATTND_AMX_INSTRUCTIONS)
  } else if constexpr (kType == DataType::kBf16) {
    return AmxGemm();
#elif defined(__AVX512BF16__)
  } else if constexpr (kType == DataType::kBf16) {
    return DirectGemm<Bf16Arithmetic>();
  } else if constexpr (kType == DataType::kFp8) {
    return DecodingGemm<Bf16Arithmetic, kType>();
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  } else if constexpr (kType == DataType::kBf16) {
    return NeonBf16Gemm();
#endif
#ifdef __AVX2__
  } else if constexpr (kType == DataType::kInt8 || kType == DataType::kInt4) {
    return DecodingGemm<Int16Arithmetic, kType>();
#endif
  } else {
    return DecodingGemm<FloatArithmetic, kType>();
  }
}

template <DataType kType>
using GemmFor = decltype(ChooseGemm<kType>());

// The microkernel for Q·Kᵀ. Its packing is the same as GemmFor's.
#ifdef __AVX512VNNI__
template <DataType kType>
using ScoreGemmFor =
    std::conditional_t<kType == DataType::kInt4, DecodingGemm<Int8Arithmetic, DataType::kInt4>,
                       GemmFor<kType>>;
#else
template <DataType kType>
using ScoreGemmFor = GemmFor<kType>;
#endif

// Calls visit.operator()<type>(). The AMX build instantiates only bf16, the one type that it is
// used for.
template <class Visitor>
ATTND_INLINE void DispatchCacheType([[maybe_unused]] DataType type, Visitor visit) {
  using enum DataType;
#ifndef ATTND_AMX_INSTRUCTIONS
  if (type == kF32) return visit.template operator()<kF32>();
  if (type == kF16) return visit.template operator()<kF16>();
  if (type == kInt8) return visit.template operator()<kInt8>();
  if (type == kFp8) return visit.template operator()<kFp8>();
  if (type == kInt4) return visit.template operator()<kInt4>();
#endif
  visit.template operator()<kBf16>();
}

#ifndef ATTND_AMX_INSTRUCTIONS
ATTND_INLINE void PrepareGemm() {}
#endif

}  // namespace attnd::cpu::ATTND_ISA
