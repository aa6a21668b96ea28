#include "client/python/arrays.h"

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace attnd {
namespace {

DataType GetDataType(nanobind::dlpack::dtype dtype) {
  using Code = nanobind::dlpack::dtype_code;
  const auto code = static_cast<Code>(dtype.code);
  if (code == Code::Float && dtype.bits == 32) return DataType::kF32;
  if (code == Code::Float && dtype.bits == 16) return DataType::kF16;
  if ((code == Code::Bfloat || code == Code::UInt) && dtype.bits == 16) return DataType::kBf16;
  if (code == Code::Bool && dtype.bits == 8) return DataType::kBool;
  throw nanobind::type_error("unsupported DLPack dtype; expected f32, f16, bf16 or bool");
}

// Views the last three axes of `array` as [tokens, heads, dim].
template <class Byte, class Array>
BasicTensorView<Byte> ViewLastAxes(const Array& array) {
  const int64_t* const sizes = array.shape_ptr() + array.ndim() - 3;
  const int64_t* const strides = array.stride_ptr() + array.ndim() - 3;
  return {.data = static_cast<Byte*>(array.data()),
          .type = GetDataType(array.dtype()),
          .shape = {sizes[0], sizes[1], sizes[2]},
          .token_stride = strides[0],
          .head_stride = strides[1]};
}

// Describes OutputArrays::destination without owning it. The strides are in bytes.
struct StridedDestination {
  std::byte* data = nullptr;
  int64_t tokens_per_row = 0;
  int64_t row_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t value_stride = 0;
  bool is_negated = false;
};

void CopyToDestination(const TensorView& output, const StridedDestination& destination) {
  const int64_t value_bytes = GetElementSize(output.type);
  for (int64_t token = 0; token < output.shape.tokens; ++token) {
    std::byte* const token_data = destination.data +
                                  token / destination.tokens_per_row * destination.row_stride +
                                  token % destination.tokens_per_row * destination.token_stride;
    for (int64_t head = 0; head < output.shape.heads; ++head) {
      const std::byte* const source = output.At(token, head);
      std::byte* const head_data = token_data + head * destination.head_stride;
      for (int64_t index = 0; index < output.shape.dim; ++index) {
        std::byte* const value = head_data + index * destination.value_stride;
        std::memcpy(value, source + index * value_bytes, value_bytes);
        // The sign bit of a little-endian float is the top bit of its last byte.
        if (destination.is_negated) value[value_bytes - 1] ^= std::byte{0x80};
      }
    }
  }
}

}  // namespace

TensorView MakeTensorView(const InputArray& array) { return ViewLastAxes<const std::byte>(array); }

BatchedTensorView MakeBatchedTensorView(const BatchedInputArray& array) {
  return {ViewLastAxes<const std::byte>(array), array.shape_ptr()[0], array.stride(0)};
}

StepOutput MakeStepOutput(const OutputArrays& arrays) {
  MutableTensorView out = ViewLastAxes<std::byte>(arrays.out);
  if (arrays.out.ndim() == 4) {
    // Merge the batch axis into the token axis. The stride of an axis of size 1 is arbitrary.
    const int64_t batch_size = arrays.out.shape_ptr()[0];
    if (out.shape.tokens == 1 && batch_size > 1) out.token_stride = arrays.out.stride(0);
    out.shape.tokens *= batch_size;
  }
  return {.out = out, .lse = arrays.lse ? static_cast<float*>(arrays.lse->data()) : nullptr};
}

std::optional<MutableTensorView> TryMakeTensorView(const WritableArray& array) {
  using Code = nanobind::dlpack::dtype_code;
  const nanobind::dlpack::dtype dtype = array.dtype();
  const auto code = static_cast<Code>(dtype.code);
  const bool is_float = (code == Code::Float && dtype.bits == 32) ||
                        ((code == Code::Float || code == Code::Bfloat) && dtype.bits == 16);
  if (!is_float || array.device_type() != nanobind::device::cpu::value || array.ndim() != 3 ||
      array.stride(0) <= 0 || array.stride(1) <= 0 || array.stride(2) != 1) {
    return std::nullopt;
  }
  return ViewLastAxes<std::byte>(array);
}

std::function<void()> MakeOutputCopier(const OutputArrays& arrays) {
  if (!arrays.destination) return {};
  const WritableArray& array = *arrays.destination;
  const auto item_bytes = static_cast<int64_t>(array.itemsize());
  const StridedDestination destination{.data = static_cast<std::byte*>(array.data()),
                                       .tokens_per_row = array.shape_ptr()[1],
                                       .row_stride = array.stride(0) * item_bytes,
                                       .token_stride = array.stride(1) * item_bytes,
                                       .head_stride = array.stride(2) * item_bytes,
                                       .value_stride = array.stride(3) * item_bytes,
                                       .is_negated = arrays.is_destination_negated};
  return [destination, out = MakeStepOutput(arrays).out] { CopyToDestination(out, destination); };
}

}  // namespace attnd
