// How a backend configures cascade attention, which reads a shared prefix once for several
// sequences. See plan/cascade.h.
#pragma once

#include <cstdint>

namespace attnd {

struct CascadeOptions {
  int64_t page_tokens = 0;  // 0 disables cascade attention.
  // Whether the backend is batch-invariant. Every cascade level then ends at a segment boundary;
  // see plan/segments.h.
  bool is_batch_invariant = false;
  bool is_forced = false;  // For tests: also creates levels that are too short to save time.
};

}  // namespace attnd
