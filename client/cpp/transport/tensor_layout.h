// Tests whether an engine can use a tensor where it is, without a copy.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/range.h"
#include "kernels/core/tensor.h"

namespace attnd {

inline int64_t ToAddress(const std::byte* pointer) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(pointer));
}

// Returns the smallest range of addresses that contains every element of a non-empty `tensor`.
inline Range GetAddressRange(const BatchedTensorView& tensor) {
  const TensorView& first_row = tensor.first;
  const int64_t element_bytes = GetElementSize(first_row.type);
  const int64_t base_address = ToAddress(first_row.data);
  Range addresses{base_address, base_address + first_row.shape.dim * element_bytes};
  for (const int64_t last_offset : {(tensor.batch_size - 1) * tensor.batch_stride,
                                    (first_row.shape.tokens - 1) * first_row.token_stride,
                                    (first_row.shape.heads - 1) * first_row.head_stride}) {
    (last_offset < 0 ? addresses.begin : addresses.end) += last_offset * element_bytes;
  }
  return addresses;
}

// Returns whether a non-empty `tensor` is aligned and has no negative stride.
inline bool IsUsableInPlace(const BatchedTensorView& tensor) {
  const int64_t base_address = ToAddress(tensor.first.data);
  return GetAddressRange(tensor).begin == base_address &&
         base_address % GetElementSize(tensor.first.type) == 0;
}

}  // namespace attnd
