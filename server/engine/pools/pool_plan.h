// A validated BlockPlan, in the form that every layer of its forward pass uses.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "proto/api/block_pools.h"
#include "server/engine/pools/block_pool.h"

namespace attnd {

// Only the scheduler's executor may use or destroy a PoolPlan.
struct PoolPlan {
  // Some of the plan's new tokens, and the blocks that they use.
  struct Segment {
    Range tokens;            // Indices among the plan's tokens.
    int64_t end_position;    // The position after the last of `tokens`.
    Range block_indices;     // Indices into `blocks`.
    int64_t first_position;  // The position at which the first of those blocks starts.
    // For a write, the number of earlier writes to its block. Tokens share packed words, so two
    // writes to one block must be in different batches.
    int64_t batch_index = 0;

    // Returns the segment with only those of its tokens that are in `range`.
    Segment Intersect(Range range) const {
      Segment part = *this;
      part.tokens = range.Intersect(tokens);
      part.end_position -= tokens.end - part.tokens.end;
      return part;
    }
    int64_t begin_position() const { return end_position - tokens.size(); }
  };

  // Checks the plan's group, lengths and block IDs. `pool` must outlive the result.
  static absl::StatusOr<std::shared_ptr<PoolPlan>> Create(const BlockPlan& plan,
                                                          BlockPoolState& pool);

  // Returns about how much memory the plan holds.
  int64_t CountBytes() const;

  // The blocks of each row, from the first that any layer's window reaches.
  std::unique_ptr<BlockList> blocks;
  std::vector<Segment> rows;    // One for each row that has queries.
  std::vector<Segment> writes;  // One for each block of each row's new tokens, by batch_index.
  int64_t token_count = 0;
  // Whether writes must be in earlier batches than reads; see SharesWrittenBlocks.
  bool has_shared_writes = false;
  // An error if two tokens have the same slot, which only a step with no K may ignore.
  absl::Status write_status;
};

}  // namespace attnd
