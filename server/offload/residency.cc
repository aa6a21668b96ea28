#include "server/offload/residency.h"

#include <algorithm>

namespace attnd {
namespace {

// Eviction sorts all frames. To amortize that, it frees 1/32 of the device more than is needed.
constexpr int64_t kEvictionSlackDivisor = 32;

}  // namespace

Residency::Frame* Residency::FindFrame(PageId page) {
  const auto found = frames_.find(page);
  return found == frames_.end() ? nullptr : &found->second;
}

bool Residency::AllocateFrames(std::span<const Page> pages) {
  std::vector<PageAddress> addresses;
  ReserveAddresses(pages, addresses);
  return CommitFrames(pages, addresses);
}

bool Residency::EvictAndAllocateFrames(std::span<const Page> pages, int64_t protected_use) {
  int64_t missing_bytes = -device_allocator_.free_bytes();
  for (const Page& page : pages) missing_bytes += page.bytes;
  std::vector<std::pair<int64_t, PageId>> candidates;  // Each is a last use and a page.
  int64_t evictable_bytes = 0;
  for (const auto& [page, frame] : frames_) {
    if (frame.last_use >= protected_use) continue;
    candidates.emplace_back(frame.last_use, page);
    evictable_bytes += frame.bytes;
  }
  if (evictable_bytes < missing_bytes) return false;
  std::ranges::sort(candidates);

  // Free enough bytes, and then evict one page at a time while fragmentation prevents allocation.
  auto oldest = candidates.begin();
  const int64_t target_free_bytes =
      device_allocator_.free_bytes() + missing_bytes + device_.bytes / kEvictionSlackDivisor;
  while (device_allocator_.free_bytes() < target_free_bytes && oldest != candidates.end())
    EvictPage(oldest++->second);
  std::vector<PageAddress> addresses;
  while (!ReserveAddresses(pages, addresses) && oldest != candidates.end())
    EvictPage(oldest++->second);
  return CommitFrames(pages, addresses);
}

bool Residency::ReserveAddresses(std::span<const Page> pages, std::vector<PageAddress>& addresses) {
  for (const Page& page : pages.subspan(addresses.size())) {
    const std::optional<PageAddress> address = device_allocator_.FindBestFit(page.bytes);
    if (!address) return false;
    device_allocator_.Allocate(addresses.emplace_back(*address), page.bytes);
  }
  return true;
}

bool Residency::CommitFrames(std::span<const Page> pages,
                             const std::vector<PageAddress>& addresses) {
  const bool has_all_addresses = addresses.size() == pages.size();
  for (size_t index = 0; index < addresses.size(); ++index) {
    const auto [page, bytes] = pages[index];
    if (!has_all_addresses) {
      device_allocator_.Free(addresses[index], bytes);
    } else if (host_pages_.contains(page)) {
      frames_[page] = {
          addresses[index], bytes,
          EnqueueTransfer(PageTransfer::Kind::kToDevice, {page, addresses[index], bytes})};
    } else {
      // A new page needs no upload, but an earlier transfer may still be using its memory.
      frames_[page] = {addresses[index], bytes, free_memory_transfer_};
    }
  }
  return has_all_addresses;
}

std::optional<PageCopy> Residency::CopyPage(const PageCopy& copy,
                                            int64_t completed_transfer_count) {
  const Frame* const source = FindFrame(copy.source);
  if (source == nullptr) {
    // A source that is on neither tier has never been written, so there is nothing to copy.
    if (!host_pages_.contains(copy.source)) return std::nullopt;
    EnqueueTransfer(PageTransfer::Kind::kWithinHost, copy);
    MarkOnHost(copy.destination, copy.bytes);
    return std::nullopt;
  }
  const Frame source_frame = *source;  // AllocateFrames invalidates `source`.
  const bool are_transfers_complete =
      Max(source_frame.required_transfer, free_memory_transfer_) <= completed_transfer_count;
  if (are_transfers_complete && AllocateFrames({{{copy.destination, copy.bytes}}})) {
    Frame& destination_frame = frames_.at(copy.destination);
    destination_frame.is_dirty = true;
    destination_frame.last_use = source_frame.last_use;
    return PageCopy{source_frame.address, destination_frame.address, copy.bytes};
  }
  // The source's frame must not be written until this download has read it.
  frames_.at(copy.source).required_transfer = EnqueueTransfer(
      PageTransfer::Kind::kToHost, {source_frame.address, copy.destination, copy.bytes});
  MarkOnHost(copy.destination, copy.bytes);
  return std::nullopt;
}

void Residency::EvictAll() {
  std::vector<PageId> pages;
  pages.reserve(frames_.size());
  for (const auto& [page, frame] : frames_) pages.push_back(page);
  for (const PageId page : pages) EvictPage(page);
}

void Residency::OnPageFreed(PageId page) {
  if (const auto host_page = host_pages_.extract(page)) host_bytes_ -= host_page.mapped();
  if (frames_.contains(page)) FreeFrame(page);
}

void Residency::OnPageRelocated(const PageRelocation& relocation) {
  if (!host_pages_.contains(relocation.page)) return;
  enqueue_transfer_({PageTransfer::Kind::kWithinHost, relocation.copy});
  ++enqueued_transfer_count_;
}

void Residency::EvictPage(PageId page) {
  Frame& frame = frames_.at(page);
  if (frame.is_dirty) {
    frame.required_transfer =
        EnqueueTransfer(PageTransfer::Kind::kToHost, {frame.address, page, frame.bytes});
    MarkOnHost(page, frame.bytes);
  }
  FreeFrame(page);
}

void Residency::FreeFrame(PageId page) {
  const Frame frame = frames_.extract(page).mapped();
  device_allocator_.Free(frame.address, frame.bytes);
  free_memory_transfer_ = Max(free_memory_transfer_, frame.required_transfer);
  ++epoch_;
}

void Residency::MarkOnHost(PageId page, int64_t bytes) {
  if (host_pages_.emplace(page, bytes).second) host_bytes_ += bytes;
}

int64_t Residency::EnqueueTransfer(PageTransfer::Kind kind, PageCopy copy) {
  if (kind != PageTransfer::Kind::kToHost) copy.source = pool_.GetAddress(copy.source);
  if (kind != PageTransfer::Kind::kToDevice) copy.destination = pool_.GetAddress(copy.destination);
  enqueue_transfer_({kind, copy});
  return ++enqueued_transfer_count_;
}

}  // namespace attnd
