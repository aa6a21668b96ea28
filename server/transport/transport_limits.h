// The configurable limits of the gRPC and shared-memory transports.
#pragma once

#include <cstdint>

namespace attnd {

// Bounds on the memory that calls can make the server hold. The defaults apply if memory is ample.
struct TransportLimits {
  int64_t queue_bytes = int64_t{1} << 30;           // Requests and outputs of all running calls.
  int64_t single_call_bytes = int64_t{3} << 29;     // The same for a call that runs alone.
  int64_t receive_buffer_bytes = int64_t{5} << 28;  // gRPC's own buffers.
  int64_t region_bytes = int64_t{1} << 30;          // One client's shared-memory region.
  int64_t total_region_bytes = int64_t{2} << 30;    // The used parts of all clients' regions.
  int64_t shm_connection_count = 1024;
};

}  // namespace attnd
