// Tests the engine's block pools: capacity, leases, tenants, plans, errors and relocation.
#include <atomic>
#include <thread>

#include "kernels/plan/cascade.h"
#include "tests/support/pool_tester.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

constexpr int64_t kMeanBlockBytes = kPoolBytes / (kPoolTokens / kPageTokens);

// The device has 32 blocks of the one-layer mean model, and the lease is 60 s.
class BlockPoolTest : public testing::Test {
 protected:
  absl::StatusOr<BlockPoolInfo> Reserve(int64_t block_count, const std::string& tenant = "") {
    return engine_.Call(ReserveBlockPoolCall{layout_, block_count}, {.tenant = tenant});
  }
  int64_t GetMaxBlockCount(const std::string& tenant = "") {
    return ValueOrDie(engine_.Call(GetMaxBlockCountCall{layout_}, {.tenant = tenant})).block_count;
  }
  void CreateModel(const ModelSpec& spec, const std::string& tenant = "") {
    ValueOrDie(engine_.Call(ModelCall{ModelCall::Operation::kCreate, {spec}}, {.tenant = tenant}));
  }
  void AdvanceSeconds(int second_count) {
    for (int elapsed = 0; elapsed < second_count; ++elapsed) {
      ++clock_seconds_;
      engine_.ExpireLeases();
    }
  }

  std::atomic<int> clock_seconds_ = 0;
  MeanServer server_{MakeMeanModel(), MakeSmallBackend(), {.now = [this] {
                       return Clock::time_point(std::chrono::seconds(clock_seconds_));
                     }}};
  Engine& engine_ = *server_.engine;
  const BlockPoolLayout layout_{"mean", {{.block_tokens = kPageTokens}}};
};

TEST_F(BlockPoolTest, MaxBlockCountIsExactlyWhatFits) {
  Sequence sequence = server_.OpenSequence();
  ValueOrDie(RunPrefill(server_.model, {&sequence}, MakeConsecutiveValues(0, 40)));
  ASSERT_EQ(GetMaxBlockCount(), 29);
  EXPECT_THAT(GetErrorReasons(Reserve(30).status()), ElementsAre(Reason::kCacheFull));
  EXPECT_THAT(GetErrorReasons(Reserve(33).status()), ElementsAre(Reason::kCanNeverFit));
  EXPECT_TRUE(FailsWith(Reserve(0), kInvalidArgument, "block_count is 0"));
  const RawBlockPool pool(engine_, 29);
  EXPECT_EQ(pool.info().block_bytes, kMeanBlockBytes);
  EXPECT_EQ(GetMaxBlockCount(), 0);
  pool.Release();
  EXPECT_EQ(GetMaxBlockCount(), 29);
}

TEST_F(BlockPoolTest, BlockTakesBytesOfLargestGroup) {
  Layer reader = MakeMeanLayer();
  reader.kv_from_layer = 0;
  CreateModel({.name = "four",
               .layers = {MakeMeanLayer(), MakeMeanLayer(), MakeMeanLayer(), reader},
               .kv_type = DataType::kF32});
  const auto describe = [&](std::vector<BlockGroup> groups) {
    return engine_.RunBlockPoolCall(GetMaxBlockCountCall{{"four", std::move(groups)}});
  };
  EXPECT_EQ(ValueOrDie(describe({{{}, 16}})).block_bytes, 3 * kMeanBlockBytes);
  EXPECT_EQ(ValueOrDie(describe({{{0, 3}, 32}, {{1, 2}, 16}})).block_bytes, 2 * kMeanBlockBytes);
  EXPECT_EQ(ValueOrDie(describe({{{}, 1024}})).block_count, 0);
  for (const auto& [groups, message] : std::vector<std::pair<std::vector<BlockGroup>, std::string>>{
           {{}, "the number of groups is 0"},
           {{{{}, 24}}, "groups[0].block_tokens is 24; expected a multiple of page_tokens, 16"},
           {{{{}, 0}}, "groups[0].block_tokens is 0"},
           {{{{0, 1, 3}, 16}}, "layer 2 is in no group"},
           {{{{0, 1, 2, 4}, 16}}, "groups[0].layers has 4; expected 0 to 3"},
           {{{{0, 1, 2, 3}, 16}, {{}, 16}}, "groups[1].layers is empty"},
           {{{{0, 1, 3}, 16}, {{1, 2}, 16}}, "groups[1].layers has 1, which is already in group 0"},
           {{{{0, 1}, 16}, {{2, 3}, 16}}, "layer 3 is in group 1; expected group 0"}}) {
    EXPECT_TRUE(FailsWith(describe(groups), kInvalidArgument, message));
  }
}

TEST_F(BlockPoolTest, RepeatedReservationReturnsSamePool) {
  ReserveBlockPoolCall call{layout_, 20, "sixteen or more bytes"};
  const std::string handle = ValueOrDie(engine_.RunBlockPoolCall(call)).handle;
  EXPECT_EQ(ValueOrDie(engine_.RunBlockPoolCall(call)).handle, handle);
  EXPECT_EQ(GetMaxBlockCount(), 12);
  call.block_count = 2;
  EXPECT_TRUE(FailsWith(engine_.RunBlockPoolCall(call), kInvalidArgument, "request_id"));
  CreateModel(MakeMeanModel(), "other");
  EXPECT_NE(ValueOrDie(engine_.Call(call, {.tenant = "other"})).handle, handle);
}

TEST_F(BlockPoolTest, OnlyUnusedPoolsExpire) {
  RawBlockPool idle(engine_, 1);
  RawBlockPool active(engine_, 2);
  const RawBlockPool renewed(engine_, 4);
  AdvanceSeconds(50);
  active.FillBlock(0, 1);
  ValueOrDie(engine_.RunSequenceCall(RenewCall{{renewed.info().handle}}));
  ValueOrDie(engine_.Call(RenewCall{{idle.info().handle}}, {.tenant = "other"}));
  AdvanceSeconds(10);
  EXPECT_EQ(server_.CountUsedPages(), 7);
  AdvanceSeconds(1);
  EXPECT_EQ(server_.CountUsedPages(), 6);
  EXPECT_EQ(ValueOrDie(engine_.GetUsage()).expired_block_pool_count, 1);
  const absl::Status status = idle.Attend(idle.MakePlan({{{0}, 1, 1}})).status();
  EXPECT_TRUE(FailsWith(status, kNotFound, "there is no block pool"));
  EXPECT_THAT(GetErrorReasons(status), ElementsAre(Reason::kUnknownHandle));
}

TEST_F(BlockPoolTest, PoolCountsAgainstQuota) {
  engine_.SetQuota("small", 5 * kMeanBlockBytes);
  CreateModel(MakeMeanModel(), "small");
  ValueOrDie(Reserve(2, "small"));
  EXPECT_EQ(GetMaxBlockCount("small"), 3);
  EXPECT_THAT(GetErrorReasons(Reserve(4, "small").status()), ElementsAre(Reason::kQuota));
  ValueOrDie(Reserve(3, "small"));
  engine_.SetQuota("small", 0);
  EXPECT_EQ(GetMaxBlockCount("small"), 0);
}

TEST_F(BlockPoolTest, OtherTenantCannotUseListOrReleasePool) {
  RawBlockPool pool(engine_, 2);
  pool.FillBlock(0, 7);
  const std::string& handle = pool.info().handle;
  const CallContext other{.tenant = "other"};
  CreateModel(MakeMeanModel(), other.tenant);
  MeanTensors tensors({1});
  Step step = tensors.ToStep({});
  step.pool = pool.MakePlan({{{0}, 1, 1}});
  EXPECT_TRUE(
      FailsWith(engine_.RunStep(step, other, [&](Shape) { return step.output; }), kNotFound));
  EXPECT_TRUE(FailsWith(engine_.Call(CopySlotsCall{handle, 0, {16}, {0}}, other), kNotFound));
  EXPECT_THAT(ValueOrDie(engine_.ListSequences({}, other)), testing::IsEmpty());
  EXPECT_TRUE(FailsWith(engine_.RemoveSequences({handle.substr(0, 16)}, other), kNotFound));
  ValueOrDie(engine_.Call(ReleaseCall{{handle}}, other));
  EXPECT_EQ(pool.ReadBlockMean(0), 7);
}

TEST_F(BlockPoolTest, NewPoolShowsNoBytesOfFreedSequenceOrPool) {
  Sequence sequence = server_.OpenSequence();
  ValueOrDie(RunPrefill(server_.model, {&sequence}, std::vector<float>(kPoolTokens, 9)));
  ValueOrDie(sequence.Release());
  for (int round = 0; round < 2; ++round) {
    RawBlockPool pool(engine_, 32);
    ValueOrDie(pool.CopySlots({5L * kPageTokens}, {0}));
    for (int32_t block = 0; block < 32; ++block) {
      ASSERT_EQ(pool.ReadBlockMean(block), 0) << block;
      pool.FillBlock(block, 9);
    }
    pool.Release();
  }
}

TEST_F(BlockPoolTest, PoolIsListedAndBlocksDeletionOfItsModel) {
  const RawBlockPool pool(engine_, 3);
  AdvanceSeconds(5);
  const std::vector<SequenceSummary> summaries = ValueOrDie(engine_.ListSequences({"mean"}, {}));
  const std::string id = pool.info().handle.substr(0, 16);
  EXPECT_THAT(summaries, ElementsAre(testing::FieldsAre(id, "mean", 48, 3 * kMeanBlockBytes,
                                                        std::chrono::seconds(5), false, 3)));
  EXPECT_THAT(ValueOrDie(engine_.ListSequences({.after = id}, {})), testing::IsEmpty());
  const ModelCall deletion{.operation = ModelCall::Operation::kDelete, .names = {"mean"}};
  EXPECT_TRUE(FailsWith(engine_.RunModelCall(deletion), kFailedPrecondition, "1 block pools"));
  ValueOrDie(engine_.RemoveSequences({id}, {}));
  ValueOrDie(engine_.RunModelCall(deletion));
  EXPECT_EQ(server_.CountUsedPages(), 0);
}

TEST_F(BlockPoolTest, InvalidStepChangesNothing) {
  RawBlockPool pool(engine_, 4);
  pool.FillBlock(1, 7);
  // Each plan starts with a valid row that would overwrite a slot of block 1.
  const PoolRow valid_row{{1}, 3, 1};
  for (const auto& [row, message] : std::vector<std::pair<PoolRow, std::string>>{
           {{{0, 4}, 17, 1}, "block_tables[1][1] is 4; expected a block id from 0 to 3"},
           {{{-1, 0}, 17, 1}, "block_tables[1][0] is -1"},
           {{{0}, 17, 1}, "block_ids has 2 values; expected 3"},
           {{{0}, -1, 1}, "context_lengths[1] is -1"},
           {{{0}, 1, 2}, "query_counts[1] is 2; expected 0 to its context length, 1"},
           {{{0}, 1, -1}, "query_counts[1] is -1"},
           {{{0}, 2, 2}, "q has 2 tokens; expected 3, the sum of query_counts"},
           {{{0, 1}, 19, 1}, "rows 0 and 1 both write offset 2 of block 1"}}) {
    EXPECT_TRUE(FailsWith(pool.WriteAndAttend(pool.MakePlan({valid_row, row}), {1, 1}),
                          kInvalidArgument, message));
  }
  const auto fails_with = [&](const PoolStep& step, float value, const std::string& message) {
    return FailsWith(pool.WriteAndAttend(step, {value}), kInvalidArgument, message);
  };
  PoolStep step = pool.MakePlan({valid_row});
  EXPECT_TRUE(fails_with(step, NAN, "v holds"));
  step.first_token = 1;
  EXPECT_TRUE(fails_with(step, 1, "first_token is 1"));
  step.plan_id = 0;
  EXPECT_TRUE(fails_with(step, 1, "plan_id is 0"));
  EXPECT_TRUE(fails_with(pool.MakePlan({valid_row}, /*group=*/1), 1, "group is 1"));
  EXPECT_TRUE(fails_with(pool.MakePlan({}), 1, "the number of rows is 0"));
  EXPECT_TRUE(FailsWith(pool.CopySlots({0, 64}, {16, 17}), kInvalidArgument, "source_slots[1]"));
  EXPECT_TRUE(FailsWith(pool.CopySlots({0, 1}, {16, 16}), kInvalidArgument, "slots[1] is 16"));
  EXPECT_TRUE(FailsWith(pool.CopySlots({0, 1}, {16, 0}), kInvalidArgument, "slots[1] is 0"));
  EXPECT_TRUE(FailsWith(pool.CopySlots({0}, {16, 17}), kInvalidArgument, "has 2 values"));
  EXPECT_EQ(pool.ReadBlockMean(1), 7);
  // Rows may have the same slots if the step writes nothing.
  EXPECT_THAT(ValueOrDie(pool.Attend(pool.MakePlan({valid_row, valid_row}), 2)),
              ElementsNear({7, 7}));
}

TEST_F(BlockPoolTest, StepMustMatchModelAndGroupOfItsPool) {
  CreateModel(
      {.name = "two", .layers = {MakeMeanLayer()}, .kv_type = DataType::kF32, .layer_count = 2});
  RawBlockPool pool(engine_, 1, {"two", {{{0}, 16}, {{1}, 16}}});
  const PoolStep plan = pool.MakePlan({{{0}, 1, 1}});
  EXPECT_TRUE(FailsWith(pool.Attend(plan, 1, /*layer=*/1), kInvalidArgument, "is in group 1"));
  EXPECT_TRUE(FailsWith(RawBlockPool(engine_, 1).Attend(plan), kInvalidArgument, "belongs to"));
}

TEST_F(BlockPoolTest, StoredPlanRunsOnItsOwnTablesUntilEvicted) {
  RawBlockPool pool(engine_, 9);
  for (int32_t block = 0; block < 9; ++block) pool.FillBlock(block, static_cast<float>(block));
  std::vector<PoolStep> plans;
  for (int32_t block = 0; block < 9; ++block) {
    plans.push_back(pool.MakePlan({{{block}, 16, 1}}));
    ValueOrDie(pool.Attend(plans.back()));
  }
  const auto attend_by_id = [&](const PoolStep& plan) {
    return pool.Attend({plan.handle, plan.plan_id});
  };
  for (int block = 1; block < 9; ++block)
    EXPECT_THAT(ValueOrDie(attend_by_id(plans[block])), ElementsAre(block));
  EXPECT_THAT(GetErrorReasons(attend_by_id(plans[0]).status()), ElementsAre(Reason::kUnknownPlan));
  EXPECT_THAT(ValueOrDie(pool.Attend(plans[0])), ElementsAre(0));

  // An invalid plan does not leave an earlier one in force under its ID.
  PoolStep invalid = pool.MakePlan({{{9}, 16, 1}});
  invalid.plan_id = plans[8].plan_id;
  EXPECT_TRUE(FailsWith(pool.Attend(invalid), kInvalidArgument));
  EXPECT_THAT(GetErrorReasons(attend_by_id(invalid).status()), ElementsAre(Reason::kUnknownPlan));
}

TEST_F(BlockPoolTest, CompactionKeepsBlocksAndStoredPlans) {
  // Every other page becomes free, so blocks of two pages fit only after relocation.
  std::vector<RawBlockPool> pools;
  pools.reserve(32);
  for (int index = 0; index < 32; ++index)
    pools.emplace_back(engine_, 1).FillBlock(0, static_cast<float>(index));
  for (int index = 0; index < 32; index += 2) pools[index].Release();
  RawBlockPool large(engine_, 8, {"mean", {{.block_tokens = 2 * kPageTokens}}});
  EXPECT_GT(ValueOrDie(engine_.GetUsage()).relocated_bytes, 0);
  ValueOrDie(large.WriteAndAttend(large.MakePlan({{{0, 1, 2, 3, 4, 5, 6, 7}, 256, 256}}),
                                  std::vector<float>(256, -1)));
  for (int index = 1; index < 32; index += 2) {
    // Plan 1 is that of FillBlock.
    EXPECT_THAT(ValueOrDie(pools[index].Attend({pools[index].info().handle, 1}, kPageTokens)),
                ElementsNear(std::vector(kPageTokens, static_cast<float>(index))));
  }
}

TEST_F(BlockPoolTest, ConcurrentPlansOnOnePoolStaySeparate) {
  RawBlockPool pool(engine_, 4);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int32_t block = 0; block < 4; ++block) {
    threads.emplace_back([&pool, block, plan = pool.MakePlan({{{block}, 1, 1}})] mutable {
      for (int round = 0; round < 50; ++round) {
        const auto value = static_cast<float>(100 * block + round);
        EXPECT_THAT(ValueOrDie(pool.WriteAndAttend(plan, {value})), ElementsNear({value}));
        plan.plan = nullptr;
      }
    });
  }
}

TEST(BlockPoolPlans, LargePlansEvictEachOtherButNotSmallOnes) {
  constexpr int64_t kDim = 16;
  const MeanServer server(
      {.name = "mean", .layers = {{.q_heads = 1, .kv_heads = 1, .qk_dim = kDim}}},
      MakeSmallBackend({"cpu"}, 5 << 20));
  Tensor empty(DataType::kF32, {0, 1, kDim});
  // A step with no tokens stores its plan, and computes nothing.
  const auto run_empty_step = [&](const RawBlockPool& pool, PoolStep plan) {
    plan.first_token = 0;
    return pool.RunStep({.q = empty.view(), .output = {empty.mutable_view()}}, plan);
  };
  RawBlockPool small(*server.engine, 1);
  ValueOrDie(run_empty_step(small, small.MakePlan({{{0}, 1, 1}})));
  RawBlockPool large(*server.engine, 1, {"mean", {{.block_tokens = kMaxBlockTokens}}});
  // This row has kMaxPlanPages pages, which take 48 MiB.
  PoolRow row{std::vector<int32_t>(512), 512 * kMaxBlockTokens, 1};
  for (int index = 0; index < 6; ++index) ValueOrDie(run_empty_step(large, large.MakePlan({row})));
  EXPECT_THAT(GetErrorReasons(run_empty_step(large, {large.info().handle, 1})),
              ElementsAre(Reason::kUnknownPlan));
  ValueOrDie(run_empty_step(large, {large.info().handle, 2}));
  ValueOrDie(run_empty_step(small, {small.info().handle, 1}));

  row.block_ids.push_back(0);
  ++row.context_length;
  EXPECT_TRUE(FailsWith(run_empty_step(large, large.MakePlan({row})), kInvalidArgument,
                        "the number of block ids is 513"));
}

TEST(BlockPoolCascade, RowsWithEqualBlockIdsReadThemOnce) {
  int64_t saved_key_count = 0;
  const auto count_saved_keys = [&](const Batch& batch) {
    saved_key_count += CountKeysSavedByCascade(batch, {kPageTokens});
  };
  const MeanServer server(MakeMeanModel(), MakeSmallBackend({"cpu"}, 2 << 20),
                          {.scheduler = {.on_batch = count_saved_keys}});
  RawBlockPool pool(*server.engine, 256);
  std::vector<PoolRow> rows(4, {std::vector<int32_t>(129), 128 * kPageTokens + 1, 1});
  for (int32_t row = 0; row < 4; ++row) {
    std::ranges::iota(rows[row].block_ids, 0);
    rows[row].block_ids.back() += row;
  }
  EXPECT_THAT(ValueOrDie(pool.WriteAndAttend(pool.MakePlan(rows), {2049, 4098, 6147, 8196})),
              ElementsNear({1, 2, 3, 4}));
  EXPECT_EQ(saved_key_count, 3L * 128 * kPageTokens);
}

// Returns an engine whose device holds `block_count` blocks, and whose host tier holds 80.
std::unique_ptr<Engine> StartTieredEngine(int64_t block_count, int64_t block_bytes) {
  EngineOptions options{.host_pool = ValueOrDie(MapHostMemory(80 * block_bytes))};
  std::fill_n(options.host_pool.get(), 80 * block_bytes, std::byte{0xff});
  return std::make_unique<Engine>(MakeSmallBackend({"cpu"}, block_count * block_bytes),
                                  std::move(options));
}

TEST(BlockPoolOffload, PoolLargerThanDeviceMatchesReference) {
  for (int seed = 0; seed < GetSeedCount(15); ++seed) {
    const auto engine = StartTieredEngine(PoolTester::kMaxPlanBlocks, 2 * kMeanBlockBytes);
    PoolTester(*engine, MakeMeanLayer(), DataType::kF32, seed).RunRandomPasses(20);
    EXPECT_GT(ValueOrDie(engine->GetInfo()).tiers.to_device.bytes, 0);
  }
}

TEST(BlockPoolOffload, PlanLargerThanDeviceIsRejected) {
  const auto engine = StartTieredEngine(2, kMeanBlockBytes);
  ValueOrDie(engine->RunModelCall({ModelCall::Operation::kCreate, {MakeMeanModel()}}));
  const GetMaxBlockCountCall count_call{{"mean", {{.block_tokens = kPageTokens}}}};
  EXPECT_EQ(ValueOrDie(engine->RunBlockPoolCall(count_call)).block_count, 2);
  RawBlockPool pool(*engine, 3);
  for (int32_t block = 0; block < 3; ++block) pool.FillBlock(block, static_cast<float>(block));
  EXPECT_THAT(
      GetErrorReasons(pool.WriteAndAttend(pool.MakePlan({{{0, 1, 2}, 48, 1}}), {9}).status()),
      ElementsAre(Reason::kCanNeverFit));
  for (int32_t block = 0; block < 3; ++block) EXPECT_EQ(pool.ReadBlockMean(block), block);
}

}  // namespace
}  // namespace attnd::test
