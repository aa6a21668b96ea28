#include "kernels/cpu/batch_run.h"

#include <atomic>
#include <cmath>
#include <numbers>

#include "kernels/numerics/hadamard.h"
#include "kernels/plan/segments.h"

namespace attnd::cpu {
namespace {

// Each KV split packs its queries and merges its rows again, which costs about as much as 25 keys.
constexpr int64_t kMinSplitKeys = 256;
// This is about 30 µs on one core. A cheaper batch finishes before a sleeping worker would wake.
constexpr double kMinCostToWakeWorkers = 1.5e7;

// Packing and finalising a row, including their cache misses, cost about as much as this many keys.
constexpr int64_t kRowOverheadKeys = 48;

Plan MakeCpuPlan(const CpuContext& context, const Batch& batch) {
  return MakePlan(batch,
                  FindCascadeLevels(batch.layer, batch.entries, context.info.cascade_options),
                  {.worker_count = context.info.thread_count,
                   .max_tile_rows = kMaxTileRows,
                   .max_prefix_tile_rows = kMaxTileRows,
                   .row_alignment = context.GetKernel(batch.layer).query_tile_rows,
                   .key_alignment = kKvTileTokens,
                   .min_split_keys = kMinSplitKeys,
                   .split_policy = context.info.cascade_options.is_batch_invariant
                                       ? SplitPolicy::kAtEverySegmentOrNone
                                       : SplitPolicy::kAnywhere,
                   .forced_split_count = context.forced_split_count});
}

// Calls visit(row, token, query_heads) for each token of each KV head in `tile`. `row` is the
// index, within the tile, of the first of those query heads.
template <class Visitor>
void ForEachToken(const LayerSpec& layer, const RowTile& tile, Visitor visit) {
  const int64_t group_size = layer.group_size();
  int64_t row_in_tile = 0;
  for (int64_t kv_head = tile.kv_heads.begin; kv_head < tile.kv_heads.end; ++kv_head) {
    for (int64_t token = tile.rows.begin / group_size; token * group_size < tile.rows.end;
         ++token) {
      const Range rows = tile.rows.Intersect({token * group_size, (token + 1) * group_size});
      const int64_t row_to_head_offset = (kv_head - token) * group_size;
      visit(row_in_tile, token,
            Range{rows.begin + row_to_head_offset, rows.end + row_to_head_offset});
      row_in_tile += rows.size();
    }
  }
}

// See QueryRow::score_offset.
float ComputeScoreOffset(const LayerSpec& layer, const QueryRow& row) {
  float query[kMaxHeadDim];
  LoadPaddedHead(row.q_type, row.q, layer.qk_dim, /*will_rotate=*/true, query);
  return ComputeDotProduct(query, row.key_transform.offset(), row.key_transform.padded_dim) *
         layer.scale * std::numbers::log2e_v<float>;
}

}  // namespace

BatchRun::BatchRun(CpuContext& context, const Batch& batch, Workspace& workspace)
    : context_(context),
      workspace_(workspace),
      layer_(batch.layer),
      entries_(batch.entries),
      preemption_(batch.preemption),
      kernel_(context.GetKernel(layer_)),
      plan_(workspace.plans.GetOrCompute(layer_, entries_,
                                         [&] { return MakeCpuPlan(context, batch); })),
      partials_(
          workspace.partials.ReservePartials(plan_.partial_count, RoundUp(layer_.v_dim, kBlock))) {}

void BatchRun::Run() {
  for (size_t worker_index = 0;
       preemption_ != nullptr && worker_index < context_.worker_states.size(); ++worker_index) {
    context_.worker_states[worker_index].preemption_point.Reset(
        worker_index == 0 ? preemption_ : nullptr, context_.is_paused);
  }
  ChooseFusedAppends();
  const bool should_wake_workers = EstimateCost() > kMinCostToWakeWorkers;
  RunUnfusedAppends(should_wake_workers);
  workspace_.completed_split_counts.assign(plan_.suffix_stage.tiles.size(), 0);
  context_.worker_pool.Run(std::ssize(plan_.prefix_stage.items), should_wake_workers,
                           [&](int64_t item_index, int worker_index) {
                             RunPrefixItem(plan_.prefix_stage.items[item_index],
                                           context_.worker_states[worker_index]);
                           });
  context_.worker_pool.Run(std::ssize(plan_.suffix_stage.items), should_wake_workers,
                           [&](int64_t item_index, int worker_index) {
                             RunSuffixItem(plan_.suffix_stage.items[item_index],
                                           context_.worker_states[worker_index]);
                           });
}

double BatchRun::EstimateCost() const {
  double cost = plan_.cost();
  for (const BatchEntry& entry : entries_) {
    cost +=
        EstimateAppendCost(layer_, entry.appended_positions().size()) +
        static_cast<double>(entry.query_tokens().size() * kRowOverheadKeys * layer_.pair_flops());
  }
  return cost;
}

// An entry's append is fused into its attention work items if, for each KV head, only one item
// reads the KV tiles that the append writes. That holds in decode, and it saves moving the new
// tokens between the caches of different cores.
void BatchRun::ChooseFusedAppends() {
  std::vector<bool>& is_append_fused = workspace_.is_append_fused;
  is_append_fused.assign(entries_.size(), false);
  for (const RowTile& tile : plan_.suffix_stage.tiles) is_append_fused[tile.entry_index] = true;
  for (const WorkItem& item : plan_.suffix_stage.items) {
    const RowTile& tile = plan_.suffix_stage.tiles[item.tile_index];
    const bool is_last_split = item.split_index + 1 == tile.split_count;
    const bool reads_appended_tiles = RoundUp(item.keys.end, kKvTileTokens) >
                                      entries_[tile.entry_index].appended_positions().begin;
    if (tile.rows.begin > 0 || (reads_appended_tiles && !is_last_split))
      is_append_fused[tile.entry_index] = false;
  }
}

void BatchRun::RunUnfusedAppends(bool should_wake_workers) {
  auto& append_tasks = workspace_.append_tasks;
  append_tasks.clear();
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (workspace_.is_append_fused[index]) continue;
    const Range positions = entries_[index].appended_positions();
    // Tasks are split at KV tile boundaries, so no two of them write the same tile.
    for (int64_t first = positions.begin, end = 0; first < positions.end; first = end) {
      end = Min(positions.end, RoundUp(first + 1, kKvTileTokens));
      append_tasks.push_back({&entries_[index], {first, end}});
    }
  }
  context_.worker_pool.Run(
      std::ssize(append_tasks), should_wake_workers, [&](int64_t index, int worker_index) {
        if (preemption_ != nullptr)
          context_.worker_states[worker_index].preemption_point.YieldIfRequested();
        AppendTokens(*append_tasks[index].first, append_tasks[index].second, {0, layer_.kv_heads});
      });
}

void BatchRun::AppendTokens(const BatchEntry& entry, Range positions, Range heads) const {
  const int64_t first = positions.begin - entry.appended_positions().begin;
  kernel_.append({context_.GetLayerPages(layer_, entry), entry.k.Tokens(first, positions.size()),
                  layer_.v_from_k ? TensorView() : entry.v.Tokens(first, positions.size()), heads,
                  positions.begin, entry.key_transform});
}

void BatchRun::RunPrefixItem(const WorkItem& item, WorkerState& worker) const {
  const RowTile& tile = plan_.prefix_stage.tiles[item.tile_index];
  ForEachToken(layer_, tile, [&](int64_t row, int64_t token, Range heads) {
    const QueryToken& query = plan_.prefix_tokens[token];
    FillQueryRows(entries_[query.entry_index], query.token_index, heads, worker.rows + row);
  });
  RunTask(MakeTask(tile, item, partials_.SliceFromRow(tile.first_partial_index), worker), worker);
}

void BatchRun::RunSuffixItem(const WorkItem& item, WorkerState& worker) {
  const RowTile& tile = plan_.suffix_stage.tiles[item.tile_index];
  const BatchEntry& entry = entries_[tile.entry_index];
  if (workspace_.is_append_fused[tile.entry_index] && item.split_index + 1 == tile.split_count) {
    AppendTokens(entry, entry.appended_positions(), tile.kv_heads);
  }
  ForEachToken(layer_, tile, [&](int64_t row, int64_t token, Range heads) {
    FillQueryRows(entry, token, heads, worker.rows + row);
    for (int64_t head = heads.begin; entry.mask.words != nullptr && head < heads.end; ++head) {
      QueryRow& query = worker.rows[row++];
      query.mask = entry.mask.GetRow(token, head);
      query.keys = query.mask.TrimToVisible(query.keys);
    }
  });
  const bool is_split = tile.split_count > 1;
  const PartialResults first_split =
      is_split ? partials_.SliceFromRow(tile.first_partial_index)
               : worker.result.ReservePartials(tile.row_count(), partials_.width);
  AttendTask task = MakeTask(tile, item, first_split, worker);
  task.out_prefetch_bytes = layer_.v_dim * GetElementSize(entry.out.type);
  task.tree_positions = entry.tree_positions;
  RunTask(task, worker);

  // The worker that completes a tile's last outstanding split merges them all.
  if (is_split &&
      ++std::atomic_ref(workspace_.completed_split_counts[item.tile_index]) < tile.split_count)
    return;
  ForEachToken(layer_, tile, [&](int64_t row, int64_t token, Range heads) {
    for (int64_t head = heads.begin; head < heads.end; ++head, ++row) {
      const bool needs_merge = is_split || tile.level_count > 0;
      const PartialResults result =
          needs_merge ? MergeSplits(tile, first_split, row) : first_split.SliceFromRow(row);
      const QueryRow& query = worker.rows[row];
      const bool has_visible_keys = query.keys.size() > 0;
      // With a softcap, the kernel has already added the offset to each score.
      if (has_visible_keys && layer_.softcap == 0) result.stats->max += query.score_offset;
      if (has_visible_keys && !std::isfinite(query.score_offset)) result.stats->sum = NAN;
      if (layer_.v_from_k)
        query.key_transform.RestoreValues(result.values, layer_.v_dim, result.stats->sum);
      kernel_.finalize(
          result, layer_.sinks.empty() ? kEmptySoftmaxStats : MakeSinkStats(layer_.sinks[head]),
          has_visible_keys, layer_.v_dim, entry.out.type, query.out);
      if (std::isnan(result.values[0]) && entry.has_nan_row != nullptr)
        std::atomic_ref(*entry.has_nan_row).store(true, std::memory_order_relaxed);
      if (entry.lse != nullptr)
        entry.lse[token * layer_.q_heads + head] = result.stats->ComputeLse();
    }
  });
}

// Fills one QueryRow for each of the query heads `heads` of `token`. The rows have no mask.
void BatchRun::FillQueryRows(const BatchEntry& entry, int64_t token, Range heads,
                             QueryRow* rows) const {
  const QueryKeyRange key_range = entry.GetKeyRange(layer_, token);
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    // Fields are set one by one, because assigning a whole QueryRow copies it through the stack,
    // which costs 5% of a short prefill.
    QueryRow& row = *rows++;
    row.q = entry.q.At(token, head);
    row.out = entry.out.At(token, head);
    row.q_type = entry.q.type;
    row.alibi_slope = layer_.alibi_slopes.empty() ? 0 : layer_.alibi_slopes[head];
    row.position = key_range.position;
    row.keys = key_range.keys;
    row.mask.words = nullptr;
    row.key_transform.values = nullptr;
    row.score_offset = 0;
    if (entry.key_transform.is_identity()) continue;
    row.key_transform = entry.key_transform.SelectHead(head / layer_.group_size());
    if (layer_.softcap > 0 || !layer_.sinks.empty() || entry.lse != nullptr)
      row.score_offset = ComputeScoreOffset(layer_, row);
  }
}

// Requires worker.rows to hold the tile's rows. `first_split` is the partial results of split 0.
AttendTask BatchRun::MakeTask(const RowTile& tile, const WorkItem& item,
                              const PartialResults& first_split, const WorkerState& worker) const {
  Range visible_keys;
  for (const QueryRow& row : std::span(worker.rows, tile.row_count()))
    visible_keys = visible_keys.BoundingRange(row.keys);
  return {.pages = context_.GetLayerPages(layer_, entries_[tile.entry_index]),
          .scale = layer_.scale,
          .softcap = layer_.softcap,
          .is_batch_invariant = context_.info.cascade_options.is_batch_invariant,
          .keys = item.keys.Intersect(visible_keys),
          .heads = tile.kv_heads,
          .rows_per_head = tile.rows.size(),
          .rows = worker.rows,
          .result = first_split.SliceFromRow(item.split_index * tile.row_count())};
}

// In batch-invariant mode, computes and merges one segment at a time, so that the result equals
// that of a split tile.
void BatchRun::RunTask(AttendTask task, WorkerState& worker) const {
  if (preemption_ != nullptr) task.checkpoint = &worker.preemption_point;
  const int64_t end = task.keys.end;
  if (task.is_batch_invariant) task.keys = ClipToFirstSegment(layer_, task.keys);
  kernel_.attend(task, worker.scratch);
  const PartialResults result = task.result;
  const int64_t row_count = task.heads.size() * task.rows_per_head;
  while (task.keys.end < end) {
    task.keys = ClipToFirstSegment(layer_, {task.keys.end, end});
    task.result = worker.segment_result.ReservePartials(row_count, result.width);
    kernel_.attend(task, worker.scratch);
    kernel_.merge(result, task.result, row_count);
  }
}

// Merges the row's partial results, from every cascade level and KV split, in key order. Returns
// the first of them, which accumulates the total.
PartialResults BatchRun::MergeSplits(const RowTile& tile, const PartialResults& first_split,
                                     int64_t row) const {
  PartialResults total{};
  const auto merge_tile_splits = [&](const RowTile& source_tile, const PartialResults& first) {
    if (total.values == nullptr) total = first;
    for (int64_t split_index = total.values == first.values ? 1 : 0;
         split_index < source_tile.split_count; ++split_index) {
      kernel_.merge(total, first.SliceFromRow(split_index * source_tile.row_count()), 1);
    }
  };
  for (int64_t level = 0; level < tile.level_count; ++level) {
    const PrefixRow prefix_row =
        plan_.prefix_rows[tile.first_prefix_row + row * tile.level_count + level];
    const RowTile& prefix_tile = plan_.prefix_stage.tiles[prefix_row.tile_index];
    merge_tile_splits(prefix_tile, partials_.SliceFromRow(prefix_tile.first_partial_index +
                                                          prefix_row.row_index));
  }
  merge_tile_splits(tile, first_split.SliceFromRow(row));
  return total;
}

}  // namespace attnd::cpu
