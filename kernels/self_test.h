// The start-up self-test, which detects a faulty driver or kernel before the server accepts
// requests.
#pragma once

#include "kernels/core/backend.h"

namespace attnd {

// The self-test overwrites at most this many bytes at the start of the pool, even with the largest
// page size.
inline constexpr int64_t kSelfTestBytes = 256 << 10;

// Runs a prefill and a decode step in every cache type, and compares their outputs with the
// reference implementation. Returns INTERNAL if an error exceeds its bound.
absl::Status RunSelfTest(Backend& backend);

}  // namespace attnd
