// The element types of tensors and of the KV cache.
//
// The headers in this directory, except key_calibration.h, use only C++20 and no Abseil, so that
// device compilers can include them.
#pragma once

#include <cstdint>

namespace attnd {

// The numeric values match attnd.v1.DataType. Tensors use the float types, and a mask may also use
// kBool. The quantised types occur only in the KV cache; see quantize.h.
enum class DataType : uint8_t { kF32 = 1, kF16, kBf16, kInt8, kFp8, kInt4, kBool };

inline constexpr DataType kFloatTypes[] = {DataType::kF32, DataType::kF16, DataType::kBf16};
inline constexpr DataType kCacheTypes[] = {DataType::kF32,  DataType::kF16, DataType::kBf16,
                                           DataType::kInt8, DataType::kFp8, DataType::kInt4};

// The largest magnitude that a quantised cache accepts. It leaves headroom in f32 for the Hadamard
// rotation, and for multiplying an integer dot product by its scale.
inline constexpr float kMaxQuantized = 1e20F;

constexpr bool IsFloat(DataType type) { return type >= DataType::kF32 && type <= DataType::kBf16; }
constexpr bool IsQuantized(DataType type) {
  return type >= DataType::kInt8 && type <= DataType::kInt4;
}

// Returns the bits in one element, excluding any quantisation scale.
constexpr int64_t GetBitWidth(DataType type) {
  if (IsFloat(type)) return type == DataType::kF32 ? 32 : 16;
  return type == DataType::kInt4 ? 4 : 8;
}
// Returns the bytes in one tensor element. `type` must not be kInt4.
constexpr int64_t GetElementSize(DataType type) { return GetBitWidth(type) / 8; }

}  // namespace attnd
