// Fits a sequence's key transform (key_transform.h) to samples of its keys and queries.
#pragma once

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/core/layer.h"
#include "kernels/core/tensor.h"
#include "kernels/numerics/key_transform.h"

namespace attnd {

// Returns the values for a KeyTransform, or an empty vector if the identity is about as accurate.
// `keys` and `queries` have the shape [samples, kv_heads, qk_dim], with at least one sample, and
// key magnitudes must be at most kMaxQuantized. Queries that are zero or not finite are ignored.
// The cost is about 30 flops per input element.
std::vector<float> FitKeyTransform(const LayerSpec& layer, const TensorView& keys,
                                   const TensorView& queries);

// Checks that `values` is empty, or has the size and bounds that FitKeyTransform guarantees.
absl::Status CheckKeyTransform(const LayerSpec& layer, std::span<const float> values);

}  // namespace attnd
