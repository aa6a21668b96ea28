// The prefix cache, which lets sequences that start with the same token IDs share pages.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "server/cache/block_hashes.h"
#include "server/cache/key_transforms.h"
#include "server/cache/paged_sequence.h"

namespace attnd {

// Indexes one model's full pages by block hash. The pool keeps an unreferenced page until it needs
// the space, and evicts each page independently, so a cached prefix may have missing pages.
class PrefixCache final : private EvictionListener {
 public:
  // A cached prefix. It holds no references, so it is valid only until the pool next allocates.
  struct Hit {
    int64_t token_count = 0;
    std::vector<BlockTable> tables;  // Indexed by layer group.
    std::vector<Range> spans;
    int64_t bytes = 0;
    int64_t idle_bytes = 0;  // The bytes that referencing the pages would charge to the quota.
    KeyTransforms key_transforms;

    // Adds the hit's spans to `chain`, and marks the hit's pages as published.
    void UpdateChain(BlockHashChain& chain) const;
  };

  // `pool` and `layout` must outlive the cache.
  PrefixCache(PagePool& pool, const CacheLayout& layout) : pool_(pool), layout_(layout) {}
  PrefixCache(const PrefixCache&) = delete;
  PrefixCache& operator=(const PrefixCache&) = delete;
  ~PrefixCache() { EvictAll(); }

  // Caches the unpublished pages of `sequence` that have IDs in `chain` and are full in all layers.
  void PublishPages(const PagedSequence& sequence, const KeyTransforms& transforms,
                    BlockHashChain& chain);
  // Returns the longest prefix of `chain`, of at most `max_tokens`, for which every layer has all
  // the keys that the next query attends to. Its pages all have the same key transforms, which are
  // `required_transforms` if that is not null.
  Hit FindLongestPrefix(const BlockHashChain& chain, int64_t max_tokens,
                        const KeyTransforms* required_transforms = nullptr) const;

  void EvictAll();

 private:
  // The pages between two consecutive cacheable boundaries: one per group, unless a span crosses a
  // boundary. The key is the later boundary's hash, since a span's K and V depend on its last IDs.
  struct Entry {
    Digest digest;
    int64_t first_page;
    std::vector<PageId> pages;  // The shape is [page, group]. A missing page is negative.
    std::vector<Range> spans;
    KeyTransforms key_transforms;
  };

  void OnEvicted(PageId page) override;
  void AddEntry(const PagedSequence& sequence, const KeyTransforms& transforms,
                const BlockHashChain& chain, Range pages);
  void EraseIfEmpty(const Entry& entry);
  // Does the work of FindLongestPrefix for one set of transforms.
  Hit FindWithTransforms(const BlockHashChain& chain, int64_t last_boundary,
                         const KeyTransforms& transforms) const;
  // Returns the index of the first page that a query at `position` attends to.
  int64_t GetFirstAttendedPage(size_t group, int64_t position) const;

  PagePool& pool_;
  const CacheLayout& layout_;
  // Sequences that prefill the same tokens concurrently may fit different key transforms, so one
  // hash maps to a list of variants, the oldest first.
  absl::node_hash_map<Digest, std::list<Entry>> entries_;
  absl::flat_hash_map<PageId, Entry*> entry_by_page_;
};

}  // namespace attnd
