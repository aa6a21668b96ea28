// Tensors of shape [tokens, heads, dim]: non-owning strided views, and an owning dense tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/core/data_type.h"

namespace attnd {

enum class Memory : uint8_t { kHost, kDevice };

struct Shape {
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t dim = 0;

  int64_t size() const { return tokens * heads * dim; }
  std::string ToString() const;
  bool operator==(const Shape&) const = default;
};

// A non-owning view of a [tokens, heads, dim] tensor. The last dimension is contiguous.
template <class Byte>
struct BasicTensorView {
  using Void = std::conditional_t<std::is_const_v<Byte>, const void, void>;

  Byte* data = nullptr;
  DataType type = DataType::kF32;
  Shape shape;
  int64_t token_stride = 0;  // Strides are in elements, not bytes.
  int64_t head_stride = 0;
  Memory memory = Memory::kHost;

  // Views contiguous row-major `data`.
  static BasicTensorView Dense(Void* data, DataType type, Shape shape) {
    return {static_cast<Byte*>(data), type, shape, shape.heads * shape.dim, shape.dim};
  }

  int64_t bytes() const { return shape.size() * GetElementSize(type); }
  bool dense() const {
    return (shape.heads <= 1 || head_stride == shape.dim) &&
           (shape.tokens <= 1 || token_stride == shape.heads * shape.dim);
  }
  // Returns the address of the head's first element.
  Byte* At(int64_t token, int64_t head) const {
    return data + (token * token_stride + head * head_stride) * GetElementSize(type);
  }
  // Returns the view of tokens [first, first + count).
  BasicTensorView Tokens(int64_t first, int64_t count) const {
    return {At(first, 0), type, {count, shape.heads, shape.dim}, token_stride, head_stride, memory};
  }
  // NOLINTNEXTLINE(google-explicit-constructor): adds const, as a pointer would.
  operator BasicTensorView<const std::byte>() const
    requires(!std::is_const_v<Byte>)
  {
    return {data, type, shape, token_stride, head_stride, memory};
  }
};

using TensorView = BasicTensorView<const std::byte>;
using MutableTensorView = BasicTensorView<std::byte>;

// A view of a [batch_size, tokens, heads, dim] tensor. A batch_size of 1 broadcasts.
struct BatchedTensorView {
  TensorView first;  // The view of batch row 0.
  int64_t batch_size = 1;
  int64_t batch_stride = 0;  // In elements.

  static BatchedTensorView Dense(const void* data, DataType type, int64_t row_count, Shape shape) {
    return {TensorView::Dense(data, type, shape), row_count, shape.size()};
  }

  int64_t bytes() const { return batch_size * first.bytes(); }
  TensorView GetRow(int64_t row_index) const {
    TensorView view = first;
    if (batch_size > 1) view.data += row_index * batch_stride * GetElementSize(first.type);
    return view;
  }
};

// A dense tensor that owns its elements, which are initially zero.
class Tensor {
 public:
  Tensor(DataType type, Shape shape)
      : type_(type), shape_(shape), bytes_(shape.size() * GetElementSize(type)) {}

  // Converts `values`, which must have shape.size() elements, to `type`.
  static Tensor FromFloats(DataType type, Shape shape, const std::vector<float>& values);

  TensorView view() const { return TensorView::Dense(bytes_.data(), type_, shape_); }
  MutableTensorView mutable_view() {
    return MutableTensorView::Dense(bytes_.data(), type_, shape_);
  }
  // NOLINTNEXTLINE(google-explicit-constructor): as a string converts to a string_view.
  operator TensorView() const { return view(); }

 private:
  DataType type_;
  Shape shape_;
  std::vector<std::byte> bytes_;
};

// Returns the elements of a float tensor in row-major order.
std::vector<float> ToFloats(const TensorView& tensor);

// Requires both views to have the same type and shape.
void CopyTensor(const TensorView& source, const MutableTensorView& destination);

// Concatenates two tensors along the last dimension. They must have the same type, token count and
// head count.
Tensor ConcatenateAlongDim(const TensorView& first, const TensorView& second);

// Returns whether a row of attention output is NaN. It tests only the first element, because
// attention makes either all of a row NaN or none of it.
bool IsNanRow(const TensorView& output, int64_t token, int64_t head);
bool HasNanRow(const TensorView& output);

// Returns the largest absolute element of a float tensor, or NaN if any element is NaN.
float ComputeMaxMagnitude(const TensorView& tensor);

}  // namespace attnd
