// Random inputs for tests, benchmarks and the start-up self-test.
#pragma once

#include <random>
#include <vector>

#include "kernels/core/tensor.h"

namespace attnd {

// Returns unit Gaussian values, rounded to `type`.
inline Tensor MakeRandomTensor(DataType type, Shape shape, std::mt19937& random) {
  std::normal_distribution<float> gaussian;
  std::vector<float> values(shape.size());
  for (float& value : values) value = gaussian(random);
  return Tensor::FromFloats(type, shape, values);
}

}  // namespace attnd
