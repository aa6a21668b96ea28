// Reads the limits that a container places on this process.
#pragma once

#include <cstdint>
#include <filesystem>

namespace attnd {

struct CgroupLimits {
  int64_t memory_bytes = INT64_MAX;
  int64_t core_count = INT64_MAX;  // The CPU quota, rounded down.
};

// Returns the lowest limits of this process's cgroup and its ancestors, under cgroup v1 or v2.
// `root` is the directory that holds proc and sys.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& root);

}  // namespace attnd
