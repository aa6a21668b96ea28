#include "server/memory_plan.h"

#include <utility>

#include "common/range.h"
#include "common/status.h"
#include "proto/api/limits.h"

namespace attnd {
namespace {

// An allowance for the executable, its threads, calls under 64 KiB, and malloc's free lists.
constexpr int64_t kProgramBytes = 512 << 20;
// A shared-memory connection has a 512 KiB message buffer, a copy of one request, and a thread.
constexpr int64_t kShmConnectionBytes = 1 << 20;
// Block tables, token IDs and the prefix index take about 400 bytes for a page of 32 KiB or more.
constexpr int64_t kCacheBytesPerMetadataByte = 64;
// The smallest limits are 1/32 of the defaults, which still admits requests of 8 MiB.
constexpr int64_t kMaxLimitDivisor = 32;
constexpr int64_t kMaxSizeBytes = int64_t{1} << 56;  // Keeps the sums from overflowing.

// Returns the requested limits, and the defaults divided by `divisor` for the automatic ones.
TransportLimits ScaleLimits(const RequestedMemorySizes& requested, int64_t divisor) {
  const TransportLimits defaults;
  const int64_t message_bytes = kMaxMessageBytes / divisor;
  TransportLimits limits;
  limits.queue_bytes = requested.queue_bytes.value_or(defaults.queue_bytes / divisor);
  limits.single_call_bytes = Max(limits.queue_bytes / 2 * 3, defaults.single_call_bytes / divisor);
  limits.receive_buffer_bytes = Max(limits.queue_bytes, message_bytes) + message_bytes;
  const int64_t total_region_bytes =
      requested.total_region_bytes.value_or(defaults.total_region_bytes / divisor);
  limits.region_bytes = requested.region_bytes.value_or(
      Min(defaults.region_bytes / divisor, Max(total_region_bytes, 1 << 20)));
  limits.total_region_bytes = Max(total_region_bytes, limits.region_bytes);
  limits.shm_connection_count = defaults.shm_connection_count / divisor;
  return limits;
}

struct MemoryBreakdown {
  int64_t cache_bytes;
  int64_t program_bytes;
  int64_t call_bytes;
  int64_t shared_bytes;

  int64_t total_bytes() const { return cache_bytes + program_bytes + call_bytes + shared_bytes; }
};

MemoryBreakdown EstimateHostMemory(const MemoryPlanInput& input, const TransportLimits& limits,
                                   int64_t host_tier_bytes) {
  return {.cache_bytes = (input.is_cache_on_host ? input.cache_bytes : 0) + host_tier_bytes,
          .program_bytes =
              kProgramBytes + Max(input.cache_bytes, host_tier_bytes) / kCacheBytesPerMetadataByte,
          .call_bytes = limits.single_call_bytes + limits.receive_buffer_bytes,
          .shared_bytes =
              input.requested.has_shared_memory
                  ? limits.total_region_bytes + limits.shm_connection_count * kShmConnectionBytes
                  : 0};
}

// The automatic host tier is four times the device's pool. It takes at most half of the memory, and
// leaves enough for the smallest transport limits. Returns 0 if it would not exceed the pool.
int64_t ChooseHostTierBytes(const MemoryPlanInput& input) {
  if (input.is_cache_on_host) return 0;
  const int64_t upper_bound = Min(4 * input.cache_bytes, input.available_bytes / 2);
  const MemoryBreakdown usage =
      EstimateHostMemory(input, ScaleLimits(input.requested, kMaxLimitDivisor), upper_bound);
  const int64_t bytes = upper_bound - Max(0, usage.total_bytes() - input.available_bytes);
  return bytes > input.cache_bytes ? bytes : 0;
}

}  // namespace

absl::StatusOr<MemoryPlan> PlanMemory(const MemoryPlanInput& input) {
  const RequestedMemorySizes& requested = input.requested;
  for (const auto& [flag, bytes] :
       {std::pair("host_cache_size", requested.host_tier_bytes),
        std::pair("queue_size", requested.queue_bytes),
        std::pair("shared_memory_size", requested.region_bytes),
        std::pair("shared_memory_total", requested.total_region_bytes)}) {
    ATTND_RETURN_IF_ERROR(CheckRange(flag, bytes.value_or(0), 0, kMaxSizeBytes));
  }
  const int64_t host_tier_bytes = requested.host_tier_bytes.value_or(ChooseHostTierBytes(input));
  if (host_tier_bytes > 0 && host_tier_bytes <= input.cache_bytes) {
    return InvalidArgumentError(
        "host_cache_size is %dMiB; expected more than cache_size, %dMiB, since it holds every page",
        host_tier_bytes >> 20, input.cache_bytes >> 20);
  }
  for (int64_t divisor = 1;; divisor *= 2) {
    const TransportLimits limits = ScaleLimits(requested, divisor);
    const MemoryBreakdown usage = EstimateHostMemory(input, limits, host_tier_bytes);
    if (usage.total_bytes() <= input.available_bytes)
      return MemoryPlan{limits, host_tier_bytes, usage.total_bytes(), input.available_bytes};
    if (divisor < kMaxLimitDivisor) continue;
    return InvalidArgumentError(
        "the server needs %dMiB, but this process may use only %dMiB: %dMiB for --cache_size and "
        "--host_cache_size, %dMiB for calls (--queue_size), %dMiB for shared memory "
        "(--shared_memory_total), and %dMiB for the program and the cache's metadata",
        usage.total_bytes() >> 20, input.available_bytes >> 20, usage.cache_bytes >> 20,
        usage.call_bytes >> 20, usage.shared_bytes >> 20, usage.program_bytes >> 20);
  }
}

}  // namespace attnd
