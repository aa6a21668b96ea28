// Builders of simple tensors, and random number helpers for seeded tests.
#pragma once

#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/core/tensor.h"

namespace attnd::test {

// Returns an f32 tensor in which every element of token t is values[t].
inline Tensor MakePerTokenTensor(const std::vector<float>& values, int64_t head_count = 1,
                                 int64_t dim = 64) {
  std::vector<float> elements;
  for (const float value : values) elements.insert(elements.end(), head_count * dim, value);
  return Tensor::FromFloats(DataType::kF32, {std::ssize(values), head_count, dim}, elements);
}

inline Tensor MakeFilledTensor(int64_t token_count, float value, int64_t head_count = 1,
                               int64_t dim = 64) {
  return MakePerTokenTensor(std::vector<float>(token_count, value), head_count, dim);
}

// Returns first, first + 1, ..., first + count - 1.
inline std::vector<float> MakeConsecutiveValues(int64_t first, int64_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), static_cast<float>(first));
  return values;
}

// Returns the first element of each row, where a row is one head of one token. The test fails
// unless all elements of a row are equal.
inline std::vector<float> GetRowValues(const TensorView& tensor) {
  const std::vector<float> elements = ToFloats(tensor);
  std::vector<float> row_values;
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    if (i % tensor.shape.dim == 0) row_values.push_back(elements[i]);
    if (elements[i] != row_values.back()) {
      ADD_FAILURE() << "element " << i << " is " << elements[i] << "; expected "
                    << row_values.back() << ", the first element of its row";
      break;
    }
  }
  return row_values;
}

// Returns whether this is the exhaustive run of `./run test --long`.
inline bool IsLongRun() { return std::getenv("ATTND_LONG_TESTS") != nullptr; }

// Returns the number of seeds to test. A short run uses about a fifth of `long_run_count`, or a
// fifteenth under a sanitizer.
inline int GetSeedCount(int long_run_count) {
#ifdef ATTND_SANITIZED
  constexpr int kDivisor = 15;
#else
  constexpr int kDivisor = 5;
#endif
  return IsLongRun() ? long_run_count : long_run_count / kDivisor + 1;
}

// Returns a uniformly distributed integer from `low` to `high`, inclusive.
inline int64_t DrawInteger(std::mt19937& random, int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(random);
}

// Returns a uniformly chosen element of `choices`, which must not be empty.
template <class T>
T DrawChoice(std::mt19937& random, std::initializer_list<T> choices) {
  return choices.begin()[DrawInteger(random, 0, std::ssize(choices) - 1)];
}

}  // namespace attnd::test
