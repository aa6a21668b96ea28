// The assertion that the fuzzers use in place of GoogleTest's.
#pragma once

#include <cstdlib>
#include <iostream>

#include "absl/strings/string_view.h"

namespace attnd::fuzz {

// Aborts if `condition` is false, which libFuzzer reports as a crash.
inline void CheckInvariant(bool condition, const char* invariant, absl::string_view detail = "") {
  if (condition) return;
  std::cerr << "invariant violated: " << invariant << ": " << detail << '\n';
  std::abort();
}

}  // namespace attnd::fuzz
