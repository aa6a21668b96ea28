// Reads back the values that a backend's cache holds, for the reference to use.
#pragma once

#include "kernels/reference/stored_kv.h"
#include "tests/support/backends.h"

namespace attnd::test {

// Returns K and V as the backend stores them, converted to f32. A shader's arithmetic can differ
// from the host's in the last bit, which occasionally changes a quantized code or scale, so
// Vulkan's quantized values are read from its pages.
KvTensors GetStoredKv(const BackendChoice& choice, const LayerSpec& layer, TensorView k,
                      TensorView v);

}  // namespace attnd::test
