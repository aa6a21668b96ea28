// The server's state for one block pool, and lists of its blocks that jobs make resident.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/random_id.h"
#include "server/engine/pools/pool_key_calibrator.h"
#include "server/engine/pools/pool_layout.h"
#include "server/engine/state/lease_clock.h"
#include "server/offload/offload_manager.h"

namespace attnd {

// Jobs on one pool run one at a time. Only the scheduler's executor may use a BlockPoolState.
struct BlockPoolState {
  static constexpr int16_t kNoGroup = -1;

  // Takes over one reference to each of `allocations`.
  BlockPoolState(std::shared_ptr<ModelState> pool_model, PoolLayout pool_layout,
                 std::vector<PageId> allocations, OffloadManager& manager);
  BlockPoolState(const BlockPoolState&) = delete;
  BlockPoolState& operator=(const BlockPoolState&) = delete;
  ~BlockPoolState();

  int64_t block_count() const { return std::ssize(blocks); }
  // The first 64 of the handle's 128 bits, which identify the pool but do not give access.
  std::string id() const { return handle.substr(0, kRandomIdLength / 2); }

  const std::shared_ptr<ModelState> model;
  const PoolLayout layout;
  const std::vector<PageId> blocks;  // Indexed by block ID.
  OffloadManager& offload;
  const std::string handle = GenerateRandomId();
  std::string request_id;
  // For each block, the group whose tokens or zeros fill it. A block with kNoGroup still holds the
  // bytes of the memory's previous user, so no kernel may read it.
  std::vector<int16_t> block_groups;
  int64_t reassignment_count = 0;              // The number of times that a block has left a group.
  std::vector<PoolKeyCalibrator> calibrators;  // Indexed by layer.
  Clock::time_point last_used_time;
  bool has_started_job = false;
};

// Some blocks of a pool, in the format of one group. A block may be listed more than once. Only the
// scheduler's executor may use or destroy a BlockList.
class BlockList {
 public:
  // `pool` must outlive the list. `group_index` and `block_ids` must be in range.
  BlockList(BlockPoolState& pool, int64_t group_index, std::vector<int32_t> block_ids);

  // Adds all the blocks to `request`.
  void AddToRequest(ResidencyRequest& request);
  // Tells `request` that the job writes the block at `index` in this list.
  void MarkWritten(int64_t index, ResidencyRequest& request);

  // The next two require the request to have been acquired.

  // Zeroes the blocks that are not yet in this list's group, and moves them to it. This must
  // precede any kernel's use of them.
  absl::Status InitializeBlocks();
  // Returns a batch entry for `layer` with no tensors. Its block table is the blocks at `indices`
  // in this list, the first of which starts at `first_position`.
  BatchEntry MakeBatchEntry(int64_t layer, Range indices, int64_t first_position = 0) const;

  int64_t group_index() const { return group_index_; }
  const PoolLayout::Group& group() const { return pool_.layout.groups[group_index_]; }
  const std::vector<int32_t>& block_ids() const { return block_ids_; }
  DeviceBlockTable& device_table() { return device_table_; }

 private:
  bool IsInGroup(int64_t index) const {
    return pool_.block_groups[block_ids_[index]] == group_index_;
  }

  BlockPoolState& pool_;
  const int64_t group_index_;
  const std::vector<int32_t> block_ids_;
  std::vector<BlockTable> tables_ = std::vector<BlockTable>(1);
  DeviceBlockTable device_table_;
  // The pool's reassignment_count after the last InitializeBlocks. While the two are equal, every
  // block is in the group, so later layers do not scan the list.
  int64_t initialized_at_ = -1;
};

}  // namespace attnd
