// Tracks which pages of a host-memory pool are resident on the device.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/interval_allocator.h"
#include "server/cache/paged_sequence.h"

namespace attnd {

// An asynchronous copy of one page. Transfers run in FIFO order, and are numbered from 1.
struct PageTransfer {
  enum class Kind : uint8_t { kToHost, kToDevice, kWithinHost };

  Kind kind;
  PageCopy copy;
};

// Maps resident pages to frames, which are their allocations in device memory, and decides which
// transfers are needed. It never touches page contents, and is not thread-safe.
//
// Every page has an address in the host pool, so eviction from the device never fails. Evicting a
// page that has not been written since it was uploaded needs no transfer.
class Residency {
 public:
  struct Page {
    PageId id;
    int64_t bytes;
  };
  struct Frame {
    PageAddress address;
    int64_t bytes;
    // The sequence number of the transfer that must complete before the frame is used.
    int64_t required_transfer;
    int64_t last_use = 0;   // A logical time for LRU eviction.
    bool is_dirty = false;  // Whether the frame has been written since it matched the host's copy.
  };

  // `enqueue_transfer` receives each transfer, with host and device addresses in its `copy`.
  Residency(const PagePool& pool, std::function<void(const PageTransfer&)> enqueue_transfer)
      : pool_(pool),
        device_(pool.device()),
        device_allocator_(device_.bytes, device_.extent_bytes),
        enqueue_transfer_(std::move(enqueue_transfer)) {}

  // Returns null if `page` is not resident. The pointer is valid until a frame is added or freed.
  Frame* FindFrame(PageId page);
  // A counter that changes whenever a frame is freed.
  int64_t epoch() const { return epoch_; }

  // Allocates frames from free device memory for all of `pages` or for none, and enqueues their
  // uploads. The pages must be distinct and not resident.
  bool AllocateFrames(std::span<const Page> pages);
  // Like AllocateFrames, but evicts frames whose `last_use` is below `protected_use`, oldest first.
  bool EvictAndAllocateFrames(std::span<const Page> pages, int64_t protected_use);
  void EvictAll();
  // Discards the frame and the host copy of a page that the pool has freed.
  void OnPageFreed(PageId page);
  // Moves the host copy, if there is one, of a page that the pool has relocated.
  void OnPageRelocated(const PageRelocation& relocation);

  // Fills a new page from another page; `copy` holds their IDs. If both can be resident now,
  // returns a copy between device addresses, which the caller must make at once. Otherwise it
  // enqueues a transfer to the new page's host address.
  std::optional<PageCopy> CopyPage(const PageCopy& copy, int64_t completed_transfer_count);

  int64_t device_bytes() const { return device_.bytes - device_allocator_.free_bytes(); }
  int64_t host_bytes() const { return host_bytes_; }

 private:
  // Returns the transfer's sequence number. In `copy`, the host side is a page ID and the device
  // side is an address.
  int64_t EnqueueTransfer(PageTransfer::Kind kind, PageCopy copy);
  void MarkOnHost(PageId page, int64_t bytes);
  // Writes the page back to the host if it is dirty, and frees its frame.
  void EvictPage(PageId page);
  void FreeFrame(PageId page);
  // Allocates device memory for pages[addresses.size()] and later pages, and appends the addresses.
  // Returns false at the first page that does not fit.
  bool ReserveAddresses(std::span<const Page> pages, std::vector<PageAddress>& addresses);
  // Creates the frames if every page has an address. Otherwise frees them and returns false.
  bool CommitFrames(std::span<const Page> pages, const std::vector<PageAddress>& addresses);

  const PagePool& pool_;
  const DeviceMemory device_;
  IntervalAllocator device_allocator_;
  const std::function<void(const PageTransfer&)> enqueue_transfer_;
  absl::flat_hash_map<PageId, Frame> frames_;
  // The size of each page that has a copy on the host. The copy is stale if the frame is dirty.
  absl::flat_hash_map<PageId, int64_t> host_pages_;
  int64_t host_bytes_ = 0;
  int64_t enqueued_transfer_count_ = 0;
  // The sequence number of the last transfer that reads or writes device memory that is now free.
  int64_t free_memory_transfer_ = 0;
  int64_t epoch_ = 0;
};

}  // namespace attnd
