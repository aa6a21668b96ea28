#include "server/cache/compacting_allocator.h"

#include <algorithm>
#include <ranges>

namespace attnd {
namespace {

// Evacuation is tried next to only this many gaps, so that its cost does not grow with the pool.
constexpr int kEvacuationCandidateCount = 16;

}  // namespace

CompactingAllocator::CompactingAllocator(Range addresses)
    : addresses_(addresses), free_intervals_(addresses.size()) {}

std::optional<PageAddress> CompactingAllocator::TryAllocate(
    PageId page, int64_t bytes, std::vector<PageRelocation>& relocations) {
  std::optional<int64_t> offset = free_intervals_.FindBestFit(bytes);
  if (!offset && EvacuateNearLargestGaps(bytes, relocations))
    offset = free_intervals_.FindBestFit(bytes);
  if (!offset) return std::nullopt;
  free_intervals_.Allocate(*offset, bytes);
  blocks_[*offset] = {page, bytes};
  return addresses_.begin + *offset;
}

void CompactingAllocator::Free(PageAddress address) {
  const int64_t offset = address - addresses_.begin;
  free_intervals_.Free(offset, blocks_.extract(offset).mapped().bytes);
}

bool CompactingAllocator::EvacuateNearLargestGaps(int64_t bytes,
                                                  std::vector<PageRelocation>& relocations) {
  if (free_intervals_.free_bytes() < bytes) return false;
  // The gaps are copied, because even a failed evacuation invalidates iterators into them.
  const auto largest_gaps = free_intervals_.free_intervals_by_size() | std::views::reverse |
                            std::views::take(kEvacuationCandidateCount) |
                            std::ranges::to<std::vector>();
  for (const auto& [gap_bytes, gap_offset] : largest_gaps) {
    for (const int64_t begin :
         {Min(gap_offset, addresses_.size() - bytes), Max(0, gap_offset + gap_bytes - bytes)}) {
      if (Evacuate({begin, begin + bytes}, relocations)) return true;
    }
  }
  return false;
}

bool CompactingAllocator::Evacuate(Range target_range, std::vector<PageRelocation>& relocations) {
  std::vector<Range> sources;
  std::vector<Range> inner_gaps;
  auto block = blocks_.lower_bound(target_range.begin);
  if (block != blocks_.begin() &&
      std::prev(block)->first + std::prev(block)->second.bytes > target_range.begin) {
    --block;
  }
  int64_t cursor = target_range.begin;
  for (; block != blocks_.end() && block->first < target_range.end; ++block) {
    if (cursor < block->first) inner_gaps.push_back({cursor, block->first});
    cursor = block->first + block->second.bytes;
    sources.push_back({block->first, cursor});
  }
  if (cursor < target_range.end) inner_gaps.push_back({cursor, target_range.end});

  // The gaps inside `target_range` are allocated temporarily, so that no page is relocated into it.
  for (const Range gap : inner_gaps) free_intervals_.Allocate(gap.begin, gap.size());
  std::ranges::stable_sort(sources, std::greater(), [](Range source) { return source.size(); });
  std::vector<Range> destinations;
  for (const Range source : sources) {
    const std::optional<int64_t> offset = free_intervals_.FindBestFit(source.size());
    if (!offset) break;
    free_intervals_.Allocate(*offset, source.size());
    destinations.push_back({*offset, *offset + source.size()});
  }
  for (const Range gap : inner_gaps) free_intervals_.Free(gap.begin, gap.size());
  for (const Range range : destinations) free_intervals_.Free(range.begin, range.size());
  if (destinations.size() < sources.size()) return false;
  for (const auto [source, destination] : std::views::zip(sources, destinations))
    MoveBlock(source.begin, destination.begin, relocations);
  return true;
}

void CompactingAllocator::Compact(int64_t bytes, std::vector<PageRelocation>& relocations) {
  // Find the run of gaps that has enough free bytes and the fewest allocated bytes between them.
  // `best_run` extends from the start of the first gap to the start of the last.
  Range best_run;
  int64_t best_cost = INT64_MAX;
  int64_t run_free_bytes = 0;
  auto first_gap = free_intervals_.free_intervals().begin();
  for (const auto& [gap_offset, gap_bytes] : free_intervals_.free_intervals()) {
    run_free_bytes += gap_bytes;
    while (run_free_bytes - first_gap->second >= bytes) run_free_bytes -= first_gap++->second;
    const int64_t cost = gap_offset + gap_bytes - first_gap->first - run_free_bytes;
    if (run_free_bytes < bytes || cost >= best_cost) continue;
    best_cost = cost;
    best_run = {first_gap->first, gap_offset};
  }
  int64_t cursor = best_run.begin;
  for (auto block = blocks_.lower_bound(cursor);
       block != blocks_.end() && block->first < best_run.end; block = blocks_.lower_bound(cursor)) {
    const int64_t block_bytes = block->second.bytes;
    MoveBlock(block->first, cursor, relocations);
    cursor += block_bytes;
  }
}

void CompactingAllocator::MoveBlock(int64_t source_offset, int64_t destination_offset,
                                    std::vector<PageRelocation>& relocations) {
  const Block block = blocks_.extract(source_offset).mapped();
  free_intervals_.Free(source_offset, block.bytes);
  free_intervals_.Allocate(destination_offset, block.bytes);
  blocks_[destination_offset] = block;
  relocations.push_back(
      {block.page,
       {addresses_.begin + source_offset, addresses_.begin + destination_offset, block.bytes}});
}

}  // namespace attnd
