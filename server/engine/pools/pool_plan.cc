#include "server/engine/pools/pool_plan.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/status.h"
#include "proto/api/block_plan.h"

namespace attnd {
namespace {

// Returns an error if two of `runs` overlap.
absl::Status CheckDistinctSlots(std::vector<WrittenRun> runs, int64_t block_tokens) {
  const auto get_first_slot = [&](const WrittenRun& run) {
    return run.block * block_tokens + run.positions.begin % block_tokens;
  };
  std::ranges::stable_sort(runs, {}, get_first_slot);
  for (const auto& [earlier, later] : runs | std::views::pairwise) {
    if (get_first_slot(earlier) + earlier.positions.size() <= get_first_slot(later)) continue;
    return InvalidArgumentError(
        "rows %d and %d both write offset %d of block %d; expected one write to each slot",
        earlier.row, later.row, later.positions.begin % block_tokens, later.block);
  }
  return absl::OkStatus();
}

// Returns the first position that any layer of `group` attends to from `queries`.
int64_t FindFirstVisiblePosition(const ModelState& model, const PoolLayout::Group& group,
                                 Range queries) {
  int64_t position = queries.begin;
  for (const int64_t layer : group.window_layers)
    position = Min(position, model.layers[layer].GetVisibleKeys(queries).begin);
  return position;
}

// Sets the rows, blocks and token count of `result`.
absl::Status AddPlanRows(const BlockPlan& plan, BlockPoolState& pool, PoolPlan& result) {
  const PoolLayout::Group& group = pool.layout.groups[plan.group];
  std::vector<int32_t> block_ids;
  std::span<const int32_t> remaining_ids = plan.block_ids;
  for (int64_t row = 0; row < std::ssize(plan.context_lengths); ++row) {
    const int64_t length = plan.context_lengths[row];
    const int64_t query_count = plan.query_counts[row];
    const std::span<const int32_t> table = remaining_ids.first(CeilDiv(length, group.block_tokens));
    remaining_ids = remaining_ids.subspan(table.size());
    if (query_count == 0) continue;
    const int64_t first_block =
        FindFirstVisiblePosition(*pool.model, group, {length - query_count, length}) /
        group.block_tokens;
    const int64_t first_index = std::ssize(block_ids);
    for (int64_t column = first_block; column < std::ssize(table); ++column) {
      if (table[column] < 0 || table[column] >= pool.block_count()) {
        return InvalidArgumentError("block_tables[%d][%d] is %d; expected a block id from 0 to %d",
                                    row, column, table[column], pool.block_count() - 1);
      }
      block_ids.push_back(table[column]);
    }
    result.rows.push_back({.tokens = {result.token_count, result.token_count + query_count},
                           .end_position = length,
                           .block_indices = {first_index, std::ssize(block_ids)},
                           .first_position = first_block * group.block_tokens});
    result.token_count += query_count;
  }
  result.blocks = std::make_unique<BlockList>(pool, plan.group, std::move(block_ids));
  return absl::OkStatus();
}

// Sets the writes of `result`, which must have its rows. `runs` are in token order.
void AddPlanWrites(std::span<const WrittenRun> runs, int64_t block_tokens, PoolPlan& result) {
  absl::flat_hash_map<int64_t, int64_t> write_counts;
  auto row = result.rows.begin();
  int64_t first_token = 0;
  result.writes.reserve(runs.size());
  for (const WrittenRun& run : runs) {
    if (first_token == row->tokens.end) ++row;
    const int64_t first_position = run.positions.begin / block_tokens * block_tokens;
    const int64_t index =
        row->block_indices.begin + (first_position - row->first_position) / block_tokens;
    result.writes.push_back(
        {.tokens = {first_token, first_token + run.positions.size()},
         .end_position = run.positions.end,
         .block_indices = {index, index + 1},
         .first_position = first_position,
         .batch_index = result.has_shared_writes ? write_counts[run.block]++ : 0});
    first_token += run.positions.size();
  }
  if (result.has_shared_writes)
    std::ranges::stable_sort(result.writes, {}, &PoolPlan::Segment::batch_index);
}

}  // namespace

absl::StatusOr<std::shared_ptr<PoolPlan>> PoolPlan::Create(const BlockPlan& plan,
                                                           BlockPoolState& pool) {
  ATTND_RETURN_IF_ERROR(CheckRange("group", plan.group, 0, std::ssize(pool.layout.groups) - 1));
  const PoolLayout::Group& group = pool.layout.groups[plan.group];
  ATTND_RETURN_IF_ERROR(CheckPlanShape(plan, group.block_tokens));
  ATTND_RETURN_IF_ERROR(CheckRange("the number of block ids", std::ssize(plan.block_ids), 0,
                                   kMaxPlanPages / group.pages_per_block()));
  auto result = std::make_shared<PoolPlan>();
  ATTND_RETURN_IF_ERROR(AddPlanRows(plan, pool, *result));
  result->has_shared_writes = SharesWrittenBlocks(plan, group.block_tokens);
  std::vector<WrittenRun> runs = ListWrittenRuns(plan, group.block_tokens);
  AddPlanWrites(runs, group.block_tokens, *result);
  if (result->has_shared_writes)
    result->write_status = CheckDistinctSlots(std::move(runs), group.block_tokens);
  return result;
}

int64_t PoolPlan::CountBytes() const {
  // Each page has an ID in the list, and an ID and an address in its DeviceBlockTable.
  const int64_t block_bytes =
      int64_t{sizeof(int32_t)} + 3 * int64_t{sizeof(PageId)} * blocks->group().pages_per_block();
  return int64_t{sizeof(PoolPlan) + sizeof(BlockList)} +
         std::ssize(blocks->block_ids()) * block_bytes +
         (std::ssize(rows) + std::ssize(writes)) * int64_t{sizeof(Segment)};
}

}  // namespace attnd
