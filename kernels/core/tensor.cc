#include "kernels/core/tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/str_format.h"
#include "kernels/numerics/convert.h"

namespace attnd {
namespace {

// At this prefetch distance, one core keeps its memory bandwidth saturated.
constexpr int64_t kPrefetchDistanceBytes = 4096;

// Calls visit(token, head, element_count) for each contiguous run of elements: once if `is_dense`,
// and otherwise once per head.
template <class Visitor>
void ForEachContiguousRun(const Shape& shape, bool is_dense, Visitor visit) {
  if (shape.size() == 0) return;
  if (is_dense) return visit(0, 0, shape.size());
  for (int64_t token = 0; token < shape.tokens; ++token) {
    for (int64_t head = 0; head < shape.heads; ++head) visit(token, head, shape.dim);
  }
}

}  // namespace

std::string Shape::ToString() const { return absl::StrFormat("[%d, %d, %d]", tokens, heads, dim); }

Tensor Tensor::FromFloats(DataType type, Shape shape, const std::vector<float>& values) {
  Tensor tensor(type, shape);
  StoreValues(values.data(), std::min(shape.size(), std::ssize(values)), type,
              tensor.bytes_.data());
  return tensor;
}

std::vector<float> ToFloats(const TensorView& tensor) {
  std::vector<float> values(tensor.shape.size());
  float* destination = values.data();
  ForEachContiguousRun(tensor.shape, tensor.dense(),
                       [&](int64_t token, int64_t head, int64_t count) {
                         LoadValues(tensor.type, tensor.At(token, head), count, destination);
                         destination += count;
                       });
  return values;
}

void CopyTensor(const TensorView& source, const MutableTensorView& destination) {
  ForEachContiguousRun(source.shape, source.dense() && destination.dense(),
                       [&](int64_t token, int64_t head, int64_t count) {
                         std::memcpy(destination.At(token, head), source.At(token, head),
                                     count * GetElementSize(source.type));
                       });
}

Tensor ConcatenateAlongDim(const TensorView& first, const TensorView& second) {
  Tensor joined(first.type,
                {first.shape.tokens, first.shape.heads, first.shape.dim + second.shape.dim});
  MutableTensorView destination = joined.mutable_view();
  for (const TensorView& source : {first, second}) {
    destination.shape = source.shape;
    CopyTensor(source, destination);
    if (source.shape.size() > 0) destination.data += source.shape.dim * GetElementSize(source.type);
  }
  return joined;
}

bool IsNanRow(const TensorView& output, int64_t token, int64_t head) {
  float first_element = 0;
  LoadValues(output.type, output.At(token, head), 1, &first_element);
  return std::isnan(first_element);
}

bool HasNanRow(const TensorView& output) {
  for (int64_t token = 0; token < output.shape.tokens; ++token) {
    for (int64_t head = 0; head < output.shape.heads; ++head) {
      if (IsNanRow(output, token, head)) return true;
    }
  }
  return false;
}

float ComputeMaxMagnitude(const TensorView& tensor) {
  return VisitType(tensor.type, [&]<class T>(T) {
    // With the sign bit cleared, floats compare like integers, and NaN is above infinity.
    using Bits = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;
    // Independent maxima for a whole cache line avoid a dependency chain between comparisons.
    constexpr int64_t kLineElements = 64 / sizeof(T);
    Bits maxima[kLineElements] = {};
    const auto update_maxima = [&](const T* values, int64_t count) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) {
        Bits bits = 0;
        std::memcpy(&bits, values + i, sizeof bits);
        maxima[i] = std::max<Bits>(maxima[i], bits & std::numeric_limits<Bits>::max());
      }
    };
    ForEachContiguousRun(
        tensor.shape, tensor.dense(), [&](int64_t token, int64_t head, int64_t count) {
          const T* values = reinterpret_cast<const T*>(tensor.At(token, head));
          for (; count >= kLineElements; count -= kLineElements, values += kLineElements) {
            __builtin_prefetch(values +
                               std::min(count, kPrefetchDistanceBytes / 64 * kLineElements));
            update_maxima(values, kLineElements);
          }
          update_maxima(values, count);
        });
    return ConvertToFloat(std::bit_cast<T>(std::ranges::max(maxima)));
  });
}

}  // namespace attnd
