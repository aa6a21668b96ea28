// Block hashes: the keys under which the prefix cache stores pages.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "common/range.h"

namespace attnd {

using Digest = std::array<unsigned char, 32>;

// Returns the SHA-256 of `previous` followed by `bytes`.
Digest ComputeChainedHash(const Digest& previous, std::span<const std::byte> bytes);

// The token IDs that a client has registered for one sequence, with one hash for each full page.
// Each hash covers its page's IDs and the previous hash, so it identifies the whole prefix.
//
// Boundary n is the position after the first n pages. A span is a range of tokens that attend to
// each other in both directions, so their K and V also depend on later IDs in the span.
class BlockHashChain {
 public:
  // `root` is a hash of everything other than token IDs that K and V depend on.
  BlockHashChain(const Digest& root, int64_t page_tokens)
      : page_tokens_(page_tokens), digests_{root} {}

  void AppendIds(std::span<const uint32_t> new_ids);
  // Records a span, and merges it with the spans that it overlaps.
  void AddSpan(Range span);
  // Keeps the first `length` tokens. If that cuts a span, its remaining K and V depend on removed
  // IDs, so no later boundary is cacheable.
  void Truncate(int64_t length);

  std::span<const uint32_t> ids() const { return ids_; }
  int64_t page_tokens() const { return page_tokens_; }
  // The number of full pages of IDs.
  int64_t page_count() const { return std::ssize(digests_) - 1; }
  // Returns the hash of the root and all IDs before `boundary`, which is at most page_count().
  const Digest& GetDigest(int64_t boundary) const { return digests_[boundary]; }
  // Returns whether no span crosses `boundary`, so that its hash determines all earlier K and V.
  bool IsCacheableBoundary(int64_t boundary) const;
  // Returns the spans that begin between the two boundaries, in order.
  std::vector<Range> GetSpansBetween(int64_t first_boundary, int64_t last_boundary) const;

  // The number of leading pages that have been published to the prefix cache.
  int64_t published_page_count() const { return published_page_count_; }
  void set_published_page_count(int64_t count) { published_page_count_ = count; }
  // Lowers published_page_count() to the last cacheable boundary at or before `position`.
  void MarkUnpublishedFrom(int64_t position);

 private:
  int64_t page_tokens_;
  std::vector<uint32_t> ids_;
  std::vector<Digest> digests_;       // Indexed by boundary.
  std::map<int64_t, int64_t> spans_;  // Maps each span's begin to its end. Spans are disjoint.
  int64_t published_page_count_ = 0;
};

}  // namespace attnd
