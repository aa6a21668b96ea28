// Divides the host memory that the process may use between the KV cache and the transports.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "server/transport/transport_limits.h"

namespace attnd {

// The sizes that the user chose. An unset size is automatic: it takes its default, reduced as far
// as is necessary to fit in the available memory.
struct RequestedMemorySizes {
  std::optional<int64_t> host_tier_bytes = 0;  // 0 disables offloading to host memory.
  bool has_shared_memory = true;
  std::optional<int64_t> queue_bytes;
  std::optional<int64_t> region_bytes;
  std::optional<int64_t> total_region_bytes;
};

struct MemoryPlanInput {
  int64_t available_bytes = 0;
  int64_t cache_bytes = 0;       // The size of the backend's page pool.
  bool is_cache_on_host = true;  // False if that pool is in device memory.
  RequestedMemorySizes requested;
};

struct MemoryPlan {
  TransportLimits limits;
  int64_t host_tier_bytes = 0;
  int64_t total_bytes = 0;  // The most host memory that the server will use.
  int64_t available_bytes = 0;
};

// Returns INVALID_ARGUMENT, with the size of each component, if the requested sizes do not fit in
// `available_bytes`.
absl::StatusOr<MemoryPlan> PlanMemory(const MemoryPlanInput& input);

}  // namespace attnd
