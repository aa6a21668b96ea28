// The block tables and per-layer lengths of one sequence.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/backend.h"
#include "server/cache/cache_layout.h"
#include "server/cache/page_pool.h"

namespace attnd {

// The pages of one layer group. pages[i] holds the tokens from (first_page + i) × page_tokens on.
struct BlockTable {
  int64_t first_page = 0;  // The sliding window has freed all earlier pages.
  std::vector<PageId> pages;
  // In an imported sequence, the positions below this one only pad the first page.
  int64_t first_token = 0;

  int64_t end_page() const { return first_page + std::ssize(pages); }
  bool operator==(const BlockTable&) const = default;
};

// Tracks one sequence's pages and the number of tokens in each layer. It never touches K and V.
//
// A forward pass appends the tokens [pass_begin, pass_end) to one layer after another. Invariants:
//  - pass_begin ≤ every layer's length ≤ pass_end.
//  - Every block table ends with the page that covers max(pass_end, reserved_end).
//  - While any layer is shorter than pass_end, the pages that it will write are neither shared nor
//    cached. A forward pass that has begun therefore needs no more memory.
class PagedSequence {
 public:
  // Asks for writable pages that cover the positions of `sequence` up to `end`.
  struct PageRequest {
    PagedSequence* sequence;
    int64_t end;
  };
  enum class Purpose : uint8_t { kForwardPass, kReservation };
  struct AllocationResult {
    // The indices of the requests that got no pages. If there are any, nothing has changed.
    std::vector<int64_t> failed_requests;
    bool is_over_quota = false;
    // The copy-on-write copies, as page IDs, that the caller must make before any page is written.
    // Each holds a reference to its source, which the caller must then release.
    std::vector<PageCopy> copies;
  };

  // Creates an empty sequence. `pool` and `layout` must outlive it.
  PagedSequence(PagePool& pool, const CacheLayout& layout);
  // Forks `source`, which must not be in the middle of a forward pass. The two share their pages.
  explicit PagedSequence(PagedSequence* source);
  // Creates a sequence of `length` tokens in existing full pages, with one table per layer group.
  PagedSequence(PagePool& pool, const CacheLayout& layout, int64_t length,
                std::vector<BlockTable> tables);
  PagedSequence(const PagedSequence&) = delete;
  PagedSequence& operator=(const PagedSequence&) = delete;
  ~PagedSequence();

  // Prepares a new sequence to import `length` tokens. The exporter stores each layer from
  // `first_tokens[layer]` on. Advances each sliding-window layer to the first page that is both
  // needed and available.
  void SkipToImportWindow(int64_t length, std::span<const int64_t> first_tokens);

  // Gives each sequence private pages from its pass_end to its request's end, atomically. The
  // sequences must be distinct, and have the same pool and quota. kForwardPass also begins a pass,
  // and frees the pages that have left the sliding window.
  static AllocationResult AllocatePages(std::span<const PageRequest> requests, Purpose purpose);
  // Frees the sliding-window pages that no query at or after `position` − rollback_tokens attends
  // to. This is for an earlier shard of a context that is split across servers, where no further
  // append would free them. It does nothing in the middle of a forward pass.
  void FreeWindowPages(int64_t position);
  // Returns whether FreeWindowPages has freed the page for the next token of `layer`.
  bool IsNextPageFreed(int64_t layer) const {
    return GetBlockTable(layer).first_page > lengths_[layer] / layout_.page_tokens;
  }
  // Returns the size of the sequence's pages, including shared ones.
  int64_t CountBytes() const { return CountBytesAfterAllocation(0, Purpose::kReservation); }
  // Returns what CountBytes would return after AllocatePages, or INT64_MAX on overflow.
  int64_t CountBytesAfterAllocation(int64_t end, Purpose purpose) const;
  // Returns whether those pages would fit on an empty device, where no page crosses an extent.
  bool FitsOnEmptyDevice(int64_t end, Purpose purpose) const;
  // Lowers pass_end to `end`, and releases the unreserved pages after it. No layer may be longer.
  void RollBackPass(int64_t end);

  // Raises the length of `layer` to at least `length`, which must be at most pass_end.
  void AdvanceLayer(int64_t layer, int64_t length) {
    lengths_[layer] = Max(lengths_[layer], length);
  }
  // Truncates every layer and cancels the reservation. `length` must be at least min_truncate().
  void Truncate(int64_t length);
  // Makes the pages from `position` on writable again: a shared page is replaced by a copy, and
  // another cached page is evicted. `position` must be at least pass_begin.
  AllocationResult MakeWritableFrom(int64_t position);
  // Truncates one layer. `length` must be at least pass_begin, and later pages must be writable.
  void TruncateLayer(int64_t layer, int64_t length);
  // Truncates every layer, with the preconditions of TruncateLayer. The reservation stays.
  void TruncatePass(int64_t length);

  const std::vector<int64_t>& lengths() const { return lengths_; }
  const std::vector<BlockTable>& tables() const { return tables_; }
  const BlockTable& GetBlockTable(int64_t layer) const {
    return tables_[layout_.layers[layer].group];
  }
  int64_t GetFirstStoredPosition(int64_t layer) const {
    return GetFirstStoredPosition(GetBlockTable(layer));
  }
  // Returns the length of the shortest layer.
  int64_t GetMinLength() const;
  int64_t CountTableEntries() const;
  int64_t pass_begin() const { return pass_begin_; }
  int64_t pass_end() const { return pass_end_; }
  int64_t reserved_end() const { return reserved_end_; }
  bool is_mid_pass() const { return GetMinLength() < pass_end_; }
  // The smallest length at which every layer still stores the keys that the next query attends to.
  int64_t min_truncate() const;

 private:
  struct TableChange;

  int64_t GetFirstStoredPosition(const BlockTable& table) const {
    return Min(pass_end_, Max(table.first_page * layout_.page_tokens, table.first_token));
  }
  // Returns the page indices that the table of `group` would cover after AllocatePages.
  Range GetPageRangeAfterAllocation(size_t group, int64_t end, Purpose purpose) const;
  void ReleasePagesFrom(int64_t first_page);

  PagePool& pool_;
  const CacheLayout& layout_;
  std::vector<int64_t> lengths_;    // Indexed by layer.
  std::vector<BlockTable> tables_;  // Indexed by layer group.
  int64_t pass_begin_ = 0;
  int64_t pass_end_ = 0;
  int64_t reserved_end_ = 0;
};

}  // namespace attnd
