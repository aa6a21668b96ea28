// Tests FindCascadeLevels, and how the planner and the batch splitter use its levels.
#include "kernels/plan/cascade.h"

#include <deque>
#include <functional>
#include <map>
#include <set>

#include "kernels/plan/batch_splitter.h"
#include "kernels/plan/planner.h"
#include "kernels/plan/segments.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace attnd::test {
namespace {

constexpr int64_t kCascadePageTokens = 64;
constexpr CascadeOptions kCascadeOptions{kCascadePageTokens};
constexpr PlanOptions kCascadePlanOptions{.worker_count = 2,
                                          .max_tile_rows = 192,
                                          .max_prefix_tile_rows = 192,
                                          .row_alignment = 6,
                                          .key_alignment = 64,
                                          .min_split_keys = 256};

using BlockTable = std::vector<PageAddress>;

// Builds a batch that has block tables but no tensor data.
class BatchBuilder {
 public:
  explicit BatchBuilder(const Layer& layer = {32, 8, 128}, int64_t page_tokens = kCascadePageTokens)
      : batch{ValueOrDie(LayerSpec::Resolve(layer, DataType::kBf16))}, page_tokens_(page_tokens) {}

  // Returns `prefix` followed by enough new pages for `token_count` tokens.
  BlockTable ExtendTable(BlockTable prefix, int64_t token_count) {
    for (; token_count > 0; token_count -= page_tokens_) prefix.push_back(next_page_ += 1 << 20);
    return prefix;
  }

  // Adds an entry whose block table omits the pages before its first visible key.
  BatchEntry& AddEntry(const BlockTable& prefix, int64_t suffix_length, int64_t query_count = 1) {
    BatchEntry entry{.length = std::ssize(prefix) * page_tokens_ + suffix_length,
                     .q = {.shape = {query_count}}};
    entry.first_page = entry.GetAllVisibleKeys(batch.layer).begin / page_tokens_;
    const BlockTable full_table = ExtendTable(prefix, suffix_length);
    entry.pages =
        block_tables_.emplace_back(full_table.begin() + entry.first_page, full_table.end());
    return batch.entries.emplace_back(entry);
  }

  std::vector<CascadeLevel> FindLevels(const CascadeOptions& options = kCascadeOptions) const {
    return FindCascadeLevels(batch.layer, batch.entries, options);
  }

  Batch batch;

 private:
  const int64_t page_tokens_;
  PageAddress next_page_ = 0;
  std::deque<BlockTable> block_tables_;
};

auto IsLevel(Range keys, const std::vector<int64_t>& entries) {
  return testing::AllOf(testing::Field(&CascadeLevel::keys, keys),
                        testing::Field(&CascadeLevel::entry_indices, entries));
}

TEST(Cascade, FindsEachLevelOfPrefixTree) {
  BatchBuilder builder;
  const BlockTable root = builder.ExtendTable({}, 2048);
  const BlockTable branch = builder.ExtendTable(root, 4096);
  builder.AddEntry(branch, 10);
  builder.AddEntry({}, 9000);
  builder.AddEntry(root, 3000);
  builder.AddEntry(branch, 100);
  EXPECT_THAT(builder.FindLevels(),
              testing::ElementsAre(IsLevel({0, 2048}, {0, 2, 3}), IsLevel({2048, 6144}, {0, 3})));
  EXPECT_EQ(CountKeysSavedByCascade(builder.batch, kCascadeOptions), 2 * 2048 + 4096);
  EXPECT_EQ(CountKeysSavedByCascade(builder.batch, {}), 0);
}

TEST(Cascade, ShortLevelMergesIntoChildLevel) {
  BatchBuilder builder;
  const BlockTable root = builder.ExtendTable({}, 128);
  const BlockTable branch = builder.ExtendTable(root, 4096);
  builder.AddEntry(root, 5000);
  builder.AddEntry(branch, 1);
  builder.AddEntry(branch, 1);
  EXPECT_THAT(builder.FindLevels(), testing::ElementsAre(IsLevel({0, 4224}, {1, 2})));
}

TEST(Cascade, WindowsWithDifferentFirstPagesShareOverlap) {
  BatchBuilder builder({.q_heads = 32, .kv_heads = 8, .qk_dim = 128, .window = 4096});
  const BlockTable root = builder.ExtendTable({}, 8192);
  for (const int64_t suffix_length : {1000, 10, 5000, 300}) builder.AddEntry(root, suffix_length);
  EXPECT_THAT(builder.FindLevels(), testing::ElementsAre(IsLevel({4106, 8192}, {1, 3, 0})));
}

TEST(Cascade, LevelExcludesEntrySpecificKeys) {
  BatchBuilder builder;
  const BlockTable root = builder.ExtendTable({}, 4096);
  builder.AddEntry(root, 0);
  BatchEntry& other = builder.AddEntry(root, 0);
  const BatchEntry unmodified = other;
  const auto count_saved_keys = [&](auto modify) {
    modify(other = unmodified);
    return CountKeysSavedByCascade(builder.batch, kCascadeOptions);
  };
  const KeyMask mask(1, {3000, 4096});
  const QueryKeyRange node;
  EXPECT_EQ(count_saved_keys([](BatchEntry&) {}), 4096);
  EXPECT_EQ(count_saved_keys([](BatchEntry& entry) { entry.length = 4095; }), 4032);
  EXPECT_EQ(count_saved_keys([&](BatchEntry& entry) { entry.mask = mask.view(); }), 2944);
  EXPECT_EQ(count_saved_keys([&](BatchEntry& entry) { entry.tree_positions = {2050, {&node, 1}}; }),
            2048);
  EXPECT_EQ(count_saved_keys([](BatchEntry& entry) { entry.layer_offset = 64; }), 0);
  EXPECT_EQ(count_saved_keys([](BatchEntry& entry) { entry.q.shape.tokens = 100; }), 0);
}

TEST(Cascade, ForkChainHasBoundedLevelCount) {
  BatchBuilder builder({.q_heads = 1, .kv_heads = 1, .qk_dim = 64});
  BlockTable pages;
  for (int i = 0; i < 300; ++i) builder.AddEntry(pages = builder.ExtendTable(pages, 512), 1);
  EXPECT_LE(builder.FindLevels().size(), 32);
  EXPECT_GT(CountKeysSavedByCascade(builder.batch, kCascadeOptions), 0.9 * 512 * 299 * 300 / 2);
}

TEST(CascadePlan, ReadsEachSharedPageOnce) {
  BatchBuilder builder;
  const BlockTable root = builder.ExtendTable({}, 8192);
  const BlockTable branches[] = {builder.ExtendTable(root, 1024), builder.ExtendTable(root, 2048)};
  for (int i = 0; i < 32; ++i) builder.AddEntry(branches[i % 2], 128);
  const Plan plan = MakePlan(builder.batch, builder.FindLevels(), kCascadePlanOptions);
  std::set<std::pair<PageAddress, int64_t>> read_pages;
  for (const Stage* stage : {&plan.prefix_stage, &plan.suffix_stage}) {
    for (const WorkItem& item : stage->items) {
      const RowTile& tile = stage->tiles[item.tile_index];
      for (int64_t key = item.keys.begin; key < item.keys.end; key += kCascadePageTokens) {
        for (int64_t head = tile.kv_heads.begin; head < tile.kv_heads.end; ++head) {
          const PageAddress page =
              builder.batch.entries[tile.entry_index].pages[key / kCascadePageTokens];
          ASSERT_TRUE(read_pages.emplace(page, head).second);
        }
      }
    }
  }
  EXPECT_EQ(read_pages.size(), 8 * (8192 + 1024 + 2048 + 32 * 128) / kCascadePageTokens);
}

// Walks each row's KV splits in the order of a backend's merge, and checks that they cover the
// row's visible keys exactly once.
class PlanChecker {
 public:
  PlanChecker(const Batch& batch, const Plan& plan, int64_t page_tokens, bool is_segmented)
      : batch_(batch), plan_(plan), page_tokens_(page_tokens), is_segmented_(is_segmented) {
    for (const Stage* stage : {&plan.prefix_stage, &plan.suffix_stage}) {
      for (const WorkItem& item : stage->items)
        split_keys_[&stage->tiles[item.tile_index]].push_back(item.keys);
    }
  }

  // Returns the number of rows checked.
  int64_t CheckRows() {
    int64_t row_count = 0;
    for (const RowTile& tile : plan_.suffix_stage.tiles) {
      for (int64_t row = 0; row < tile.row_count(); ++row, ++row_count) CheckRow(tile, row);
    }
    return row_count;
  }

 private:
  // Returns the KV head of a tile row, and the row's index within that head.
  static std::pair<int64_t, int64_t> GetHeadAndRow(const RowTile& tile, int64_t row) {
    return {tile.kv_heads.begin + row / tile.rows.size(), tile.rows.begin + row % tile.rows.size()};
  }

  void CheckRow(const RowTile& tile, int64_t row) {
    const int64_t group_size = batch_.layer.group_size();
    const auto [head, entry_row] = GetHeadAndRow(tile, row);
    const BatchEntry& entry = batch_.entries[tile.entry_index];
    Range remaining_keys = visible_keys_ =
        entry.GetKeyRange(batch_.layer, entry_row / group_size).keys;
    for (int64_t level = 0; level < tile.level_count; ++level) {
      const PrefixRow prefix_row =
          plan_.prefix_rows.at(tile.first_prefix_row + row * tile.level_count + level);
      const RowTile& prefix_tile = plan_.prefix_stage.tiles.at(prefix_row.tile_index);
      const auto [prefix_head, prefix_head_row] = GetHeadAndRow(prefix_tile, prefix_row.row_index);
      const QueryToken query = plan_.prefix_tokens.at(prefix_head_row / group_size);
      ASSERT_EQ(std::tuple(query.entry_index, prefix_head,
                           query.token_index * group_size + prefix_head_row % group_size),
                std::tuple(tile.entry_index, head, entry_row));
      ConsumeSplits(prefix_tile, prefix_row.row_index, entry, true, remaining_keys);
    }
    ConsumeSplits(tile, row, entry, tile.level_count > 0, remaining_keys);
    ASSERT_EQ(remaining_keys.size(), 0);
  }

  // Checks that the tile's splits continue from the start of `remaining_keys` and read the same
  // pages as `entry`. Removes their keys from `remaining_keys`.
  void ConsumeSplits(const RowTile& tile, int64_t row, const BatchEntry& entry, bool is_cascaded,
                     Range& remaining_keys) {
    const BatchEntry& page_owner = batch_.entries[tile.entry_index];
    int64_t partial_index = tile.first_partial_index + row;
    for (const Range keys : split_keys_[&tile]) {
      ASSERT_TRUE(used_partial_indices_
                      .insert(std::exchange(partial_index, partial_index + tile.row_count()))
                      .second);
      ASSERT_LT(*used_partial_indices_.rbegin(), plan_.partial_count);
      if (is_segmented_ && is_cascaded) {
        ASSERT_EQ(ClipToFirstSegment(batch_.layer, keys), keys);
      }
      if (keys.size() > 0) {
        ASSERT_GE(keys.begin / page_tokens_, page_owner.first_page);
      }
      const Range attended_keys = keys.Intersect(visible_keys_);
      if (attended_keys.size() == 0) continue;
      ASSERT_EQ(attended_keys.begin, remaining_keys.begin);
      remaining_keys.begin = attended_keys.end;
      for (int64_t page = attended_keys.begin / page_tokens_;
           page * page_tokens_ < attended_keys.end; ++page) {
        ASSERT_EQ(page_owner.pages[page - page_owner.first_page],
                  entry.pages[page - entry.first_page]);
      }
    }
  }

  const Batch& batch_;
  const Plan& plan_;
  const int64_t page_tokens_;
  const bool is_segmented_;
  std::map<const RowTile*, std::vector<Range>> split_keys_;
  std::set<int64_t> used_partial_indices_;
  Range visible_keys_;  // The keys that the current row attends to.
};

TEST(CascadePlan, CoversEachRowsKeysOnceInOrder) {
  int cascade_batch_count = 0;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Layer layer{.kv_heads = DrawInteger(random, 1, 3), .qk_dim = 64};
    layer.q_heads = layer.kv_heads * DrawInteger(random, 1, 5);
    if (seed % 2 == 0) layer.window = DrawInteger(random, 100, 4000);
    if (seed % 3 == 0) layer.chunk = DrawInteger(random, 100, 4000);
    const CascadeOptions cascade_options{DrawChoice(random, {16, 64, 256}), seed % 5 == 0,
                                         seed % 7 != 0};
    BatchBuilder builder(layer, cascade_options.page_tokens);
    std::vector<BlockTable> prefixes(1);
    const auto pick_prefix = [&] {
      return prefixes[DrawInteger(random, 0, std::ssize(prefixes) - 1)];
    };
    while (prefixes.size() < 5)
      prefixes.push_back(builder.ExtendTable(pick_prefix(), DrawInteger(random, 1, 2500)));
    int64_t row_count = 0;
    for (int64_t entries_left = DrawInteger(random, 2, 20); entries_left > 0; --entries_left) {
      const int64_t query_count = DrawChoice(random, {0, 1, 1, 1, 3, 6, 40});
      builder.AddEntry(pick_prefix(), query_count + DrawChoice(random, {0, 3, 200, 1500}),
                       query_count);
      row_count += query_count * layer.q_heads;
    }
    PlanOptions options = kCascadePlanOptions;
    options.worker_count = DrawChoice(random, {1, 2, 16});
    options.max_prefix_tile_rows = DrawChoice(random, {4, 16, 192});
    options.always_store_partials = true;
    if (cascade_options.is_batch_invariant)
      options.split_policy = SplitPolicy::kAtEverySegmentOrNone;
    const Plan plan = MakePlan(builder.batch, builder.FindLevels(cascade_options), options);
    cascade_batch_count += plan.prefix_stage.items.empty() ? 0 : 1;
    EXPECT_EQ(PlanChecker(builder.batch, plan, cascade_options.page_tokens,
                          cascade_options.is_batch_invariant)
                  .CheckRows(),
              row_count);
    ASSERT_FALSE(HasFailure());
  }
  EXPECT_GT(cascade_batch_count, 150) << "expected most batches to have a prefix stage";
}

BatchSplitter MakeSplitter(const Batch& batch) {
  BatchSplitter splitter(batch.layer);
  for (const BatchEntry& entry : batch.entries) splitter.AddEntry(entry);
  CascadeFinder finder(kCascadeOptions);
  splitter.GroupByPrefix(finder);
  return splitter;
}

// Returns the entry count and the saved key count of each micro-batch.
std::vector<std::pair<size_t, int64_t>> SplitIntoMicroBatches(const Batch& batch, double budget) {
  std::vector<std::pair<size_t, int64_t>> micro_batches;
  for (BatchSplitter splitter = MakeSplitter(batch); !splitter.is_exhausted();) {
    Batch micro_batch{batch.layer};
    splitter.TakeMicroBatch(budget, micro_batch);
    micro_batches.emplace_back(micro_batch.entries.size(),
                               CountKeysSavedByCascade(micro_batch, kCascadeOptions));
  }
  return micro_batches;
}

TEST(CascadeMicroBatches, CostMatchesPlanCost) {
  BatchBuilder builder;
  const BlockTable root = builder.ExtendTable({}, 8192);
  const BlockTable branch = builder.ExtendTable(root, 4096);
  for (int i = 0; i < 32; ++i) builder.AddEntry(i < 2 ? branch : root, 128, 1 + i % 2);
  const double planned_cost =
      MakePlan(builder.batch, builder.FindLevels(), kCascadePlanOptions).cost();
  EXPECT_NEAR(MakeSplitter(builder.batch).remaining_cost(), planned_cost, 0.02 * planned_cost);
}

TEST(CascadeMicroBatches, GroupInterleavedEntriesByPrefixOverBudget) {
  BatchBuilder builder;
  const BlockTable roots[] = {builder.ExtendTable({}, 65536), builder.ExtendTable({}, 65536)};
  for (int i = 0; i < 80; ++i) builder.AddEntry(roots[i % 2], 128);
  // The 40 entries of each prefix form two micro-batches.
  const std::pair<size_t, int64_t> first_micro_batch{16, 15 * 65536};
  const std::pair<size_t, int64_t> second_micro_batch{24, 23 * 65536};
  EXPECT_THAT(SplitIntoMicroBatches(builder.batch, 1),
              testing::ElementsAre(first_micro_batch, second_micro_batch, first_micro_batch,
                                   second_micro_batch));
}

TEST(CascadeMicroBatches, DoNotGroupEntriesWithShortCommonPrefix) {
  BatchBuilder builder;
  const BlockTable root = builder.ExtendTable({}, 4096);
  for (int i = 0; i < 20; ++i) builder.AddEntry(root, 30000);
  ASSERT_EQ(builder.FindLevels().size(), 1);
  EXPECT_EQ(SplitIntoMicroBatches(builder.batch, 1).size(), 20);
}

TEST(PlanCache, ReusesValueOnlyForSameTablesAndShapes) {
  BatchBuilder builder;
  const BlockTable root = builder.ExtendTable({}, 4096);
  for (const uint64_t version : {1, 2}) builder.AddEntry(root, 100).table_version = version;
  PlanCache<int> cache;
  int compute_count = 0;
  const auto is_computed_after = [&](const std::function<void(Batch&)>& change_batch) {
    Batch batch = builder.batch;
    change_batch(batch);
    const int previous_count = compute_count;
    return cache.GetOrCompute(batch.layer, batch.entries, [&] { return ++compute_count; }) >
           previous_count;
  };
  EXPECT_TRUE(is_computed_after([](Batch&) {}));
  EXPECT_TRUE(is_computed_after([](Batch& batch) { batch.entries[1].table_version = 3; }));
  EXPECT_TRUE(is_computed_after([](Batch& batch) { batch.entries[1].layer_offset = 64; }));
  EXPECT_TRUE(is_computed_after([](Batch& batch) { --batch.entries[1].length; }));
  EXPECT_TRUE(is_computed_after([](Batch& batch) { batch.entries[1].q.shape.tokens = 2; }));
  EXPECT_TRUE(is_computed_after([](Batch& batch) { batch.entries[1].k.shape.tokens = 1; }));
  EXPECT_TRUE(is_computed_after([](Batch& batch) { batch.layer.window = 100; }));
  for (int attempt = 0; attempt < 2; ++attempt)
    EXPECT_TRUE(is_computed_after([](Batch& batch) { batch.entries[1].table_version = 0; }));
  // This is the next layer of the first batch's forward pass.
  EXPECT_FALSE(is_computed_after([](Batch& batch) {
    batch.layer.sinks.assign(32, 1);
    for (BatchEntry& entry : batch.entries) entry.layer_offset = 4096;
  }));
}

}  // namespace
}  // namespace attnd::test
