// A best-fit allocator of address ranges. It keeps only the bookkeeping, and owns no memory.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace attnd {

// Tracks the free intervals of [0, bytes). The range is divided into extents of `extent_bytes`,
// such as separate device buffers. Adjacent free intervals merge, but never across extents.
// Each operation takes O(log n) for n free intervals.
class IntervalAllocator {
 public:
  explicit IntervalAllocator(int64_t bytes, int64_t extent_bytes = INT64_MAX);

  // Returns the address of the smallest free interval that holds `bytes`. Ties go to the lowest.
  std::optional<int64_t> FindBestFit(int64_t bytes) const;
  // Marks [address, address + bytes) as used. It must lie within one free interval.
  void Allocate(int64_t address, int64_t bytes);
  // Marks [address, address + bytes) as free. It must be in use, and lie within one extent.
  void Free(int64_t address, int64_t bytes);

  int64_t free_bytes() const { return free_bytes_; }
  // Maps each free interval's address to its size.
  const std::map<int64_t, int64_t>& free_intervals() const { return sizes_by_address_; }
  // Holds each free interval's size and address.
  const std::set<std::pair<int64_t, int64_t>>& free_intervals_by_size() const {
    return intervals_by_size_;
  }

 private:
  using IntervalMap = std::map<int64_t, int64_t>;

  void AddInterval(int64_t address, int64_t bytes);
  void RemoveInterval(IntervalMap::iterator interval);

  const int64_t extent_bytes_;
  int64_t free_bytes_ = 0;
  IntervalMap sizes_by_address_;
  std::set<std::pair<int64_t, int64_t>> intervals_by_size_;
};

}  // namespace attnd
