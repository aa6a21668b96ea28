// The arrangement of a model's layers in the blocks of a block pool.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/api/block_pools.h"
#include "server/engine/state/model_table.h"

namespace attnd {

// A validated BlockPoolLayout. A block is one allocation from the PagePool. It holds consecutive
// pages of one group, each with page_tokens tokens of every layer in that group.
struct PoolLayout {
  struct Group {
    int64_t block_tokens = 0;
    std::vector<int64_t> layers;  // In increasing order.
    // One of `layers` for each distinct pair of window and chunk.
    std::vector<int64_t> window_layers;
    // Describes the group to a DeviceBlockTable, as a single layer in pages of one block each.
    CacheLayout cache_layout;

    int64_t pages_per_block() const { return cache_layout.groups[0].pages_per_block; }
    // The part of a block that the group uses.
    int64_t used_bytes() const { return pages_per_block() * cache_layout.groups[0].page_stride; }
  };

  static absl::StatusOr<PoolLayout> Resolve(const BlockPoolLayout& request, const ModelState& model,
                                            const Backend& backend);

  std::vector<Group> groups;
  std::vector<CacheLayout::LayerLocation> layers;
  int64_t block_bytes = 0;  // The largest used_bytes() of any group.
};

}  // namespace attnd
