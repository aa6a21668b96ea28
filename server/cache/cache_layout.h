// The arrangement of a model's layers in cache pages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "server/cache/page_pool.h"

namespace attnd {

// Layers with the same sliding window free their tokens at the same time, so they form a layer
// group. One page holds `page_tokens` tokens of every layer in a group, and a sequence has one
// block table for each group.
struct CacheLayout {
  struct Group {
    int64_t window;  // kMaxSequenceTokens for full attention.
    int64_t page_bytes;
    // In a block pool, `page_bytes` is one block, which holds this many of the backend's pages,
    // `page_stride` bytes apart. A block table then lists each block that many times in a row.
    int64_t pages_per_block = 1;
    int64_t page_stride = 0;

    // Returns the offset in its block of the page at `table_index`.
    int64_t GetPageOffset(size_t table_index) const {
      return static_cast<int64_t>(table_index) % pages_per_block * page_stride;
    }
  };
  struct LayerLocation {
    int64_t group;   // An index into `groups`.
    int64_t offset;  // The layer's byte offset in each of the group's pages.
  };

  int64_t page_tokens = 0;
  // Sliding windows keep this many extra tokens, so that a sequence can be truncated by as many.
  int64_t rollback_tokens = 0;
  std::vector<Group> groups;
  std::vector<LayerLocation> layers;
  // The model's pages are charged to this quota.
  std::shared_ptr<TenantQuota> quota = std::make_shared<TenantQuota>();

  // Appends a layer that takes `layer_bytes` in each page.
  void AddLayer(int64_t window, int64_t layer_bytes) {
    auto group = std::ranges::find(groups, window, &Group::window);
    if (group == groups.end()) group = groups.insert(group, {window, 0});
    layers.push_back({group - groups.begin(), group->page_bytes});
    group->page_bytes += layer_bytes;
  }
};

}  // namespace attnd
