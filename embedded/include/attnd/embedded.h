// The embedded engine: a Client whose KV cache and kernels are in the calling process. Link the
// CMake target attnd::embedded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "attnd/client.h"

namespace attnd {

struct EmbeddedOptions {
  // The capacity of the KV cache. If it is unset, the capacity is half of the memory that the
  // process may use. Host memory is committed when it is first written.
  std::optional<int64_t> cache_bytes = int64_t{1} << 30;
  std::string backend = "auto";  // "auto", "cpu", "vulkan" or "reference".
  int threads = 0;               // 0 uses every core that is available to the process.
  std::string device;            // A Vulkan device's index, or part of its name.
  int64_t page_tokens = 0;       // A power of two, or 0 for the backend's default.
  // Makes outputs bitwise independent of batching and of `threads`.
  bool batch_invariant = false;
};

// Starts an engine, and returns its client. The engine runs until the client and every object that
// was created through it have been destroyed. Leases do not expire, and calls have no timeout. Once
// a call has returned, the engine does not access its tensors, whatever its status.
//
// Returns INVALID_ARGUMENT for invalid options or a cache that does not fit in memory, and the
// backend's error if it cannot start.
absl::StatusOr<Client> StartEngine(const EmbeddedOptions& options = {});

}  // namespace attnd
