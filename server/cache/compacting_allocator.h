// An address allocator that defragments by relocating pages.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "common/interval_allocator.h"
#include "kernels/core/backend.h"

namespace attnd {

// Identifies a page independently of its address. IDs are non-negative and never reused.
using PageId = int64_t;

// Relocations must be copied in order. A destination may overlap its own source, in which case it
// has the lower address.
struct PageRelocation {
  PageId page;
  PageCopy copy;
};

// Allocates pages of any size in one contiguous address range, and relocates them to coalesce the
// gaps (free intervals) between them. It only computes addresses; the caller copies the bytes.
class CompactingAllocator {
 public:
  explicit CompactingAllocator(Range addresses);

  // Allocates from the smallest gap that fits. If there is none, it creates one by relocating
  // smaller pages into other gaps, which copies less than 3 × `bytes`. On failure it changes
  // nothing.
  std::optional<PageAddress> TryAllocate(PageId page, int64_t bytes,
                                         std::vector<PageRelocation>& relocations);
  // Creates a gap of at least `bytes`, which must be at most free_bytes(). It moves down the
  // shortest run of pages whose gaps add up to that size. The search is linear in the gap count.
  void Compact(int64_t bytes, std::vector<PageRelocation>& relocations);
  void Free(PageAddress address);

  int64_t capacity() const { return addresses_.size(); }
  int64_t free_bytes() const { return free_intervals_.free_bytes(); }

 private:
  struct Block {
    PageId page;
    int64_t bytes;
  };

  bool EvacuateNearLargestGaps(int64_t bytes, std::vector<PageRelocation>& relocations);
  // Relocates every page that overlaps `target_range` to a gap outside it, or changes nothing.
  bool Evacuate(Range target_range, std::vector<PageRelocation>& relocations);
  void MoveBlock(int64_t source_offset, int64_t destination_offset,
                 std::vector<PageRelocation>& relocations);

  const Range addresses_;
  // The next two members use offsets from addresses_.begin.
  IntervalAllocator free_intervals_;
  std::map<int64_t, Block> blocks_;
};

}  // namespace attnd
