// Compares a backend's outputs with the f64 reference. Errors are measured over many rows at once,
// because the bounds are statistical.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/numerics/hadamard.h"
#include "kernels/reference/attention.h"
#include "tests/conformance/stored_values.h"

namespace attnd::test {

inline Tensor RoundToType(DataType type, const TensorView& tensor) {
  return Tensor::FromFloats(type, tensor.shape, ToFloats(tensor));
}

template <class T>
void AppendAll(std::vector<T>& destination, const std::vector<T>& source) {
  destination.insert(destination.end(), source.begin(), source.end());
}

// Returns Q with the rounding that the Vulkan matrix kernels apply when K is quantized.
inline Tensor RoundToF16InRotatedBasis(const LayerSpec& layer, const TensorView& q) {
  std::vector<float> values = ToFloats(q);
  std::vector<float> head(layer.key_format().padded_dim);
  for (size_t offset = 0; offset < values.size(); offset += layer.qk_dim) {
    LoadPaddedHead(DataType::kF32, &values[offset], layer.qk_dim, true, head.data());
    ApplyRotation(head.data(), std::ssize(head), layer.rotation_block());
    for (float& value : head) value = ConvertToFloat(ConvertFromFloat<F16>(value));
    ApplyInverseRotation(head.data(), std::ssize(head), layer.rotation_block());
    std::copy_n(head.begin(), layer.qk_dim, &values[offset]);
  }
  return Tensor::FromFloats(DataType::kF32, q.shape, values);
}

// The reference results for a set of rows.
struct ExpectedRows {
  // `visibility` is either absent or one Visibility.
  template <class... OptionalVisibility>
  ExpectedRows(const BackendChoice& choice, const LayerSpec& layer, TensorView q, TensorView k,
               TensorView v, OptionalVisibility... visibility)
      : from_inputs(ComputeReferenceAttention(layer, q, k, v, visibility...)) {
    const auto [keys, values] = GetStoredKv(choice, layer, k, v);
    from_stored[0] = from_stored[1] =
        ComputeReferenceAttention(layer, q, keys, values, visibility...);
    // A kernel may keep Q's precision or round Q as it does K, so both results are accepted.
    if (IsQuantized(layer.k_type) && choice.kernels == "matrix") {
      from_stored[1] = ComputeReferenceAttention(layer, RoundToF16InRotatedBasis(layer, q), keys,
                                                 values, visibility...);
    } else if (IsFloat(layer.k_type) && layer.k_type != DataType::kF32 && layer.k_type != q.type) {
      from_stored[1] = ComputeReferenceAttention(layer, RoundToType(layer.k_type, q), keys, values,
                                                 visibility...);
    }
  }

  // Computed from the original K and V.
  ReferenceResult from_inputs;
  // Computed from K and V as the cache stores them: [0] with the original Q, [1] with Q rounded.
  ReferenceResult from_stored[2];
};

// Accumulates outputs and their references, and checks the layer's error bounds over all of them.
class ReferenceComparison {
 public:
  explicit ReferenceComparison(const LayerSpec& layer) : layer_(layer) {}

  void AddRows(const TensorView& out, const std::vector<float>& lse, const ExpectedRows& expected) {
    AppendAll(out_, ToFloats(out));
    AppendAll(from_inputs_, expected.from_inputs.out);
    for (const int variant : {0, 1})
      AppendAll(from_stored_[variant], expected.from_stored[variant].out);
    for (size_t row = 0; row < lse.size(); ++row) {
      const auto compute_error = [&](int variant) {
        const double expected_lse = expected.from_stored[variant].lse[row];
        return lse[row] == expected_lse
                   ? 0
                   : std::abs(lse[row] - expected_lse) / std::max(1.0, std::abs(expected_lse) / 16);
      };
      const double min_error = std::min(compute_error(0), compute_error(1));
      if (!(min_error <= max_lse_error_))
        max_lse_error_ = std::isnan(min_error) ? INFINITY : min_error;
    }
  }

  // Requires at least 64 rows.
  void ExpectWithinBounds() const {
    ASSERT_GE(std::ssize(out_), 64 * layer_.v_dim);
    const ErrorBounds bounds = GetErrorBounds(layer_);
    EXPECT_LE(ComputeRelativeError(out_, from_inputs_), bounds.against_inputs);
    EXPECT_LE(std::min(ComputeRelativeError(out_, from_stored_[0]),
                       ComputeRelativeError(out_, from_stored_[1])),
              bounds.against_stored);
    EXPECT_LE(max_lse_error_, GetLseBound());
  }

 private:
  // Returns the bound on the largest LSE error of any row. With fp8 keys, a kernel may round the
  // rotated Q to bf16, which no reference here models and which adds a relative error of 2^-9 to
  // each term of a score. A kernel may quantize Q to 8 bits with int4 keys, and keeps at least 13
  // bits with int8 keys.
  double GetLseBound() const {
    if (layer_.k_type == DataType::kFp8) return 2e-2;
    if (layer_.k_type == DataType::kInt4) return 4e-2;
    if (layer_.k_type == DataType::kInt8) return 1e-3;
    return layer_.v_type == DataType::kF32 || layer_.v_type == DataType::kF16 ? 2e-5 : 2e-4;
  }

  LayerSpec layer_;
  std::vector<float> out_;
  std::vector<double> from_inputs_;
  std::vector<double> from_stored_[2];
  double max_lse_error_ = 0;
};

}  // namespace attnd::test
