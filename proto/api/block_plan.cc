#include "proto/api/block_plan.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/status.h"
#include "proto/api/limits.h"

namespace attnd {
namespace {

void AddPoolChunks(const Step& step, const PoolStep& pool, int64_t chunk_bytes,
                   std::vector<Step>& chunks) {
  const int64_t token_count = step.CountTensorTokens();
  const int64_t chunk_tokens = CeilDiv(token_count, CeilDiv(step.tensor_bytes(), chunk_bytes));
  for (int64_t first_token = 0; first_token < token_count; first_token += chunk_tokens) {
    Step chunk = step.SliceTensors(first_token, Min(chunk_tokens, token_count - first_token));
    chunk.pool = {pool.handle, pool.plan_id, chunks.empty() ? pool.plan : nullptr, first_token};
    chunks.push_back(std::move(chunk));
  }
}

}  // namespace

absl::Status CheckPlanShape(const BlockPlan& plan, int64_t block_tokens) {
  const int64_t row_count = std::ssize(plan.context_lengths);
  ATTND_RETURN_IF_ERROR(CheckRange("the number of rows", row_count, 1, kMaxStepEntries));
  if (std::ssize(plan.query_counts) != row_count) {
    return InvalidArgumentError("query_counts has %d values; expected one for each of %d rows",
                                plan.query_counts.size(), row_count);
  }
  int64_t id_count = 0;
  for (int64_t row = 0; row < row_count; ++row) {
    const int64_t length = plan.context_lengths[row];
    if (length < 0) {
      return InvalidArgumentError("context_lengths[%d] is %d; expected 0 to %d", row, length,
                                  INT32_MAX);
    }
    if (plan.query_counts[row] < 0 || plan.query_counts[row] > length) {
      return InvalidArgumentError("query_counts[%d] is %d; expected 0 to its context length, %d",
                                  row, plan.query_counts[row], length);
    }
    id_count += CeilDiv(length, block_tokens);
  }
  if (std::ssize(plan.block_ids) == id_count) return absl::OkStatus();
  return InvalidArgumentError(
      "block_ids has %d values; expected %d, which cover context_lengths in blocks of %d tokens",
      plan.block_ids.size(), id_count, block_tokens);
}

std::vector<WrittenRun> ListWrittenRuns(const BlockPlan& plan, int64_t block_tokens) {
  std::vector<WrittenRun> runs;
  int64_t first_id_index = 0;
  for (int64_t row = 0; row < std::ssize(plan.context_lengths); ++row) {
    const int64_t length = plan.context_lengths[row];
    for (int64_t begin = length - plan.query_counts[row], end = 0; begin < length; begin = end) {
      end = Min(length, RoundUp(begin + 1, block_tokens));
      runs.push_back({row, plan.block_ids[first_id_index + begin / block_tokens], {begin, end}});
    }
    first_id_index += CeilDiv(length, block_tokens);
  }
  return runs;
}

bool SharesWrittenBlocks(const BlockPlan& plan, int64_t block_tokens) {
  const std::vector<WrittenRun> runs = ListWrittenRuns(plan, block_tokens);
  absl::flat_hash_map<int64_t, int64_t> use_counts(runs.size());
  for (const WrittenRun& run : runs) use_counts[run.block] = 0;
  return std::ranges::any_of(plan.block_ids, [&](int64_t block) {
    const auto found = use_counts.find(block);
    return found != use_counts.end() && ++found->second > 1;
  });
}

std::vector<Step> SplitPoolStep(Step step, const BlockPlan& plan, int64_t block_tokens,
                                int64_t chunk_bytes) {
  std::vector<Step> chunks;
  if (!step.pool || step.tensor_bytes() <= chunk_bytes ||
      std::ranges::fold_left(plan.query_counts, int64_t{0}, std::plus()) !=
          step.CountTensorTokens() ||
      !CheckPlanShape(plan, block_tokens).ok()) {
    chunks.push_back(std::move(step));
    return chunks;
  }
  const PoolStep pool = *step.pool;
  if (step.q && step.k && SharesWrittenBlocks(plan, block_tokens)) {
    Step writes = step;
    writes.q = writes.q_rope = std::nullopt;
    writes.output = {};
    AddPoolChunks(writes, pool, chunk_bytes, chunks);
    step.k = step.v = step.k_rope = std::nullopt;
  }
  AddPoolChunks(step, pool, chunk_bytes, chunks);
  return chunks;
}

}  // namespace attnd
