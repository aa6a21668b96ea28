#include "server/cache/page_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace attnd {
namespace {

// Compaction copies about (page size) / (unallocated fraction of the extent) bytes, which is slow
// in a nearly full extent. Idle pages are therefore evicted instead, until 1/32 of the extent is
// unallocated. They may be in other extents, so eviction also stops at 1/16 of the whole pool.
constexpr int64_t kExtentSlackDivisor = 32;
constexpr int64_t kPoolSlackDivisor = 16;

struct ExtentAssignment {
  size_t extent;
  int64_t page_bytes;
  int64_t page_count;
};

// Distributes pages over extents that have `free_bytes`. The largest pages go first, into the
// emptiest extent until it is full. Returns nullopt if they do not fit.
std::optional<std::vector<ExtentAssignment>> AssignExtents(const PageCounts& counts,
                                                           std::vector<int64_t> free_bytes) {
  std::vector<ExtentAssignment> assignments;
  for (auto [page_bytes, remaining_count] : counts) {
    while (remaining_count > 0) {
      const auto emptiest_extent = std::ranges::max_element(free_bytes);
      if (emptiest_extent == free_bytes.end() || *emptiest_extent < page_bytes) return std::nullopt;
      const int64_t count = Min(remaining_count, *emptiest_extent / page_bytes);
      assignments.push_back(
          {static_cast<size_t>(emptiest_extent - free_bytes.begin()), page_bytes, count});
      *emptiest_extent -= count * page_bytes;
      remaining_count -= count;
    }
  }
  return assignments;
}

}  // namespace

PagePool::PagePool(int64_t bytes, int64_t extent_bytes)
    : capacity_(bytes), extent_bytes_(extent_bytes), device_{bytes, extent_bytes} {
  for (int64_t begin = 0; begin < bytes;) {
    const int64_t end = begin + Min(extent_bytes, bytes - begin);
    extents_.push_back({CompactingAllocator({begin, end})});
    begin = end;
  }
}

PagePool::Allocation PagePool::ReleaseAndAllocate(std::span<const PageId> released_pages,
                                                  std::span<const int64_t> page_sizes,
                                                  TenantQuota& quota) {
  if (page_sizes.empty()) {
    for (const PageId page : released_pages) ReleaseReference(page);
    return {};
  }
  // Check the quota and the free space as they will be after the releases, before any change.
  PageCounts counts;
  for (const int64_t bytes : page_sizes) ++counts[bytes];
  int64_t new_used_bytes = quota.used_bytes + std::reduce(page_sizes.begin(), page_sizes.end());
  std::vector<int64_t> available_bytes = GetFreeBytesByExtent(/*includes_idle=*/true);
  absl::flat_hash_map<PageId, int64_t> release_counts;
  for (const PageId page : released_pages) {
    const Page& state = pages_.at(page);
    if (++release_counts[page] < state.reference_count) continue;
    new_used_bytes -= state.bytes;
    available_bytes[GetExtentIndex(state)] += state.bytes;
  }
  if (new_used_bytes > quota.limit_bytes) return {AllocationError::kOverQuota};
  if (!AssignExtents(counts, std::move(available_bytes))) return {AllocationError::kFull};

  for (const PageId page : released_pages) ReleaseReference(page);
  // The loop ends: with every idle page evicted, this is the assignment that succeeded above.
  auto assignments = AssignExtents(counts, GetFreeBytesByExtent(/*includes_idle=*/false));
  while (!assignments) {
    EvictOldestIdlePage();
    assignments = AssignExtents(counts, GetFreeBytesByExtent(/*includes_idle=*/false));
  }

  // `indices` lists the elements of `page_sizes` in the order of the assignments.
  std::vector<size_t> indices(page_sizes.size());
  std::ranges::iota(indices, size_t{0});
  std::ranges::stable_sort(indices, std::greater(),
                           [&](size_t index) { return page_sizes[index]; });
  Allocation result{.pages = std::vector<PageId>(page_sizes.size())};
  auto next_index = indices.begin();
  for (const auto& [extent, page_bytes, page_count] : *assignments) {
    for (int64_t count = page_count; count > 0; --count) {
      result.pages[*next_index++] =
          AllocatePage(extents_[extent], page_bytes, count * page_bytes, quota);
    }
  }
  return result;
}

PageId PagePool::AllocatePage(Extent& extent, int64_t bytes, int64_t batch_bytes,
                              TenantQuota& quota) {
  const PageId page = next_page_id_++;
  std::vector<PageRelocation> relocations;
  std::optional<PageAddress> address = extent.allocator.TryAllocate(page, bytes, relocations);
  while (!address) {
    const bool has_slack =
        extent.allocator.free_bytes() >= extent.allocator.capacity() / kExtentSlackDivisor ||
        capacity_ - allocated_bytes_ >= capacity_ / kPoolSlackDivisor;
    if (has_slack || idle_pages_.empty()) {
      extent.allocator.Compact(batch_bytes, relocations);
    } else {
      // A failed attempt visits about `bytes` of pages, so that much is evicted per attempt.
      const int64_t target_bytes = allocated_bytes_ - bytes;
      while (!idle_pages_.empty() && allocated_bytes_ > target_bytes) EvictOldestIdlePage();
    }
    address = extent.allocator.TryAllocate(page, bytes, relocations);
  }
  for (const PageRelocation& relocation : relocations) {
    pages_.at(relocation.page).address = relocation.copy.destination;
    relocated_bytes_ += relocation.copy.bytes;
    if (listener_.on_relocate) listener_.on_relocate(relocation);
  }
  pages_[page] = {*address, bytes, 1, &quota};
  allocated_bytes_ += bytes;
  quota.used_bytes += bytes;
  ++quota.reference_count;
  ++total_reference_count_;
  return page;
}

void PagePool::AddReference(PageId page) {
  Page& state = pages_.at(page);
  ++total_reference_count_;
  ++state.quota->reference_count;
  if (state.reference_count++ > 0) return;
  idle_pages_.erase(state.idle_entry);
  AddIdleBytes(state, -state.bytes);
  state.quota->used_bytes += state.bytes;
}

void PagePool::ReleaseReference(PageId page) {
  Page& state = pages_.at(page);
  --total_reference_count_;
  --state.quota->reference_count;
  if (--state.reference_count > 0) return;
  state.quota->used_bytes -= state.bytes;
  if (state.eviction_listener == nullptr) return FreePage(page);
  state.idle_entry = idle_pages_.insert(idle_pages_.end(), page);
  AddIdleBytes(state, state.bytes);
}

void PagePool::Evict(PageId page) {
  Page& state = pages_.at(page);
  std::exchange(state.eviction_listener, nullptr)->OnEvicted(page);
  if (state.reference_count > 0) return;
  idle_pages_.erase(state.idle_entry);
  AddIdleBytes(state, -state.bytes);
  FreePage(page);
}

bool PagePool::CanAllocate(const PageCounts& counts) const {
  return AssignExtents(counts, GetFreeBytesByExtent(/*includes_idle=*/true)).has_value();
}

int64_t PagePool::CountAllocatablePages(int64_t page_bytes) const {
  int64_t count = 0;
  for (const int64_t extent_bytes : GetFreeBytesByExtent(/*includes_idle=*/true))
    count += extent_bytes / page_bytes;
  return count;
}

std::vector<int64_t> PagePool::GetFreeBytesByExtent(bool includes_idle) const {
  std::vector<int64_t> bytes;
  bytes.reserve(extents_.size());
  for (const Extent& extent : extents_)
    bytes.push_back(extent.allocator.free_bytes() + (includes_idle ? extent.idle_bytes : 0));
  return bytes;
}

void PagePool::EvictOldestIdlePage() {
  evicted_bytes_ += pages_.at(idle_pages_.front()).bytes;
  Evict(idle_pages_.front());
}

void PagePool::AddIdleBytes(const Page& page, int64_t bytes) {
  idle_bytes_ += bytes;
  extents_[GetExtentIndex(page)].idle_bytes += bytes;
}

void PagePool::FreePage(PageId page) {
  const Page state = pages_.extract(page).mapped();
  extents_[GetExtentIndex(state)].allocator.Free(state.address);
  allocated_bytes_ -= state.bytes;
  if (listener_.on_free) listener_.on_free(page);
}

}  // namespace attnd
