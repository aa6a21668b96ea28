#include "server/engine/pools/block_pool.h"

#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/status.h"

namespace attnd {
namespace {

// Blocks are zeroed from a buffer of at most this size, which stays in a core's cache.
constexpr int64_t kMaxZeroBufferBytes = 256 << 10;

}  // namespace

BlockPoolState::BlockPoolState(std::shared_ptr<ModelState> pool_model, PoolLayout pool_layout,
                               std::vector<PageId> allocations, OffloadManager& manager)
    : model(std::move(pool_model)),
      layout(std::move(pool_layout)),
      blocks(std::move(allocations)),
      offload(manager),
      block_groups(blocks.size(), kNoGroup),
      calibrators(model->layers.begin(), model->layers.end()) {
  ++model->block_pool_count;
}

BlockPoolState::~BlockPoolState() {
  --model->block_pool_count;
  for (const PageId block : blocks) offload.pool().ReleaseReference(block);
}

BlockList::BlockList(BlockPoolState& pool, int64_t group_index, std::vector<int32_t> block_ids)
    : pool_(pool),
      group_index_(group_index),
      block_ids_(std::move(block_ids)),
      device_table_(pool.offload, tables_, group().cache_layout) {
  std::vector<PageId>& pages = tables_[0].pages;
  const int64_t pages_per_block = group().pages_per_block();
  pages.reserve(block_ids_.size() * pages_per_block);
  for (const int32_t block : block_ids_)
    pages.insert(pages.end(), pages_per_block, pool.blocks[block]);
}

void BlockList::AddToRequest(ResidencyRequest& request) {
  request.AddTable(device_table_);
  if (initialized_at_ == pool_.reassignment_count) return;
  for (int64_t index = 0; index < std::ssize(block_ids_); ++index) {
    if (!IsInGroup(index)) MarkWritten(index, request);
  }
}

void BlockList::MarkWritten(int64_t index, ResidencyRequest& request) {
  const int64_t first_token = index * group().block_tokens;
  request.AddTable(device_table_, /*layer=*/0, {first_token, first_token + 1});
}

absl::Status BlockList::InitializeBlocks() {
  if (initialized_at_ == pool_.reassignment_count) return absl::OkStatus();
  const std::span<const PageAddress> pages = device_table_.MakeBatchEntry(/*layer=*/0).pages;
  const int64_t bytes = group().used_bytes();
  absl::flat_hash_set<int64_t> new_blocks;
  std::vector<std::byte> zeros;
  std::vector<HostCopy> copies;
  for (int64_t index = 0; index < std::ssize(block_ids_); ++index) {
    if (IsInGroup(index) || !new_blocks.insert(block_ids_[index]).second) continue;
    zeros.resize(Min(bytes, kMaxZeroBufferBytes));
    for (int64_t offset = 0; offset < bytes; offset += kMaxZeroBufferBytes) {
      copies.push_back({pages[index * group().pages_per_block()] + offset,
                        std::span(zeros).first(Min(bytes - offset, kMaxZeroBufferBytes))});
    }
  }
  if (!copies.empty()) ATTND_RETURN_IF_ERROR(pool_.offload.backend().Upload(copies));

  for (const int64_t block : new_blocks) {
    const int64_t previous_index =
        std::exchange(pool_.block_groups[block], static_cast<int16_t>(group_index_));
    if (previous_index == BlockPoolState::kNoGroup) continue;
    ++pool_.reassignment_count;
    // Otherwise a refit would write the previous group's tokens over this group's.
    const PoolLayout::Group& previous = pool_.layout.groups[previous_index];
    for (const int64_t layer : previous.layers) {
      pool_.calibrators[layer].EraseSlots(
          {block * previous.block_tokens, (block + 1) * previous.block_tokens});
    }
  }
  initialized_at_ = pool_.reassignment_count;
  return absl::OkStatus();
}

BatchEntry BlockList::MakeBatchEntry(int64_t layer, Range indices, int64_t first_position) const {
  const int64_t pages_per_block = group().pages_per_block();
  const int64_t storing_layer = pool_.model->spec.layers[layer].kv_from_layer.value_or(layer);
  BatchEntry entry = device_table_.MakeBatchEntry(/*layer=*/0);
  entry.pages =
      entry.pages.subspan(indices.begin * pages_per_block, indices.size() * pages_per_block);
  entry.first_page = first_position / group().cache_layout.page_tokens;
  entry.layer_offset = pool_.layout.layers[layer].offset;
  entry.key_transform = pool_.calibrators[storing_layer].transform();
  entry.are_pages_initialized = true;
  return entry;
}

}  // namespace attnd
