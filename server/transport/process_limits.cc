#include "server/transport/process_limits.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <spanstream>

#include "common/flags/command_line.h"
#include "common/range.h"
#include "common/status.h"

namespace attnd {
namespace {

constexpr int64_t kReservedDescriptorCount = 32;
// This reserve covers the allocations that are too small to check. To add a 64 MiB heap to an
// arena, malloc temporarily maps 128 MiB.
constexpr int64_t kBaseReserveBytes = 128 << 20;

std::atomic<int64_t> reserved_address_bytes = kBaseReserveBytes;

int64_t GetSoftLimit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return INT64_MAX;
  return static_cast<int64_t>(limit.rlim_cur);
}

}  // namespace

void ConfigureServerProcess() {
  // A closed log pipe or socket must not kill the process, which would lose every sequence.
  (void)std::signal(SIGPIPE, SIG_IGN);
  RaiseDescriptorLimit();
  // These make malloc reuse message buffers. Faulting in new pages costs more than filling them.
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  // Each arena retains up to the trim threshold, and by default there are eight arenas per core.
  if (std::getenv("MALLOC_ARENA_MAX") == nullptr) mallopt(M_ARENA_MAX, 4);
}

// The kernel assigns the lowest free number, so a high one means that all below it are in use.
bool IsReservedDescriptor(const FileDescriptor& descriptor) {
  const int64_t limit = GetSoftLimit(RLIMIT_NOFILE);
  return descriptor.get() < 0 ||
         descriptor.get() >= limit - Min(kReservedDescriptorCount, limit / 4);
}

int64_t GetFreeAddressSpace() {
  // The file stays open, so that it can be read when no descriptor is free.
  static const int statm_fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  const int64_t total_limit = GetSoftLimit(RLIMIT_AS);
  const int64_t data_limit = GetSoftLimit(RLIMIT_DATA);
  if (total_limit == INT64_MAX && data_limit == INT64_MAX) return INT64_MAX;
  char text[256] = {};
  if (pread(statm_fd, text, sizeof text, 0) <= 0) return INT64_MAX;
  // The first field counts all mapped pages, and the sixth the private writable ones.
  int64_t page_counts[6] = {};
  std::ispanstream fields{std::span(text)};
  for (int64_t& page_count : page_counts) fields >> page_count;
  const int64_t page_bytes = sysconf(_SC_PAGESIZE);
  return Min(total_limit - page_counts[0] * page_bytes, data_limit - page_counts[5] * page_bytes);
}

void ReserveAddressSpace(int64_t bytes) { reserved_address_bytes += bytes; }

absl::Status CheckAddressSpace(int64_t bytes) {
  const int64_t usable_bytes = GetFreeAddressSpace() - reserved_address_bytes;
  if (bytes <= usable_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the server needs %d bytes of address space, and RLIMIT_AS or RLIMIT_DATA leaves it %d",
      bytes, Max(0, usable_bytes)));
}

bool HasAddressSpaceForThread() {
  pthread_attr_t attributes;
  size_t stack_bytes = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &stack_bytes);
  pthread_attr_destroy(&attributes);
  // Stacks must leave a second reserve free, or a burst of new threads would take the address space
  // that their own calls need.
  return CheckAddressSpace(static_cast<int64_t>(stack_bytes) + kBaseReserveBytes).ok();
}

absl::Status CheckHeapCanGrow() {
  // This is enough for a call that opens 4,096 sequences of a deep model.
  constexpr int64_t kGrowthBytes = 32 << 20;
  absl::Status status = CheckAddressSpace(kGrowthBytes);
  // mallinfo2 walks the free lists, so it is called only when address space is short.
  if (!status.ok() && mallinfo2().fordblks >= kGrowthBytes &&
      GetFreeAddressSpace() >= reserved_address_bytes - kBaseReserveBytes / 2) {
    return absl::OkStatus();
  }
  return status;
}

}  // namespace attnd
