#include "server/cache/capacity.h"

#include <algorithm>
#include <ranges>

namespace attnd {
namespace {

bool CanStorePages(const PagePool& pool, const CacheLayout& layout, int64_t page_count,
                   bool frees_window_pages) {
  int64_t budget_bytes =
      Min(pool.device().bytes, layout.quota->limit_bytes - layout.quota->used_bytes);
  PageCounts counts;
  for (const CacheLayout::Group& group : layout.groups) {
    const int64_t page_bytes = group.page_bytes;
    // A forward pass holds the page that it writes, and the window of the earliest query that a
    // rollback allows.
    const int64_t window_pages =
        1 + CeilDiv(group.window - 1 + layout.rollback_tokens, layout.page_tokens);
    const int64_t count = frees_window_pages ? Min(page_count, window_pages) : page_count;
    if (count > budget_bytes / page_bytes) return false;
    budget_bytes -= count * page_bytes;
    counts[page_bytes] += count;
    if (counts[page_bytes] > pool.device().GetMaxPageCount(page_bytes)) return false;
  }
  return pool.CanAllocate(counts);
}

int64_t FindMaxTokens(const PagePool& pool, const CacheLayout& layout, bool frees_window_pages) {
  const auto page_counts =
      std::views::iota(int64_t{1}, kMaxSequenceTokens / layout.page_tokens + 1);
  const auto first_too_large = std::ranges::partition_point(page_counts, [&](int64_t page_count) {
    return CanStorePages(pool, layout, page_count, frees_window_pages);
  });
  return static_cast<int64_t>(first_too_large - page_counts.begin()) * layout.page_tokens;
}

}  // namespace

int64_t CountFreeTokens(const PagePool& pool, const CacheLayout& layout) {
  return FindMaxTokens(pool, layout, /*frees_window_pages=*/false);
}

int64_t CountFreeContextTokens(const PagePool& pool, const CacheLayout& layout) {
  return FindMaxTokens(pool, layout, /*frees_window_pages=*/true);
}

}  // namespace attnd
