#include "server/cache/prefix_cache.h"

#include <algorithm>

namespace attnd {
namespace {

constexpr PageId kMissingPage = -1;

bool IsMissing(PageId page) { return page == kMissingPage; }

}  // namespace

void PrefixCache::PublishPages(const PagedSequence& sequence, const KeyTransforms& transforms,
                               BlockHashChain& chain) {
  if (chain.published_page_count() == chain.page_count()) return;
  const int64_t last_boundary =
      Min(chain.page_count(), sequence.GetMinLength() / layout_.page_tokens);
  for (int64_t boundary = chain.published_page_count() + 1; boundary <= last_boundary; ++boundary) {
    if (!chain.IsCacheableBoundary(boundary)) continue;
    AddEntry(sequence, transforms, chain, {chain.published_page_count(), boundary});
    chain.set_published_page_count(boundary);
  }
}

void PrefixCache::AddEntry(const PagedSequence& sequence, const KeyTransforms& transforms,
                           const BlockHashChain& chain, Range pages) {
  const Digest& digest = chain.GetDigest(pages.end);
  const std::vector<BlockTable>& tables = sequence.tables();
  Entry new_entry{digest, pages.begin, std::vector(pages.size() * tables.size(), kMissingPage),
                  chain.GetSpansBetween(pages.begin, pages.end), transforms};
  std::list<Entry>& variants = entries_[digest];
  const auto found = std::ranges::find(variants, transforms, &Entry::key_transforms);
  Entry& entry = found != variants.end() ? *found : variants.emplace_back(new_entry);
  // If the same token IDs were cached with different spans, the existing entry is kept.
  if (entry.first_page != new_entry.first_page || entry.spans != new_entry.spans) return;
  for (size_t slot = 0; slot < entry.pages.size(); ++slot) {
    const BlockTable& table = tables[slot % tables.size()];
    const int64_t page = pages.begin + static_cast<int64_t>(slot / tables.size());
    const int64_t index = page - table.first_page;
    // Skip a page that is already cached, has left the sliding window, or starts with padding.
    if (!IsMissing(entry.pages[slot]) || index < 0 ||
        page * layout_.page_tokens < table.first_token || pool_.IsCached(table.pages[index]))
      continue;
    entry.pages[slot] = table.pages[index];
    entry_by_page_[entry.pages[slot]] = &entry;
    pool_.MarkCached(entry.pages[slot], *this);
  }
  EraseIfEmpty(entry);
}

void PrefixCache::EraseIfEmpty(const Entry& entry) {
  if (!std::ranges::all_of(entry.pages, IsMissing)) return;
  const auto variants = entries_.find(entry.digest);
  variants->second.remove_if([address = &entry](const Entry& other) { return &other == address; });
  if (variants->second.empty()) entries_.erase(variants);
}

void PrefixCache::OnEvicted(PageId page) {
  Entry& entry = *entry_by_page_.extract(page).mapped();
  std::ranges::replace(entry.pages, page, kMissingPage);
  EraseIfEmpty(entry);
}

int64_t PrefixCache::GetFirstAttendedPage(size_t group, int64_t position) const {
  return Max(0, position + 1 - layout_.groups[group].window) / layout_.page_tokens;
}

PrefixCache::Hit PrefixCache::FindLongestPrefix(const BlockHashChain& chain, int64_t max_tokens,
                                                const KeyTransforms* required_transforms) const {
  const int64_t last_boundary = Min(chain.page_count(), max_tokens / layout_.page_tokens);
  if (required_transforms != nullptr)
    return FindWithTransforms(chain, last_boundary, *required_transforms);
  // Each set of key transforms is tried once, from the last boundary at which it is cached. Older
  // variants go first, so that later sequences converge on one. The first is usually the longest.
  Hit best_hit = FindWithTransforms(chain, /*last_boundary=*/0, {});
  std::vector<KeyTransforms> tried_transforms;
  for (int64_t boundary = last_boundary; boundary * layout_.page_tokens > best_hit.token_count;
       --boundary) {
    const auto variants = entries_.find(chain.GetDigest(boundary));
    if (variants == entries_.end()) continue;
    for (const Entry& entry : variants->second) {
      if (std::ranges::contains(tried_transforms, entry.key_transforms)) continue;
      tried_transforms.push_back(entry.key_transforms);
      Hit hit = FindWithTransforms(chain, boundary, entry.key_transforms);
      if (hit.token_count > best_hit.token_count) best_hit = std::move(hit);
      if (best_hit.token_count == boundary * layout_.page_tokens) break;
    }
  }
  return best_hit;
}

PrefixCache::Hit PrefixCache::FindWithTransforms(const BlockHashChain& chain, int64_t last_boundary,
                                                 const KeyTransforms& transforms) const {
  const size_t group_count = layout_.groups.size();
  // contiguous_begins[boundary, group] is the first page from which all pages up to `boundary` are
  // cached. A boundary is usable if those pages cover the window of every group.
  std::vector<const Entry*> entry_by_boundary(last_boundary + 1);
  std::vector<int64_t> contiguous_begins((last_boundary + 1) * group_count);
  int64_t best_boundary = 0;
  for (int64_t boundary = 1; boundary <= last_boundary; ++boundary) {
    const std::span<int64_t> begins(&contiguous_begins[boundary * group_count], group_count);
    std::ranges::fill(begins, boundary);
    const auto variants = entries_.find(chain.GetDigest(boundary));
    if (variants == entries_.end()) continue;
    const auto found = std::ranges::find(variants->second, transforms, &Entry::key_transforms);
    if (found == variants->second.end()) continue;
    const Entry& entry = *(entry_by_boundary[boundary] = &*found);
    std::copy_n(&contiguous_begins[entry.first_page * group_count], group_count, begins.begin());
    for (size_t slot = 0; slot < entry.pages.size(); ++slot) {
      if (IsMissing(entry.pages[slot]))
        begins[slot % group_count] =
            entry.first_page + static_cast<int64_t>(slot / group_count) + 1;
    }
    bool covers_all_windows = true;
    for (size_t group = 0; group < group_count; ++group)
      covers_all_windows &=
          begins[group] <= GetFirstAttendedPage(group, boundary * layout_.page_tokens);
    if (covers_all_windows) best_boundary = boundary;
  }

  // The tables start at the window of the earliest query that a rollback allows, or at the first
  // cached page after it. They are filled by following the entries back from `best_boundary`.
  Hit hit{.token_count = best_boundary * layout_.page_tokens, .key_transforms = transforms};
  for (size_t group = 0; group < group_count; ++group) {
    const int64_t first_page =
        Max(contiguous_begins[best_boundary * group_count + group],
            GetFirstAttendedPage(group, hit.token_count - layout_.rollback_tokens));
    hit.tables.push_back({first_page, std::vector<PageId>(best_boundary - first_page)});
  }
  for (const Entry* entry = entry_by_boundary[best_boundary]; entry != nullptr;
       entry = entry_by_boundary[entry->first_page]) {
    hit.spans.insert(hit.spans.end(), entry->spans.begin(), entry->spans.end());
    for (size_t slot = 0; slot < entry->pages.size(); ++slot) {
      BlockTable& table = hit.tables[slot % group_count];
      const int64_t index =
          entry->first_page + static_cast<int64_t>(slot / group_count) - table.first_page;
      if (index < 0) continue;
      table.pages[index] = entry->pages[slot];
      const int64_t bytes = layout_.groups[slot % group_count].page_bytes;
      hit.bytes += bytes;
      if (pool_.GetReferenceCount(entry->pages[slot]) == 0) hit.idle_bytes += bytes;
    }
  }
  return hit;
}

void PrefixCache::Hit::UpdateChain(BlockHashChain& chain) const {
  for (const Range& span : spans) chain.AddSpan(span);
  chain.set_published_page_count(token_count / chain.page_tokens());
}

void PrefixCache::EvictAll() {
  std::vector<PageId> pages;
  pages.reserve(entry_by_page_.size());
  for (const auto& [page, entry] : entry_by_page_) pages.push_back(page);
  for (const PageId page : pages) pool_.Evict(page);
}

}  // namespace attnd
