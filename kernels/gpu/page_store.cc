#include "kernels/gpu/page_store.h"

#include <bit>

#include "absl/strings/str_format.h"
#include "common/status.h"

namespace attnd::gpu {

absl::StatusOr<PageStore> PageStore::Allocate(Device& device, int64_t bytes, int64_t extent_bytes) {
  absl::Status too_large_error = absl::ResourceExhaustedError(
      absl::StrFormat("a cache of %dMiB does not fit in the free memory of %s (%dMiB in total); "
                      "pass a smaller --cache_size",
                      bytes >> 20, device.name(), device.memory_bytes() >> 20));
  if (bytes > device.memory_bytes()) return too_large_error;
  PageStore store;
  store.extent_shift_ = std::countr_zero<uint64_t>(extent_bytes);
  for (int64_t offset = 0; offset < bytes; offset += extent_bytes) {
    auto extent = device.AllocateBuffer(Min(extent_bytes, bytes - offset), Buffer::Usage::kDevice);
    if (!extent.ok())
      return absl::IsResourceExhausted(extent.status()) ? too_large_error : extent.status();
    store.extents_.push_back(*std::move(extent));
  }
  return store;
}

}  // namespace attnd::gpu
