// The properties of a call that the transport passes to the engine along with the request.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"

namespace attnd {

struct CallContext {
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  // Returns whether the client has cancelled the call. Any thread may poll it, but only once the
  // call has had to wait or has run a batch. It may be empty.
  std::function<bool()> is_cancelled;
  // A tenant can access only its own models and sequences. Without authentication this is empty.
  std::string tenant;
  // Whether this is a later chunk of a step. Admission control does not reject such a call, since
  // that would waste the earlier chunks.
  bool is_continuation = false;
  // Implements ReserveMemory. If it is empty, there is no limit.
  std::function<absl::Status(int64_t bytes)> reserve_memory;

  // Charges `bytes` to the server's request memory budget, or fails with QUEUE_FULL. Call it before
  // an allocation whose size depends on the request.
  absl::Status ReserveMemory(int64_t bytes) const {
    return reserve_memory ? reserve_memory(bytes) : absl::OkStatus();
  }
};

}  // namespace attnd
