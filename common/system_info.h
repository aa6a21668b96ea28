// Queries the cores and memory that this process may use, and maps host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace attnd {

// Returns the number of cores in the affinity mask, or the cgroup's CPU quota if that is less.
int GetAvailableCoreCount();

// Returns the bytes of physical memory, or the cgroup's limit if that is less.
int64_t GetAvailableMemoryBytes();

std::string GetProcessorName();

struct MunmapDeleter {
  size_t bytes = 0;
  void operator()(std::byte* memory) const;
};
using HostMemory = std::unique_ptr<std::byte, MunmapDeleter>;

// Maps zeroed memory, with transparent huge pages if possible. Memory is committed when it is first
// written.
absl::StatusOr<HostMemory> MapHostMemory(int64_t bytes);

}  // namespace attnd
