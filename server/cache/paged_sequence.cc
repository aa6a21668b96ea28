#include "server/cache/paged_sequence.h"

#include <algorithm>
#include <utility>

namespace attnd {

// The change that AllocatePages plans for one block table.
struct PagedSequence::TableChange {
  BlockTable* table;
  int64_t page_bytes;
  int64_t freed_count;  // The number of pages to remove from the front.
  int64_t added_count;  // The number of pages to append.
  int64_t copied_page;  // The index in the sequence of a page to copy on write, or −1.

  // Takes the new pages from `next_page`, and advances it.
  void Apply(std::vector<PageId>::const_iterator& next_page, std::vector<PageCopy>& copies) const {
    if (copied_page >= 0) {
      PageId& page = table->pages[copied_page - table->first_page];
      copies.push_back({page, *next_page++, page_bytes});
      page = copies.back().destination;
    }
    table->pages.erase(table->pages.begin(), table->pages.begin() + freed_count);
    table->first_page += freed_count;
    table->pages.insert(table->pages.end(), next_page, next_page + added_count);
    next_page += added_count;
  }
};

PagedSequence::PagedSequence(PagePool& pool, const CacheLayout& layout)
    : pool_(pool), layout_(layout), lengths_(layout.layers.size()), tables_(layout.groups.size()) {}

PagedSequence::PagedSequence(PagedSequence* source)
    : pool_(source->pool_),
      layout_(source->layout_),
      lengths_(source->lengths_),
      pass_begin_(source->pass_end_),
      pass_end_(source->pass_end_) {
  // The source's pages become shared, so its last forward pass can no longer be rolled back.
  source->pass_begin_ = pass_end_;
  for (const BlockTable& table : source->tables_) {
    const int64_t used_page_count = CeilDiv(pass_end_, layout_.page_tokens) - table.first_page;
    tables_.push_back({table.first_page,
                       {table.pages.begin(), table.pages.begin() + used_page_count},
                       table.first_token});
    for (const PageId page : tables_.back().pages) pool_.AddReference(page);
  }
}

PagedSequence::PagedSequence(PagePool& pool, const CacheLayout& layout, int64_t length,
                             std::vector<BlockTable> tables)
    : pool_(pool),
      layout_(layout),
      lengths_(layout.layers.size(), length),
      tables_(std::move(tables)),
      pass_begin_(length),
      pass_end_(length) {
  for (const BlockTable& table : tables_) {
    for (const PageId page : table.pages) pool_.AddReference(page);
  }
}

PagedSequence::~PagedSequence() { ReleasePagesFrom(0); }

void PagedSequence::SkipToImportWindow(int64_t length, std::span<const int64_t> first_tokens) {
  std::vector<int64_t> first_token_by_group(tables_.size());
  for (size_t layer = 0; layer < first_tokens.size(); ++layer) {
    int64_t& first_token = first_token_by_group[layout_.layers[layer].group];
    first_token = Max(first_token, first_tokens[layer]);
  }
  for (size_t group = 0; group < tables_.size(); ++group) {
    const int64_t first_token = first_token_by_group[group];
    const int64_t first_needed =
        Max(first_token, length - layout_.rollback_tokens + 1 - layout_.groups[group].window);
    if (first_needed <= pass_end_) continue;
    for (const PageId page : tables_[group].pages) pool_.ReleaseReference(page);
    tables_[group] = {first_needed / layout_.page_tokens, {}, first_token};
  }
  for (int64_t layer = 0; layer < std::ssize(lengths_); ++layer)
    AdvanceLayer(layer, GetBlockTable(layer).first_page * layout_.page_tokens);
}

PagedSequence::AllocationResult PagedSequence::AllocatePages(std::span<const PageRequest> requests,
                                                             Purpose purpose) {
  if (requests.empty()) return {};
  PagePool& pool = requests[0].sequence->pool_;
  AllocationResult result;
  std::vector<TableChange> changes;
  std::vector<PageId> freed_pages;
  // This counts the planned copies of each shared page. If all the sequences that share a page are
  // in `requests`, the last one keeps the page instead of copying it.
  absl::flat_hash_map<PageId, int64_t> copy_counts;
  int64_t remaining_bytes = pool.capacity();
  for (int64_t index = 0; index < std::ssize(requests); ++index) {
    PagedSequence& sequence = *requests[index].sequence;
    const int64_t page_tokens = sequence.layout_.page_tokens;
    bool needs_pages = false;
    for (size_t group = 0; group < sequence.tables_.size(); ++group) {
      BlockTable& table = sequence.tables_[group];
      const Range new_range =
          sequence.GetPageRangeAfterAllocation(group, requests[index].end, purpose);
      TableChange change{&table, sequence.layout_.groups[group].page_bytes,
                         new_range.begin - table.first_page, new_range.end - table.end_page(), -1};
      // A partly filled last page will be written, so it is copied if it is cached or shared.
      if (sequence.pass_end_ % page_tokens != 0 &&
          sequence.pass_end_ / page_tokens >= table.first_page) {
        const int64_t last_page = sequence.pass_end_ / page_tokens;
        const PageId page = table.pages[last_page - table.first_page];
        const int64_t other_reference_count = pool.GetReferenceCount(page) - 1;
        if (pool.IsCached(page) ||
            (other_reference_count > 0 && copy_counts[page]++ < other_reference_count))
          change.copied_page = last_page;
      }
      const bool needs_new_page = change.added_count > 0 || change.copied_page >= 0;
      if (needs_new_page || change.freed_count > 0) changes.push_back(change);
      freed_pages.insert(freed_pages.end(), table.pages.begin(),
                         table.pages.begin() + change.freed_count);
      remaining_bytes =
          std::max<int64_t>(-1, remaining_bytes - change.added_count * change.page_bytes);
      needs_pages |= needs_new_page;
    }
    if (needs_pages) result.failed_requests.push_back(index);
  }
  // `failed_requests` is cleared below if the allocation succeeds. Failing early for more than the
  // pool's capacity also bounds the length of `page_sizes`.
  if (remaining_bytes < 0) return result;

  std::vector<int64_t> page_sizes;
  for (const TableChange& change : changes) {
    page_sizes.insert(page_sizes.end(), change.added_count + (change.copied_page >= 0 ? 1 : 0),
                      change.page_bytes);
  }
  const auto [error, pages] =
      pool.ReleaseAndAllocate(freed_pages, page_sizes, *requests[0].sequence->layout_.quota);
  result.is_over_quota = error == PagePool::AllocationError::kOverQuota;
  if (error != PagePool::AllocationError::kNone) return result;
  result.failed_requests.clear();

  auto next_page = pages.begin();
  for (const TableChange& change : changes) change.Apply(next_page, result.copies);
  for (const auto& [sequence, end] : requests) {
    if (purpose == Purpose::kForwardPass) {
      sequence->pass_begin_ = sequence->GetMinLength();
      sequence->pass_end_ = end;
    } else {
      sequence->reserved_end_ = std::max(sequence->reserved_end_, end);
    }
  }
  return result;
}

void PagedSequence::FreeWindowPages(int64_t position) {
  if (is_mid_pass()) return;
  for (size_t group = 0; group < tables_.size(); ++group) {
    BlockTable& table = tables_[group];
    const int64_t earliest_key =
        position - layout_.rollback_tokens + 1 - layout_.groups[group].window;
    const int64_t first_page = earliest_key >= pass_end_ ? CeilDiv(pass_end_, layout_.page_tokens)
                                                         : earliest_key / layout_.page_tokens;
    if (first_page <= table.first_page) continue;
    const auto freed_pages = std::span(table.pages).first(first_page - table.first_page);
    for (const PageId page : freed_pages) pool_.ReleaseReference(page);
    table.pages.erase(table.pages.begin(), table.pages.begin() + std::ssize(freed_pages));
    table.first_page = first_page;
    // The last forward pass may have lost pages, so it can no longer be rolled back.
    pass_begin_ = pass_end_;
  }
}

Range PagedSequence::GetPageRangeAfterAllocation(size_t group, int64_t end, Purpose purpose) const {
  const BlockTable& table = tables_[group];
  Range pages{table.first_page, std::max(table.end_page(), CeilDiv(end, layout_.page_tokens))};
  if (purpose == Purpose::kForwardPass) {
    const int64_t earliest_query = GetMinLength() - layout_.rollback_tokens;
    const int64_t earliest_key = earliest_query + 1 - layout_.groups[group].window;
    pages.begin = std::max(pages.begin, earliest_key / layout_.page_tokens);
  }
  return pages;
}

int64_t PagedSequence::CountBytesAfterAllocation(int64_t end, Purpose purpose) const {
  int64_t bytes = 0;
  for (size_t group = 0; group < tables_.size(); ++group) {
    int64_t group_bytes = 0;
    if (__builtin_mul_overflow(GetPageRangeAfterAllocation(group, end, purpose).size(),
                               layout_.groups[group].page_bytes, &group_bytes) ||
        __builtin_add_overflow(bytes, group_bytes, &bytes)) {
      return INT64_MAX;
    }
  }
  return bytes;
}

bool PagedSequence::FitsOnEmptyDevice(int64_t end, Purpose purpose) const {
  for (size_t group = 0; group < tables_.size(); ++group) {
    const int64_t max_page_count = pool_.device().GetMaxPageCount(layout_.groups[group].page_bytes);
    if (GetPageRangeAfterAllocation(group, end, purpose).size() > max_page_count) return false;
  }
  return CountBytesAfterAllocation(end, purpose) <= pool_.device().bytes;
}

void PagedSequence::RollBackPass(int64_t end) {
  pass_end_ = end;
  ReleasePagesFrom(CeilDiv(std::max(pass_end_, reserved_end_), layout_.page_tokens));
}

void PagedSequence::Truncate(int64_t length) {
  pass_begin_ = std::min(pass_begin_, length);
  reserved_end_ = 0;
  TruncatePass(length);
}

void PagedSequence::TruncatePass(int64_t length) {
  for (int64_t& layer_length : lengths_) layer_length = std::min(layer_length, length);
  RollBackPass(std::ranges::max(lengths_));
}

PagedSequence::AllocationResult PagedSequence::MakeWritableFrom(int64_t position) {
  std::vector<PageId*> shared_entries;
  std::vector<int64_t> page_sizes;
  std::vector<PageId> cached_pages;
  for (size_t group = 0; position < pass_end_ && group < tables_.size(); ++group) {
    BlockTable& table = tables_[group];
    for (PageId& page : std::span(table.pages)
                            .subspan(Max(0, position / layout_.page_tokens - table.first_page))) {
      if (pool_.GetReferenceCount(page) > 1) {
        shared_entries.push_back(&page);
        page_sizes.push_back(layout_.groups[group].page_bytes);
      } else if (pool_.IsCached(page)) {
        cached_pages.push_back(page);
      }
    }
  }
  const auto [error, new_pages] = pool_.ReleaseAndAllocate({}, page_sizes, *layout_.quota);
  if (error != PagePool::AllocationError::kNone)
    return {.failed_requests = {0},
            .is_over_quota = error == PagePool::AllocationError::kOverQuota};
  for (const PageId page : cached_pages) pool_.Evict(page);
  AllocationResult result;
  for (size_t index = 0; index < new_pages.size(); ++index) {
    result.copies.push_back({std::exchange(*shared_entries[index], new_pages[index]),
                             new_pages[index], page_sizes[index]});
  }
  return result;
}

void PagedSequence::TruncateLayer(int64_t layer, int64_t length) {
  lengths_[layer] = std::min(lengths_[layer], length);
  RollBackPass(std::ranges::max(lengths_));
}

// Releases the last page of each table in turn, so that a cached prefix is evicted from its end.
void PagedSequence::ReleasePagesFrom(int64_t first_page) {
  for (bool has_released = true; std::exchange(has_released, false);) {
    for (BlockTable& table : tables_) {
      if (table.pages.empty() || table.end_page() <= first_page) continue;
      pool_.ReleaseReference(table.pages.back());
      table.pages.pop_back();
      has_released = true;
    }
  }
}

int64_t PagedSequence::GetMinLength() const { return std::ranges::min(lengths_); }

int64_t PagedSequence::min_truncate() const {
  int64_t length = 0;
  for (size_t group = 0; group < tables_.size(); ++group) {
    const int64_t first_stored = GetFirstStoredPosition(tables_[group]);
    // The next query, at position `length`, attends to window − 1 earlier keys.
    if (first_stored > 0)
      length = std::max(length, first_stored + layout_.groups[group].window - 1);
  }
  return length;
}

int64_t PagedSequence::CountTableEntries() const {
  int64_t entry_count = 0;
  for (const BlockTable& table : tables_) entry_count += std::ssize(table.pages);
  return entry_count;
}

}  // namespace attnd
