// The device memory of the KV cache's page pool.
#pragma once

#include <memory>
#include <vector>

#include "kernels/core/batch.h"
#include "kernels/gpu/device.h"

namespace attnd::gpu {

// Maps pool addresses to device buffers. The pool is split into extents, one buffer each, because
// devices limit the size of a buffer. No page may cross an extent boundary.
class PageStore {
 public:
  struct Location {
    const Buffer& buffer;
    int64_t offset;
  };

  // Allocates a pool of `bytes`. `extent_bytes` must be a power of two.
  static absl::StatusOr<PageStore> Allocate(Device& device, int64_t bytes, int64_t extent_bytes);

  // `address` must be within the pool.
  Location Locate(PageAddress address) const {
    return {*extents_[address >> extent_shift_], address & ((int64_t{1} << extent_shift_) - 1)};
  }
  // Returns the device address of the entry's layer in logical page `page_index` of its sequence.
  // The entry's block table must include that page.
  descriptor::Address GetLayerAddress(const BatchEntry& entry, int64_t page_index) const {
    const Location location = Locate(entry.pages[page_index - entry.first_page]);
    return location.buffer.address + location.offset + entry.layer_offset;
  }

 private:
  int extent_shift_ = 0;
  std::vector<std::unique_ptr<Buffer>> extents_;
};

}  // namespace attnd::gpu
