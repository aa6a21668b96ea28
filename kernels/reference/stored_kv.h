// A simple scalar implementation of what the cache stores for given K and V, including rotation and
// quantisation. Tests use it to separate quantisation error from kernel error.
#pragma once

#include <cstddef>

#include "kernels/core/layer.h"
#include "kernels/core/tensor.h"
#include "kernels/numerics/key_transform.h"

namespace attnd {

// K and V in f32. With v_from_k, V has a head dimension of 0.
struct KvTensors {
  Tensor k;
  Tensor v;
};

// These convert to and from the format of kernels/core/kv_serialization.h. `v` is ignored if the
// layer has v_from_k.
void SerializeKv(const LayerSpec& layer, const TensorView& k, const TensorView& v,
                 std::byte* serialized, KeyTransform key_transform = {});
KvTensors DeserializeKv(const LayerSpec& layer, const std::byte* serialized, int64_t token_count,
                        KeyTransform key_transform = {});

// Returns K and V as they would be read back from the layer's cache.
KvTensors RoundTripThroughCache(const LayerSpec& layer, const TensorView& k, const TensorView& v);

}  // namespace attnd
