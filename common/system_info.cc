#include "common/system_info.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "common/cgroup.h"

namespace attnd {
namespace {

// Returns the rest of the first line in `file` that starts with `prefix`.
std::string FindLineValue(const char* file, const std::string& prefix) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
  return "";
}

}  // namespace

int GetAvailableCoreCount() {
  cpu_set_t mask;
  const int64_t affinity_cores = sched_getaffinity(0, sizeof mask, &mask) == 0
                                     ? CPU_COUNT(&mask)
                                     : sysconf(_SC_NPROCESSORS_ONLN);
  const int64_t cores = std::min(affinity_cores, ReadCgroupLimits("/").core_count);
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t GetAvailableMemoryBytes() {
  return std::min<int64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                           ReadCgroupLimits("/").memory_bytes);
}

std::string GetProcessorName() {
  const std::string name = FindLineValue("/proc/cpuinfo", "model name\t: ");
  return name.empty() ? "CPU" : name;
}

void MunmapDeleter::operator()(std::byte* memory) const { munmap(memory, bytes); }

absl::StatusOr<HostMemory> MapHostMemory(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", bytes, " bytes"));
  }
  madvise(memory, bytes, MADV_HUGEPAGE);
  return HostMemory(static_cast<std::byte*>(memory), MunmapDeleter{static_cast<size_t>(bytes)});
}

}  // namespace attnd
