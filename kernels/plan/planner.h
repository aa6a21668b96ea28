// Divides a batch's attention into work items, so that a backend's workers finish at about the same
// time.
//
// A row is one query head of one token. The rows of a KV head are numbered token-major:
// token × group_size + the query head's index within its group. A work item is a tile of rows and a
// range of keys. Where a tile's keys are divided among several items (split-KV), each item writes
// partial results, which are merged as in numerics/merge.h.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/batch.h"
#include "kernels/plan/cascade.h"
#include "kernels/plan/cost_model.h"

namespace attnd {

// Where a tile's keys may be split. The last two policies are batch-invariant; see segments.h.
enum class SplitPolicy : uint8_t {
  kAnywhere,
  // A tile is either split at every segment boundary or not split. The backend must compute an
  // unsplit tile segment by segment, so that both give the same bits.
  kAtEverySegmentOrNone,
  kAtEverySegment,
};

struct PlanOptions {
  int worker_count = 1;
  int64_t max_tile_rows = 0;  // The limit in the suffix stage, over all of a tile's KV heads.
  int64_t max_prefix_tile_rows = 0;    // The same limit in the prefix stage.
  int64_t max_tile_heads = kMaxHeads;  // The limit on KV heads per tile.
  int64_t row_alignment = 1;  // Every tile but a head's last has a multiple of this many rows.
  int64_t key_alignment = 1;  // Split boundaries are multiples of this.
  // Whether KV splits shrink towards the end of the batch. That balances a few workers well. With
  // hundreds of workers, it would leave the last tile with hundreds of splits to merge.
  bool use_guided_scheduling = true;
  int64_t min_split_keys = 1;
  int64_t max_split_keys = kMaxSequenceTokens;  // Applies only to SplitPolicy::kAnywhere.
  SplitPolicy split_policy = SplitPolicy::kAnywhere;
  // Whether unsplit tiles also write partial results, for a backend that normalises all rows in a
  // separate pass.
  bool always_store_partials = false;
  // For tests. If positive, every tile has at least this many splits, some of which may be empty.
  int forced_split_count = 0;
};

// Rows that are computed together, so that each key is read once for all of them.
struct RowTile {
  int64_t entry_index = 0;  // The batch entry whose block table the tile reads.
  Range kv_heads;
  // The rows within each KV head. Their tokens index the entry's Q in the suffix stage, and
  // Plan::prefix_tokens in the prefix stage.
  Range rows;
  int64_t split_count = 1;
  // If the tile writes partial results, those of split s start at the index
  // first_partial_index + s × row_count(). A tile writes them if it is split, if it is in the
  // prefix stage, or with PlanOptions::always_store_partials.
  int64_t first_partial_index = 0;
  // In the suffix stage, row r first merges its prefix-stage results, then its own splits. Its
  // result for cascade level l is identified by
  // Plan::prefix_rows[first_prefix_row + r × level_count + l].
  int64_t level_count = 0;
  int64_t first_prefix_row = 0;

  int64_t row_count() const { return kv_heads.size() * rows.size(); }
};

// One KV split of one tile.
struct WorkItem {
  int64_t tile_index = 0;
  int64_t split_index = 0;
  Range keys;
};

// Work items that may all run concurrently.
struct Stage {
  std::vector<RowTile> tiles;
  std::vector<WorkItem> items;  // Workers should start them in this order.
  double cost = 0;
};

struct QueryToken {
  int64_t entry_index = 0;
  int64_t token_index = 0;  // An index into the entry's Q.
};

// Identifies a row of a prefix-stage tile.
struct PrefixRow {
  int32_t tile_index = 0;
  int32_t row_index = 0;  // Counted from the tile's first row.
};

struct Plan {
  // Cascade attention: the rows of several entries attend to their shared keys. This stage writes
  // only partial results.
  Stage prefix_stage;
  // Each entry's rows attend to its remaining keys, and produce the outputs. This stage must run
  // after the prefix stage.
  Stage suffix_stage;
  std::vector<QueryToken> prefix_tokens;  // The query tokens of every cascade level, concatenated.
  std::vector<PrefixRow> prefix_rows;
  // The number of rows of partial results. It grows with the worker count and with the rows in the
  // prefix stage, rather than in proportion to the keys.
  int64_t partial_count = 0;

  double cost() const { return prefix_stage.cost + suffix_stage.cost; }
};

// `cascade_levels` is empty, or is the result of FindCascadeLevels for `batch`. Of the batch, the
// plan depends only on the layer and on the entries' lengths, query token counts and key ranges.
Plan MakePlan(const Batch& batch, std::span<const CascadeLevel> cascade_levels,
              const PlanOptions& options);

}  // namespace attnd
