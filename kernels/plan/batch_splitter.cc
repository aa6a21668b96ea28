#include "kernels/plan/batch_splitter.h"

#include <algorithm>
#include <ranges>

#include "kernels/plan/cost_model.h"

namespace attnd {
namespace {

// Entries are split at multiples of this many tokens. Each micro-batch reads the keys again, and
// this keeps it compute-bound: even with one query head per KV head, it has 3 × kMemoryBoundRows
// rows.
constexpr int64_t kSplitTokens = 48;
// Packing a query row and storing its output cost about as much as attending to this many keys.
constexpr int64_t kRowOverheadKeys = 16;
// Each micro-batch also reads a shared prefix again, so it takes at least this many of the rows
// that share the prefix (4 × kMemoryBoundRows), even if that exceeds its budget.
constexpr int64_t kMinCascadeGroupRows = 64;
// That minimum applies to an entry if the level holds at least 1 / kMainLevelDivisor of its keys.
constexpr int64_t kMainLevelDivisor = 4;

}  // namespace

void BatchSplitter::AddEntry(const BatchEntry& entry) {
  const Range token_range{0, Max(entry.q.shape.tokens, entry.k.shape.tokens)};
  if (token_range.size() == 0) return;
  queue_.push_back({.entry_index = std::ssize(entries_),
                    .remaining_tokens = token_range,
                    .total_cost = EstimateCost(entry, token_range),
                    .batch_index = batch_index_});
  entries_.push_back(entry);
  remaining_cost_ += queue_.back().total_cost;
}

void BatchSplitter::GroupByPrefix(CascadeFinder& finder) {
  const auto have_same_batch = [](const QueuedEntry& a, const QueuedEntry& b) {
    return a.batch_index == b.batch_index;
  };
  for (const std::span<QueuedEntry> batch : queue_ | std::views::chunk_by(have_same_batch)) {
    GroupBatchByPrefix(batch, finder);
  }
}

void BatchSplitter::GroupBatchByPrefix(std::span<QueuedEntry> batch, CascadeFinder& finder) {
  const auto batch_entries = entries().subspan(batch[0].entry_index, batch.size());
  const std::vector<CascadeLevel>& levels = finder.FindLevels(layer_, batch_entries);
  if (levels.empty()) return;
  const int64_t group_size = layer_.group_size();
  // Returns the cost of one (query token, key) pair when `token_count` tokens read the key
  // together.
  const auto get_pair_cost = [&](int64_t token_count) {
    return EstimateAttentionCost(layer_, token_count * group_size, 1) /
           static_cast<double>(token_count);
  };
  for (int64_t level_index = 0; level_index < std::ssize(levels); ++level_index) {
    const CascadeLevel& level = levels[level_index];
    const double shared_pair_cost = get_pair_cost(level.query_token_count);
    for (const int64_t index : level.entry_indices) {
      const BatchEntry& entry = batch_entries[index];
      QueuedEntry& queued = batch[index];
      const int64_t token_count = entry.query_tokens().size();
      // Like EstimateCost, this counts each token's visible keys rather than their union.
      int64_t pair_count = 0;
      for (int64_t token = 0; token < token_count; ++token) {
        pair_count += entry.GetKeyRange(layer_, token).keys.Intersect(level.keys).size();
      }
      const double saving = static_cast<double>(layer_.kv_heads * pair_count) *
                            (get_pair_cost(token_count) - shared_pair_cost);
      queued.cascade_saving += saving;
      remaining_cost_ -= saving;
      queued.last_level = level_index;
      if (pair_count * kMainLevelDivisor >= entry.CountVisiblePairs(layer_, entry.query_tokens()))
        queued.main_level = level_index;
    }
  }
  // Levels are in depth-first order, so this sort makes the entries of each level adjacent.
  std::ranges::sort(batch, {}, [](const QueuedEntry& queued) {
    return std::pair(queued.last_level, queued.entry_index);
  });
  const auto have_same_main_level = [](const QueuedEntry& a, const QueuedEntry& b) {
    return a.main_level == b.main_level;
  };
  for (const std::span<QueuedEntry> members : batch | std::views::chunk_by(have_same_main_level)) {
    if (members[0].main_level >= 0) FormCascadeGroups(members);
  }
}

// Divides the members of a level into groups that are never split between micro-batches. Each group
// has at least kMinCascadeGroupRows rows, unless it is the only one.
void BatchSplitter::FormCascadeGroups(std::span<QueuedEntry> members) const {
  const auto count_rows = [&](const QueuedEntry& member) {
    return member.remaining_tokens.size() * layer_.group_size();
  };
  int64_t remaining_rows = 0;
  for (const QueuedEntry& member : members) remaining_rows += count_rows(member);
  int64_t group_rows = 0;
  for (QueuedEntry& member : members) {
    if (group_rows >= kMinCascadeGroupRows && remaining_rows >= kMinCascadeGroupRows)
      group_rows = 0;
    member.joins_previous = group_rows > 0;
    group_rows += count_rows(member);
    remaining_rows -= count_rows(member);
  }
}

// Returns the cost of transferring, appending and attending for some of an entry's tokens.
double BatchSplitter::EstimateCost(const BatchEntry& entry, Range token_range) const {
  const int64_t token_count = token_range.size();
  double cost = 0;
  if (byte_cost_ > 0) {
    const int64_t bytes = entry.q.bytes() + entry.k.bytes() + entry.v.bytes() + entry.out.bytes();
    cost = byte_cost_ * static_cast<double>(bytes) * static_cast<double>(token_count) /
           static_cast<double>(Max(entry.q.shape.tokens, entry.k.shape.tokens));
  }
  if (entry.k.shape.tokens > 0) cost += EstimateAppendCost(layer_, token_count);
  if (entry.q.shape.tokens == 0) return cost;
  // A 64-bit division takes tens of cycles on some processors, and decode would pay it per entry.
  const int64_t pair_count = entry.CountVisiblePairs(layer_, token_range);
  const int64_t mean_keys = token_count == 1 ? pair_count : pair_count / token_count;
  return cost + static_cast<double>(layer_.kv_heads) *
                    EstimateAttentionCost(layer_, token_count * layer_.group_size(),
                                          mean_keys + kRowOverheadKeys);
}

// Returns how many of the remaining tokens fit in `budget`, as a positive multiple of kSplitTokens.
// Returns all of them if that would leave fewer than kSplitTokens.
int64_t BatchSplitter::CountTokensInBudget(const QueuedEntry& queued, double budget) const {
  const auto [first, end] = queued.remaining_tokens;
  for (int64_t next = first; end - next >= kSplitTokens; next += kSplitTokens) {
    budget -= EstimateCost(entries_[queued.entry_index], {next, next + kSplitTokens});
    if (budget < 0 && next > first) return next - first;
  }
  return end - first;
}

// Removes the next `token_count` tokens from `queued`, and returns a batch entry for them.
BatchEntry BatchSplitter::TakeTokens(QueuedEntry& queued, int64_t token_count) const {
  const BatchEntry& entry = entries_[queued.entry_index];
  const int64_t first_token = queued.remaining_tokens.begin;
  queued.remaining_tokens.begin += token_count;
  BatchEntry chunk = entry;
  if (entry.q.shape.tokens > 0) {
    chunk.q = entry.q.Tokens(first_token, token_count);
    chunk.out = entry.out.Tokens(first_token, token_count);
    if (entry.lse != nullptr) chunk.lse += first_token * entry.q.shape.heads;
    if (!entry.key_ranges.empty())
      chunk.key_ranges = entry.key_ranges.subspan(first_token, token_count);
    chunk.mask = entry.mask.SliceFromToken(first_token);
  }
  if (entry.k.shape.tokens > 0 || chunk.key_ranges.empty())
    chunk.length -= queued.remaining_tokens.size();
  if (entry.k.shape.tokens > 0) {
    // A query in a bidirectional span attends to later keys, so those must be appended now.
    if (!chunk.key_ranges.empty())
      chunk.length = Max(chunk.length, chunk.key_ranges.back().keys.end);
    const int64_t append_count =
        chunk.length - entry.appended_positions().begin - queued.appended_token_count;
    chunk.k = entry.k.Tokens(queued.appended_token_count, append_count);
    if (entry.v.shape.tokens > 0)
      chunk.v = entry.v.Tokens(queued.appended_token_count, append_count);
    queued.appended_token_count += append_count;
  }
  return chunk;
}

void BatchSplitter::TakeMicroBatch(double budget, Batch& batch) {
  // Take all remaining work if it costs at most 1.5 × `budget`, to avoid a tiny last micro-batch.
  const bool should_take_all = remaining_cost_ <= 1.5 * budget;
  while (!is_exhausted() && (should_take_all || budget > 0 || queue_[next_index_].joins_previous)) {
    QueuedEntry& queued = queue_[next_index_];
    const int64_t first_token = queued.remaining_tokens.begin;
    const int64_t token_count =
        should_take_all ? queued.remaining_tokens.size() : CountTokensInBudget(queued, budget);
    const bool is_whole_entry = first_token == 0 && token_count == queued.remaining_tokens.end;
    const double cost = (is_whole_entry ? queued.total_cost
                                        : EstimateCost(entries_[queued.entry_index],
                                                       {first_token, first_token + token_count})) -
                        queued.cascade_saving;
    budget -= cost;
    remaining_cost_ -= cost;
    batch.entries.push_back(TakeTokens(queued, token_count));
    if (queued.remaining_tokens.size() > 0) return;
    ++next_index_;
    if (!is_exhausted() && queue_[next_index_].batch_index != queued.batch_index) return;
  }
}

}  // namespace attnd
