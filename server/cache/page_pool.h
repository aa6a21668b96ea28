// The allocator of KV cache pages, with reference counts, tenant quotas and LRU eviction.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/cache/compacting_allocator.h"

namespace attnd {

// One tenant's use of the pool, and its limit.
struct TenantQuota {
  int64_t used_bytes = 0;  // The total size of the tenant's referenced pages.
  int64_t limit_bytes = INT64_MAX;
  int64_t reference_count = 0;  // The number of entries in the tenant's block tables.
};

// Implemented by a cache that indexes pages, which must learn when one of them is evicted.
class EvictionListener {
 public:
  virtual void OnEvicted(PageId page) = 0;

 protected:
  ~EvictionListener() = default;
};

// The size of the device memory, which must hold all of a step's pages at once. It is divided into
// extents of `extent_bytes`, and no page may cross an extent boundary.
struct DeviceMemory {
  int64_t bytes;
  int64_t extent_bytes;

  // Returns how many pages of `page_bytes` fit when the device is empty.
  int64_t GetMaxPageCount(int64_t page_bytes) const {
    return bytes / extent_bytes * (extent_bytes / page_bytes) + bytes % extent_bytes / page_bytes;
  }
};

// Maps a page size in bytes to a number of pages, the largest size first.
using PageCounts = std::map<int64_t, int64_t, std::greater<>>;

// Divides one byte budget into reference-counted pages of any size. It only tracks addresses; the
// backend or the host tier holds the bytes. It is not thread-safe.
//
// Pages are relocated within their extent when its free space is fragmented. Whether an allocation
// succeeds therefore depends only on each extent's free bytes, and is known before any change.
//
// A cached page with no references is idle. It counts as free, is charged to no quota, and is
// evicted in least recently used order when an allocation needs its space.
class PagePool {
 public:
  struct Listener {
    std::function<void(PageId)> on_free;
    // The page's bytes must be copied before its new address is used.
    std::function<void(const PageRelocation&)> on_relocate;
  };
  enum class AllocationError : uint8_t { kNone, kFull, kOverQuota };
  struct Allocation {
    AllocationError error = AllocationError::kNone;
    std::vector<PageId> pages;
  };

  explicit PagePool(int64_t bytes, int64_t extent_bytes = INT64_MAX);

  void set_listener(Listener listener) { listener_ = std::move(listener); }
  // Declares that the pool is in host memory, and that the smaller `device` holds a part of it.
  void set_device(DeviceMemory device) { device_ = device; }
  const DeviceMemory& device() const { return device_; }

  // Releases one reference to each of `released_pages`, and then allocates a page with one
  // reference for each of `page_sizes`. All of these pages belong to `quota`, which must outlive
  // them. On failure, nothing is released, allocated or evicted.
  Allocation ReleaseAndAllocate(std::span<const PageId> released_pages,
                                std::span<const int64_t> page_sizes, TenantQuota& quota);
  void AddReference(PageId page);
  // Releasing the last reference frees the page, or makes it idle if it is cached.
  void ReleaseReference(PageId page);

  // Makes `page` outlive its references. It must be referenced and not yet cached, and must not be
  // written again until it has been evicted.
  void MarkCached(PageId page, EvictionListener& listener) {
    pages_.at(page).eviction_listener = &listener;
  }
  bool IsCached(PageId page) const { return pages_.at(page).eviction_listener != nullptr; }
  // Unmarks `page`, which must be cached, and notifies its listener. Frees the page if it is idle.
  void Evict(PageId page);

  // The address is valid until the next ReleaseAndAllocate, which may relocate the page.
  PageAddress GetAddress(PageId page) const { return pages_.at(page).address; }
  int64_t GetReferenceCount(PageId page) const { return pages_.at(page).reference_count; }
  // Returns whether the pool has space for all of these pages. Quotas are ignored.
  bool CanAllocate(const PageCounts& counts) const;
  // Returns how many more pages of `page_bytes` the pool has space for. Quotas are ignored.
  int64_t CountAllocatablePages(int64_t page_bytes) const;

  int64_t capacity() const { return capacity_; }
  int64_t free_bytes() const { return capacity_ - allocated_bytes_ + idle_bytes_; }
  int64_t used_page_count() const { return std::ssize(pages_) - std::ssize(idle_pages_); }
  int64_t idle_bytes() const { return idle_bytes_; }
  int64_t total_reference_count() const { return total_reference_count_; }
  // The total bytes that allocations have evicted and relocated since construction.
  int64_t evicted_bytes() const { return evicted_bytes_; }
  int64_t relocated_bytes() const { return relocated_bytes_; }

 private:
  struct Page {
    PageAddress address;
    int64_t bytes;
    int64_t reference_count;
    TenantQuota* quota;
    EvictionListener* eviction_listener = nullptr;  // Null unless the page is cached.
    std::list<PageId>::iterator idle_entry;         // Points into idle_pages_ while it is idle.
  };
  struct Extent {
    CompactingAllocator allocator;
    int64_t idle_bytes = 0;
  };

  size_t GetExtentIndex(const Page& page) const { return page.address / extent_bytes_; }
  std::vector<int64_t> GetFreeBytesByExtent(bool includes_idle) const;
  // Allocates one page. `batch_bytes` is its size plus those of the pages that will follow it into
  // `extent`, which must have that many free bytes.
  PageId AllocatePage(Extent& extent, int64_t bytes, int64_t batch_bytes, TenantQuota& quota);
  void EvictOldestIdlePage();
  void AddIdleBytes(const Page& page, int64_t bytes);
  void FreePage(PageId page);

  const int64_t capacity_;
  const int64_t extent_bytes_;
  DeviceMemory device_;
  Listener listener_;
  std::vector<Extent> extents_;
  absl::flat_hash_map<PageId, Page> pages_;
  std::list<PageId> idle_pages_;  // In eviction order.
  PageId next_page_id_ = 0;
  int64_t allocated_bytes_ = 0;  // Includes idle pages.
  int64_t idle_bytes_ = 0;
  int64_t total_reference_count_ = 0;
  int64_t evicted_bytes_ = 0;
  int64_t relocated_bytes_ = 0;
};

}  // namespace attnd
