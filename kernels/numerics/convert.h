// Conversions between f32, f16 and bf16, rounding to nearest even. They are branch-free, so loops
// over them vectorise for whichever instruction set includes this file.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/range.h"
#include "kernels/numerics/data_type_traits.h"

namespace attnd {

struct F16 {
  uint16_t bits;
};
struct Bf16 {
  uint16_t bits;
};

ATTND_INLINE uint32_t FloatToBits(float value) { return __builtin_bit_cast(uint32_t, value); }
ATTND_INLINE float BitsToFloat(uint32_t bits) { return __builtin_bit_cast(float, bits); }

ATTND_INLINE float ConvertToFloat(float value) { return value; }
ATTND_INLINE float ConvertToFloat(Bf16 value) { return BitsToFloat(uint32_t{value.bits} << 16); }
ATTND_INLINE float ConvertToFloat(F16 value) {
  const uint32_t magnitude = value.bits & 0x7fffU;
  const uint32_t rebias = magnitude >= 0x7c00 ? 224U << 23 : 112U << 23;
  const uint32_t subnormal =
      FloatToBits(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  const uint32_t f32_bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
  return BitsToFloat(f32_bits | ((value.bits & 0x8000U) << 16));
}

// Converts to T, which is float, F16 or Bf16. F16 saturates at ±65504. NaN is preserved.
template <class T>
ATTND_INLINE T ConvertFromFloat(float value) {
  const uint32_t bits = FloatToBits(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  const bool is_nan = magnitude > 0x7f800000;
  if constexpr (std::is_same_v<T, Bf16>) {
    const uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return {static_cast<uint16_t>(is_nan ? 0x7fc0 : rounded)};
  } else if constexpr (std::is_same_v<T, F16>) {
    const uint32_t clamped = magnitude < 0x477fe000 ? magnitude : 0x477fe000;
    const uint32_t normal = (clamped - (112U << 23) + 0xfff + ((clamped >> 13) & 1)) >> 13;
    // Floats in [0.5, 1) are 2^-24 apart, like f16 subnormals, so adding 0.5 performs the rounding.
    const uint32_t subnormal = FloatToBits(BitsToFloat(clamped) + 0.5F) - FloatToBits(0.5F);
    const uint32_t rounded = clamped < (113U << 23) ? subnormal : normal;
    return {static_cast<uint16_t>(is_nan ? 0x7e00 : rounded | ((bits >> 16) & 0x8000))};
  } else {
    return value;
  }
}

// Calls `visit` with a value of the C++ type that represents the float type `type`.
template <class Visitor>
ATTND_INLINE decltype(auto) VisitType(DataType type, Visitor visit) {
  if (type == DataType::kF16) return visit(F16{});
  if (type == DataType::kBf16) return visit(Bf16{});
  return visit(float{});
}

template <class From, class To>
ATTND_INLINE void ConvertValues(const From* __restrict source, int64_t count,
                                To* __restrict destination) {
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<From, To>) {
      destination[i] = source[i];
    } else {
      destination[i] = ConvertFromFloat<To>(ConvertToFloat(source[i]));
    }
  }
}

// Converts `count` elements of the float type `type` to To.
template <class To>
ATTND_INLINE void LoadValues(DataType type, const void* source, int64_t count, To* destination) {
  VisitType(type, [&]<class From>(From) __attribute__((always_inline)) {
    ConvertValues(static_cast<const From*>(source), count, destination);
  });
}

// Converts `count` floats to the float type `type`.
ATTND_INLINE void StoreValues(const float* source, int64_t count, DataType type,
                              void* destination) {
  VisitType(type, [&]<class To>(To) __attribute__((always_inline)) {
    ConvertValues(source, count, static_cast<To*>(destination));
  });
}

}  // namespace attnd
