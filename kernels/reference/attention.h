// A direct f64 implementation of attention, which tests and the start-up self-test compare every
// kernel with.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/core/layer.h"
#include "kernels/core/tensor.h"

namespace attnd {

struct ReferenceResult {
  std::vector<double> out;  // [tokens, q_heads, v_dim]
  std::vector<double> lse;  // [tokens, q_heads]
};

// Describes an unmasked (query, key) pair.
struct VisiblePair {
  int64_t distance = 0;  // The difference of their positions. ALiBi uses its absolute value.
  double bias = 0;
};
// Returns nullopt if the pair is masked.
using Visibility =
    absl::FunctionRef<std::optional<VisiblePair>(int64_t token, int64_t head, int64_t key)>;

// Computes attention over the pairs that `visibility` admits, ignoring the layer's window and
// chunk. Both overloads ignore `v` if the layer has v_from_k.
ReferenceResult ComputeReferenceAttention(const LayerSpec& layer, const TensorView& q,
                                          const TensorView& k, const TensorView& v,
                                          Visibility visibility);

// Computes causal attention within the layer's window and chunk. `k` and `v` hold the whole
// sequence, and `q` holds its last tokens.
ReferenceResult ComputeReferenceAttention(const LayerSpec& layer, const TensorView& q,
                                          const TensorView& k, const TensorView& v);

// Returns whether the layer's window and chunk allow the query at position `query` to attend to the
// key at position `key`. It deliberately shares no code with the kernels, so that it exposes bugs
// in their bounds.
bool IsInWindow(const LayerSpec& layer, int64_t query, int64_t key);

// Returns ‖actual − expected‖ / ‖expected‖. The result is 0 if they are equal, and infinite if
// their sizes differ.
double ComputeRelativeError(std::span<const float> actual, std::span<const double> expected);

// Upper bounds on ComputeRelativeError for the less precise of a layer's two cache types. They
// apply to f32 output over at least 64 rows, with unit Gaussian inputs and the default scale.
struct ErrorBounds {
  double against_inputs;  // The reference is given the original K and V.
  double against_stored;  // The reference is given K and V as the cache stores them.
};
ErrorBounds GetErrorBounds(const LayerSpec& layer);

}  // namespace attnd
