#include "kernels/plan/planner.h"

#include <algorithm>

#include "kernels/plan/segments.h"

namespace attnd {
namespace {

// Returns the chunk size that divides `total` evenly into the fewest chunks of at most `max_size`.
int64_t GetBalancedChunkSize(int64_t total, int64_t max_size) {
  return CeilDiv(total, CeilDiv(total, max_size));
}

double EstimateTileCost(const LayerSpec& layer, const RowTile& tile, int64_t key_count) {
  return EstimateAttentionCost(layer, tile.rows.size(), tile.kv_heads.size() * key_count);
}

// Returns how many of `keys` the next KV split takes under guided self-scheduling: a split costs at
// most half of one worker's share of `remaining_cost`. Only the last tiles are therefore split, and
// their splits get progressively smaller.
int64_t GetGuidedSplitSize(Range keys, double cost_per_key, double remaining_cost,
                           const PlanOptions& options) {
  if (options.worker_count == 1) return keys.size();
  const double keys_in_budget = std::min<double>(
      remaining_cost / (2 * options.worker_count) / cost_per_key, kMaxSequenceTokens);
  const int64_t target_size =
      std::max(static_cast<int64_t>(keys_in_budget), options.min_split_keys);
  const int64_t aligned_size =
      RoundUp(keys.begin + target_size, options.key_alignment) - keys.begin;
  return keys.size() - aligned_size < options.min_split_keys ? keys.size() : aligned_size;
}

class Planner {
 public:
  Planner(const Batch& batch, const PlanOptions& options)
      : entries_(batch.entries), layer_(batch.layer), options_(options) {}

  Plan BuildPlan(std::span<const CascadeLevel> levels) && {
    if (!levels.empty()) {
      AddPrefixTiles(levels);
      SplitTiles(plan_.prefix_stage, /*is_prefix_stage=*/true);
    }
    AddSuffixTiles();
    SplitTiles(plan_.suffix_stage, /*is_prefix_stage=*/false);
    return std::move(plan_);
  }

 private:
  // The part of one entry's attention that the prefix stage computes.
  struct EntryPrefix {
    int64_t end_key = 0;
    int64_t level_count = 0;
    // Where the entry's [KV head][row][level] array starts in Plan::prefix_rows.
    int64_t first_prefix_row = 0;
    int64_t next_level = 0;  // The number of its levels that have tiles so far.
  };
  // The keys that some query tokens attend to, and an entry whose block table covers them.
  struct TileKeys {
    int64_t entry_index;
    Range keys;
  };

  // Returns the entry's rows per KV head.
  int64_t CountRows(int64_t entry_index) const {
    return entries_[entry_index].query_tokens().size() * group_size_;
  }
  EntryPrefix GetPrefix(int64_t entry_index) const {
    return prefixes_.empty() ? EntryPrefix() : prefixes_[entry_index];
  }

  // A memory-bound tile takes several KV heads, because they are adjacent in a page and long
  // sequential reads are faster. The count is limited so that every worker can still get an item.
  int64_t ChooseHeadsPerTile(int64_t row_count, int64_t key_count, int64_t max_rows,
                             double stage_cost) const {
    if (row_count > kMemoryBoundRows) return 1;
    const int64_t min_split_size = options_.split_policy == SplitPolicy::kAnywhere
                                       ? options_.min_split_keys
                                       : GetSegment(layer_, 0).size();
    const double min_split_cost =
        EstimateAttentionCost(layer_, row_count, std::clamp<int64_t>(key_count, 1, min_split_size));
    const double max_heads =
        std::min<double>(stage_cost / (2 * options_.worker_count) / min_split_cost,
                         static_cast<double>(options_.max_tile_heads));
    return GetBalancedChunkSize(layer_.kv_heads,
                                Max(1, Min(max_rows / row_count, static_cast<int64_t>(max_heads))));
  }

  // When there are too few keys to split, smaller tiles are the only way to occupy every worker.
  int64_t ChooseRowsPerTile(int64_t row_count, int64_t key_count, int64_t max_rows,
                            double stage_cost) const {
    if (options_.use_guided_scheduling && key_count > 0 &&
        key_count < 2 * options_.min_split_keys) {
      const double row_cost =
          EstimateAttentionCost(layer_, kMemoryBoundRows, key_count) / kMemoryBoundRows;
      const double rows_per_worker =
          std::min(stage_cost / options_.worker_count / row_cost, static_cast<double>(max_rows));
      max_rows =
          Min(max_rows, Max(2 * kMemoryBoundRows, static_cast<int64_t>(rows_per_worker) + 1));
    }
    return RoundUp(GetBalancedChunkSize(row_count, max_rows), options_.row_alignment);
  }

  // Tiles the rows of `tokens`, and adds one unsplit work item per tile. `get_tile_keys` maps a
  // range of tokens to their TileKeys.
  template <class GetTileKeys>
  void AddTiles(Range tokens, GetTileKeys get_tile_keys, int64_t max_rows, double stage_cost,
                Stage& stage) const {
    const Range rows{tokens.begin * group_size_, tokens.end * group_size_};
    const int64_t key_count = get_tile_keys(tokens).keys.size();
    const int64_t rows_per_tile =
        Min(max_rows, ChooseRowsPerTile(rows.size(), key_count, max_rows, stage_cost));
    const int64_t heads_per_tile = ChooseHeadsPerTile(rows.size(), key_count, max_rows, stage_cost);
    for (int64_t head = 0; head < layer_.kv_heads; head += heads_per_tile) {
      for (int64_t first_row = rows.begin; first_row < rows.end; first_row += rows_per_tile) {
        const int64_t end_row = Min(rows.end, first_row + rows_per_tile);
        const TileKeys tile_keys =
            get_tile_keys(Range{first_row / group_size_, CeilDiv(end_row, group_size_)});
        stage.items.push_back({std::ssize(stage.tiles), 0, tile_keys.keys});
        stage.tiles.push_back({tile_keys.entry_index,
                               {head, Min(layer_.kv_heads, head + heads_per_tile)},
                               {first_row, end_row}});
        stage.cost += EstimateTileCost(layer_, stage.tiles.back(), tile_keys.keys.size());
      }
    }
  }

  void AddPrefixTiles(std::span<const CascadeLevel> levels) {
    prefixes_.resize(entries_.size());
    double stage_cost = 0;
    for (const CascadeLevel& level : levels) {
      for (const int64_t entry_index : level.entry_indices) {
        prefixes_[entry_index].end_key = level.keys.end;
        ++prefixes_[entry_index].level_count;
      }
      stage_cost += EstimateAttentionCost(layer_, level.query_token_count * group_size_,
                                          layer_.kv_heads * level.keys.size());
    }
    int64_t prefix_row_count = 0;
    for (int64_t entry_index = 0; entry_index < std::ssize(entries_); ++entry_index) {
      EntryPrefix& prefix = prefixes_[entry_index];
      prefix.first_prefix_row = prefix_row_count;
      prefix_row_count += layer_.kv_heads * CountRows(entry_index) * prefix.level_count;
    }
    plan_.prefix_rows.resize(prefix_row_count);
    for (const CascadeLevel& level : levels) AddLevelTiles(level, stage_cost);
  }

  void AddLevelTiles(const CascadeLevel& level, double stage_cost) {
    std::vector<QueryToken>& tokens = plan_.prefix_tokens;
    const int64_t first_token = std::ssize(tokens);
    for (const int64_t entry_index : level.entry_indices) {
      for (int64_t token = 0; token < entries_[entry_index].query_tokens().end; ++token) {
        tokens.push_back({entry_index, token});
      }
    }
    const auto get_tile_keys = [&](Range tile_tokens) {
      Range keys;
      for (const QueryToken& query :
           std::span(tokens).subspan(tile_tokens.begin, tile_tokens.size())) {
        const Range visible_keys =
            entries_[query.entry_index].GetKeyRange(layer_, query.token_index).keys;
        keys = keys.BoundingRange(visible_keys.Intersect(level.keys));
      }
      // A level's entries are sorted by their first visible key, so the block table of the tile's
      // first entry covers the keys of the others.
      return TileKeys{tokens[tile_tokens.begin].entry_index, keys};
    };
    int64_t tile_index = std::ssize(plan_.prefix_stage.tiles);
    AddTiles({first_token, std::ssize(tokens)}, get_tile_keys, options_.max_prefix_tile_rows,
             stage_cost, plan_.prefix_stage);
    for (; tile_index < std::ssize(plan_.prefix_stage.tiles); ++tile_index)
      RecordPrefixRows(tile_index);
    for (const int64_t entry_index : level.entry_indices) ++prefixes_[entry_index].next_level;
  }

  // Fills the elements of Plan::prefix_rows that refer to one prefix-stage tile.
  void RecordPrefixRows(int64_t tile_index) {
    const RowTile& tile = plan_.prefix_stage.tiles[tile_index];
    PrefixRow prefix_row{static_cast<int32_t>(tile_index), 0};
    for (int64_t head = tile.kv_heads.begin; head < tile.kv_heads.end; ++head) {
      for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row, ++prefix_row.row_index) {
        const auto [entry_index, token] = plan_.prefix_tokens[row / group_size_];
        const EntryPrefix& prefix = prefixes_[entry_index];
        const int64_t entry_row =
            head * CountRows(entry_index) + token * group_size_ + row % group_size_;
        plan_.prefix_rows[prefix.first_prefix_row + entry_row * prefix.level_count +
                          prefix.next_level] = prefix_row;
      }
    }
  }

  // Returns the visible keys of `tokens` that the prefix stage does not cover.
  Range GetSuffixKeys(int64_t entry_index, Range tokens) const {
    const Range suffix{GetPrefix(entry_index).end_key, INT64_MAX};
    return entries_[entry_index].GetVisibleKeys(layer_, tokens).Intersect(suffix);
  }

  void AddSuffixTiles() {
    double stage_cost = 0;
    for (int64_t entry_index = 0; entry_index < std::ssize(entries_); ++entry_index) {
      const Range keys = GetSuffixKeys(entry_index, entries_[entry_index].query_tokens());
      stage_cost +=
          EstimateAttentionCost(layer_, CountRows(entry_index), layer_.kv_heads * keys.size());
    }
    for (int64_t entry_index = 0; entry_index < std::ssize(entries_); ++entry_index) {
      if (CountRows(entry_index) == 0) continue;
      const auto get_tile_keys = [&](Range tokens) {
        return TileKeys{entry_index, GetSuffixKeys(entry_index, tokens)};
      };
      AddTiles(entries_[entry_index].query_tokens(), get_tile_keys, options_.max_tile_rows,
               stage_cost, plan_.suffix_stage);
    }
    for (RowTile& tile : plan_.suffix_stage.tiles) {
      const EntryPrefix prefix = GetPrefix(tile.entry_index);
      const int64_t first_row = tile.kv_heads.begin * CountRows(tile.entry_index) + tile.rows.begin;
      tile.level_count = prefix.level_count;
      tile.first_prefix_row = prefix.first_prefix_row + first_row * prefix.level_count;
    }
  }

  // Sorts the stage's items by decreasing cost, replaces each with its KV splits, and assigns the
  // indices of their partial results.
  void SplitTiles(Stage& stage, bool is_prefix_stage) {
    const auto estimate_cost = [&](const WorkItem& item) {
      return EstimateTileCost(layer_, stage.tiles[item.tile_index], item.keys.size());
    };
    std::vector<WorkItem> unsplit_items;
    unsplit_items.swap(stage.items);
    std::ranges::sort(unsplit_items, {}, [&](const WorkItem& item) {
      return std::pair(-estimate_cost(item), item.tile_index);
    });

    stage.items.reserve(unsplit_items.size());
    double remaining_cost = stage.cost;
    const int forced_count = options_.forced_split_count;
    for (const WorkItem& item : unsplit_items) {
      RowTile& tile = stage.tiles[item.tile_index];
      const double cost_per_key = EstimateTileCost(layer_, tile, 1);
      // Batch invariance requires merging a row's segments one at a time, starting from its first.
      // A tile that has only some of the row's keys must therefore keep its segments separate.
      const bool must_split_segments = options_.split_policy == SplitPolicy::kAtEverySegment ||
                                       is_prefix_stage || tile.level_count > 0;
      Range remaining_keys = item.keys;
      for (tile.split_count = 0;
           tile.split_count < Max(1, forced_count) || remaining_keys.size() > 0;) {
        int64_t split_size =
            forced_count > 0
                ? remaining_keys.size() / Max(1, forced_count - tile.split_count)
                : GetGuidedSplitSize(remaining_keys, cost_per_key, remaining_cost, options_);
        if (options_.split_policy == SplitPolicy::kAnywhere) {
          split_size = Min(split_size, options_.max_split_keys);
        } else if (must_split_segments || split_size < item.keys.size()) {
          split_size = ClipToFirstSegment(layer_, remaining_keys).size();
        }
        stage.items.push_back({item.tile_index,
                               tile.split_count++,
                               {remaining_keys.begin, remaining_keys.begin + split_size}});
        remaining_keys.begin += split_size;
        if (options_.use_guided_scheduling) remaining_cost -= estimate_cost(stage.items.back());
      }
      if (tile.split_count > 1 || is_prefix_stage || options_.always_store_partials) {
        tile.first_partial_index = plan_.partial_count;
        plan_.partial_count += tile.split_count * tile.row_count();
      }
    }
  }

  const std::span<const BatchEntry> entries_;
  const LayerSpec& layer_;
  const PlanOptions& options_;
  const int64_t group_size_ = layer_.group_size();
  std::vector<EntryPrefix> prefixes_;  // One per entry, or empty if there is no prefix stage.
  Plan plan_;
};

}  // namespace

Plan MakePlan(const Batch& batch, std::span<const CascadeLevel> cascade_levels,
              const PlanOptions& options) {
  return Planner(batch, options).BuildPlan(cascade_levels);
}

}  // namespace attnd
