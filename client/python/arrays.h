// Converts the DLPack tensors that Python passes to the client's tensor views.
//
// attnd/_arrays.py validates and exports each array. It guarantees host memory, a type of f32, f16,
// bf16 or bool, aligned values and a contiguous last axis. NumPy cannot export bf16, so uint16
// stands for it. A view is valid while its array exists.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <functional>
#include <optional>

#include "kernels/core/tensor.h"
#include "proto/api/steps.h"

namespace attnd {

// [tokens, heads, dim]
using InputArray = nanobind::ndarray<nanobind::ro, nanobind::ndim<3>>;
// [batch, tokens, heads, dim]
using BatchedInputArray = nanobind::ndarray<nanobind::ro, nanobind::ndim<4>>;
using WritableArray = nanobind::ndarray<>;

// The arrays that receive a call's results.
struct OutputArrays {
  // [tokens, heads, dim], or [batch, tokens, heads, dim] if one stride can cover the first two
  // axes.
  WritableArray out;
  std::optional<WritableArray> lse;  // Contiguous f32, with a value for each head in `out`.
  // The caller's array, if its layout prevents writing to it directly. `out` is then a staging
  // buffer. The shape is [batch, tokens, heads, dim], with any strides and alignment. A fifth axis
  // may hold the bytes of each value, for strides that are not multiples of the value size.
  std::optional<WritableArray> destination;
  bool is_destination_negated = false;  // Set for a PyTorch view that stores negated values.
};

TensorView MakeTensorView(const InputArray& array);
BatchedTensorView MakeBatchedTensorView(const BatchedInputArray& array);
StepOutput MakeStepOutput(const OutputArrays& arrays);

// Views an array that Python has not validated. Returns nullopt unless it is [tokens, heads, dim]
// in host memory, with a float type, a contiguous last axis and positive strides.
std::optional<MutableTensorView> TryMakeTensorView(const WritableArray& array);

// Returns a function that copies `arrays.out` to `arrays.destination`, or an empty function if
// there is no destination. The function owns no Python object, so any thread may call and destroy
// it without the GIL. The arrays must exist when it is called.
std::function<void()> MakeOutputCopier(const OutputArrays& arrays);

}  // namespace attnd
