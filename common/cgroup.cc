#include "common/cgroup.h"

#include <algorithm>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace attnd {
namespace {

// Returns the directories of `cgroup` and its ancestors in the hierarchy mounted at `mount_point`.
// A container may mount only its own subtree, so leading components that are absent are dropped.
std::vector<std::filesystem::path> ListCgroupDirectories(const std::filesystem::path& mount_point,
                                                         const std::string& cgroup) {
  const std::vector<std::string> components = absl::StrSplit(cgroup, '/', absl::SkipEmpty());
  for (std::span rest(components);; rest = rest.subspan(1)) {
    std::vector<std::filesystem::path> directories = {mount_point};
    for (const std::string& component : rest) directories.push_back(directories.back() / component);
    if (std::error_code ignored; rest.empty() || is_directory(directories.back(), ignored))
      return directories;
  }
}

// A missing file sets no limit, and neither does "max" (v2) or a quota of -1 (v1).
void ApplyCgroupLimits(const std::filesystem::path& directory, CgroupLimits& limits) {
  for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
    if (int64_t bytes = 0; std::ifstream(directory / file) >> bytes)
      limits.memory_bytes = std::min(limits.memory_bytes, bytes);
  }
  // Version 1 also reports the limit of ancestors that a container cannot see.
  std::ifstream statistics(directory / "memory.stat");
  std::string key;
  for (int64_t value = 0; statistics >> key >> value;) {
    if (key == "hierarchical_memory_limit")
      limits.memory_bytes = std::min(limits.memory_bytes, value);
  }
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(directory / "cpu.max") >> quota >> period)) {
    std::ifstream(directory / "cpu.cfs_quota_us") >> quota;
    std::ifstream(directory / "cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) limits.core_count = std::min(limits.core_count, quota / period);
}

}  // namespace

CgroupLimits ReadCgroupLimits(const std::filesystem::path& root) {
  CgroupLimits limits;
  std::ifstream memberships(root / "proc/self/cgroup");
  // Each line is ID:CONTROLLERS:PATH. Version 2 names no controller, and has no subdirectory.
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    for (const absl::string_view controller : absl::StrSplit(fields[1], ',')) {
      if (!controller.empty() && controller != "memory" && controller != "cpu") continue;
      const auto mount_point = root / "sys/fs/cgroup" / std::string(controller);
      for (const auto& directory : ListCgroupDirectories(mount_point, fields[2]))
        ApplyCgroupLimits(directory, limits);
    }
  }
  return limits;
}

}  // namespace attnd
