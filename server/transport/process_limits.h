// Keeps the process below its limits on file descriptors and address space. gRPC aborts when malloc
// fails, so the server rejects work while a reserve of address space is still free.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "common/net/unix_socket.h"

namespace attnd {

// Ignores SIGPIPE, raises the file descriptor limit and tunes malloc. Call it once, at start-up.
void ConfigureServerProcess();

// Returns whether `descriptor` is invalid or among the highest that RLIMIT_NOFILE allows. Client
// connections may not use those, so that health probes, metrics and the auth token file still work.
bool IsReservedDescriptor(const FileDescriptor& descriptor);

// Returns the bytes that RLIMIT_AS and RLIMIT_DATA still allow, or INT64_MAX if neither is set.
int64_t GetFreeAddressSpace();

// Adds `bytes` to the process's reserve of address space, for gRPC's buffers.
void ReserveAddressSpace(int64_t bytes);

// Returns RESOURCE_EXHAUSTED unless `bytes` can be mapped with the reserve left free.
absl::Status CheckAddressSpace(int64_t bytes);

// Returns whether a new thread's stack would leave the reserve free.
bool HasAddressSpaceForThread();

// Returns RESOURCE_EXHAUSTED unless a call's small allocations fit, either in new address space or
// in malloc's free lists.
absl::Status CheckHeapCanGrow();

}  // namespace attnd
