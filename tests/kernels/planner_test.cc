// Tests MakePlan on batches without common prefixes. cascade_test.cc covers the others.
#include "kernels/plan/planner.h"

#include <algorithm>
#include <map>

#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace attnd::test {
namespace {

PlanOptions MakePlanOptions(int worker_count) {
  return {.worker_count = worker_count,
          .max_tile_rows = 192,
          .row_alignment = 6,
          .key_alignment = 64,
          .min_split_keys = 256};
}

BatchEntry MakeEntry(int64_t length, int64_t query_count) {
  return {.length = length, .q = {.shape = {query_count}}};
}

LayerSpec MakeLlamaLayer() { return ValueOrDie(LayerSpec::Resolve({32, 8, 128}, DataType::kBf16)); }

TEST(Plan, CoversEachVisiblePairOnceAndSkipsHiddenKeys) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Layer layer{.kv_heads = DrawInteger(random, 1, 5), .qk_dim = 64};
    layer.q_heads = layer.kv_heads * DrawInteger(random, 1, 9);
    if (seed % 2 == 0) layer.window = DrawInteger(random, 1, 2000);
    if (seed % 3 == 0) layer.chunk = DrawInteger(random, 1, 2000);
    Batch batch{ValueOrDie(LayerSpec::Resolve(layer, DataType::kF16))};
    int64_t uncovered_pair_count = 0;
    for (int64_t entries_left = DrawInteger(random, 1, 4); entries_left > 0; --entries_left) {
      batch.entries.push_back(
          MakeEntry(DrawInteger(random, 0, 5000), DrawChoice(random, {0, 1, 1, 3, 100})));
      uncovered_pair_count += layer.q_heads * batch.entries.back().CountVisiblePairs(
                                                  batch.layer, batch.entries.back().query_tokens());
    }
    PlanOptions options = MakePlanOptions(DrawChoice(random, {1, 2, 16}));
    options.split_policy =
        DrawChoice(random, {SplitPolicy::kAnywhere, SplitPolicy::kAnywhere,
                            SplitPolicy::kAtEverySegmentOrNone, SplitPolicy::kAtEverySegment});
    options.max_split_keys = DrawChoice<int64_t>(random, {512, kMaxSequenceTokens});
    const Plan plan = MakePlan(batch, {}, options);

    // For each (entry, KV head, row), the key at which its next KV split must begin.
    std::map<std::tuple<int64_t, int64_t, int64_t>, int64_t> next_keys;
    for (const WorkItem& item : plan.suffix_stage.items) {
      const RowTile& tile = plan.suffix_stage.tiles[item.tile_index];
      ASSERT_LE(tile.row_count(), 192);
      ASSERT_TRUE(tile.split_count == 1 ||
                  tile.first_partial_index + tile.split_count * tile.row_count() <=
                      plan.partial_count);
      const auto get_visible_keys = [&](int64_t row) {
        return batch.entries[tile.entry_index]
            .GetKeyRange(batch.layer, row / batch.layer.group_size())
            .keys;
      };
      ASSERT_GE(item.keys.begin, get_visible_keys(tile.rows.begin).begin);
      ASSERT_LE(item.keys.end, get_visible_keys(tile.rows.end - 1).end);
      for (int64_t head = tile.kv_heads.begin; head < tile.kv_heads.end; ++head) {
        for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
          const Range visible_keys = get_visible_keys(row);
          const Range split_keys{std::max(visible_keys.begin, item.keys.begin),
                                 std::min(visible_keys.end, item.keys.end)};
          if (split_keys.size() <= 0) continue;
          int64_t& next_key =
              next_keys.try_emplace({tile.entry_index, head, row}, visible_keys.begin)
                  .first->second;
          ASSERT_EQ(split_keys.begin, next_key) << "seed " << seed;
          next_key = split_keys.end;
          uncovered_pair_count -= split_keys.size();
        }
      }
    }
    ASSERT_EQ(uncovered_pair_count, 0) << "seed " << seed;
  }
}

TEST(Plan, BalancesRaggedBatchAcrossWorkers) {
  Batch batch{MakeLlamaLayer(), std::vector(63, MakeEntry(1024, 1))};
  batch.entries.push_back(MakeEntry(65536, 1));
  for (const int worker_count : {2, 7, 16}) {
    const Plan plan = MakePlan(batch, {}, MakePlanOptions(worker_count));
    std::vector<double> worker_costs(worker_count);
    for (const WorkItem& item : plan.suffix_stage.items) {
      const RowTile& tile = plan.suffix_stage.tiles[item.tile_index];
      *std::ranges::min_element(worker_costs) += EstimateAttentionCost(
          batch.layer, tile.rows.size(), tile.kv_heads.size() * item.keys.size());
    }
    EXPECT_LT(std::ranges::max(worker_costs), 1.05 * plan.cost() / worker_count)
        << worker_count << " workers";
  }
}

TEST(Plan, SplitsRowsWhenKeysAreTooFewToSplit) {
  const Layer latent{.q_heads = 128, .kv_heads = 1, .qk_dim = 576, .v_dim = 512, .v_from_k = true};
  const Batch batch{ValueOrDie(LayerSpec::Resolve(latent, DataType::kBf16)), {MakeEntry(130, 1)}};
  for (const int worker_count : {1, 2, 4}) {
    EXPECT_EQ(std::ssize(MakePlan(batch, {}, MakePlanOptions(worker_count)).suffix_stage.items),
              worker_count);
  }
}

TEST(Plan, SplitsHeadsEquallyWithoutGuidedScheduling) {
  PlanOptions options = MakePlanOptions(512);
  options.max_tile_heads = 1;
  options.use_guided_scheduling = false;
  const Plan plan = MakePlan({MakeLlamaLayer(), {MakeEntry(131072, 1)}}, {}, options);
  ASSERT_EQ(plan.suffix_stage.tiles.size(), 8);
  for (const RowTile& tile : plan.suffix_stage.tiles) EXPECT_EQ(tile.split_count, 128);
}

TEST(Plan, ScratchSizeIsNotQuadraticInLength) {
  for (const int64_t length : {1 << 12, 1 << 15, 1 << 18}) {
    const Plan plan =
        MakePlan({MakeLlamaLayer(), {MakeEntry(length, length)}}, {}, MakePlanOptions(16));
    EXPECT_LE(plan.partial_count, 16 * 192 * 16) << length << " tokens";
    EXPECT_LE(std::ssize(plan.suffix_stage.items), length * 32 / 150) << length << " tokens";
  }
}

}  // namespace
}  // namespace attnd::test
