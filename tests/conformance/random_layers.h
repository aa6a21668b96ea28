// Generators of random layers and tensors for seeded tests.
#pragma once

#include <random>

#include "kernels/core/layer.h"
#include "kernels/reference/random_tensor.h"
#include "tests/support/tensors.h"

namespace attnd::test {

// A random tensor that is not contiguous: each head is followed by three unused values.
struct StridedTensor {
  StridedTensor(DataType type, Shape shape, std::mt19937& random)
      : padded(MakeRandomTensor(type, {shape.tokens, shape.heads, shape.dim + 3}, random)),
        dim(shape.dim) {}

  TensorView view() const {
    TensorView unpadded = padded.view();
    unpadded.shape.dim = dim;
    return unpadded;
  }

  Tensor padded;
  int64_t dim;
};

// Returns true with probability 1 / denominator.
inline bool DrawOneIn(std::mt19937& random, int denominator) {
  return DrawInteger(random, 1, denominator) == 1;
}

// Enables each of chunked attention, softcap, ALiBi and sinks with probability 1/2.
inline void AddRandomVariants(Layer& layer, std::mt19937& random) {
  if (DrawInteger(random, 0, 1) == 0) layer.chunk = DrawChoice(random, {1, 5, 64, 100, 257});
  if (DrawInteger(random, 0, 1) == 0)
    layer.softcap = DrawChoice(random, {0.01F, 1.0F, 50.0F, 1e6F});
  if (DrawInteger(random, 0, 1) == 0) layer.alibi_slopes = AlibiSlopes(layer.q_heads);
  if (DrawInteger(random, 0, 1) == 0)
    layer.sinks = ToFloats(MakeRandomTensor(DataType::kF32, {1, 1, layer.q_heads}, random));
}

// Randomly makes the layer latent (v_from_k), gives V its own cache type, or leaves it unchanged.
inline void AddRandomStorage(Layer& layer, std::mt19937& random) {
  if (DrawOneIn(random, 2)) {
    layer.v_from_k = true;
    layer.v_dim =
        DrawChoice(random, {layer.qk_dim, CeilDiv(layer.qk_dim * 8, 9), CeilDiv(layer.qk_dim, 2)});
  } else if (DrawOneIn(random, 2)) {
    layer.v_type = kCacheTypes[DrawInteger(random, 0, std::ssize(kCacheTypes) - 1)];
  }
}

// Returns a small layer with a random combination of features.
inline Layer MakeRandomSmallLayer(std::mt19937& random) {
  Layer layer{.kv_heads = DrawChoice(random, {1, 2}),
              .qk_dim = DrawChoice(random, {16, 24, 40, 64, 80})};
  layer.q_heads = layer.kv_heads * DrawChoice(random, {1, 2, 3, 7});
  if (DrawOneIn(random, 2)) layer.window = DrawChoice(random, {2, 7, 33, 100});
  AddRandomVariants(layer, random);
  AddRandomStorage(layer, random);
  return layer;
}

}  // namespace attnd::test
