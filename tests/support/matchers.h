// GoogleTest assertions for statuses and floating-point results.
#pragma once

#include <cmath>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace attnd::test {

inline absl::Status ExtractStatus(const absl::Status& status) { return status; }
template <class T>
absl::Status ExtractStatus(const absl::StatusOr<T>& result) {
  return result.status();
}

// Returns the value of a call that must succeed. On an error it throws an exception, which
// GoogleTest reports as the test's failure.
inline void ValueOrDie(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <class T>
T ValueOrDie(absl::StatusOr<T> result) {
  ValueOrDie(result.status());
  return *std::move(result);
}

// Succeeds if `result`, a Status or a StatusOr, has `expected_code` and its message contains
// `expected_text`.
template <class Result>
testing::AssertionResult FailsWith(const Result& result, absl::StatusCode expected_code,
                                   const std::string& expected_text = "") {
  const absl::Status status = ExtractStatus(result);
  if (status.code() == expected_code && std::string(status.message()).contains(expected_text)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << status.code() << ": " << status.message();
}

// Matches a vector whose elements are each within the relative `tolerance` of those of `expected`.
inline testing::Matcher<const std::vector<float>&> ElementsNear(const std::vector<float>& expected,
                                                                float tolerance = 1e-3F) {
  std::vector<testing::Matcher<float>> element_matchers;
  element_matchers.reserve(expected.size());
  for (const float value : expected) {
    element_matchers.push_back(std::isinf(value)
                                   ? testing::FloatEq(value)
                                   : testing::FloatNear(value, tolerance * std::abs(value)));
  }
  return testing::ElementsAreArray(element_matchers);
}

}  // namespace attnd::test
