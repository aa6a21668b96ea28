// Tests the client library's block pools, with an engine that can lose replies.
#include "tests/support/mean_model.h"
#include "tests/support/wrapped_engine.h"

namespace attnd::test {
namespace {

// Behaves like a remote server, and counts the requests and the block tables that it receives.
class PoolCountingService final : public WrappedEngine {
 public:
  // A request chunk holds ten tokens of a MakeMeanLayer.
  PoolCountingService() : WrappedEngine(MakeSmallBackend()) { chunk_bytes = 10 << 10; }

  StepsResult RunSteps(std::span<const Step> steps) override {
    request_count += std::ssize(steps);
    for (const Step& step : steps) table_count += step.pool && step.pool->plan ? 1 : 0;
    return WrappedEngine::RunSteps(steps);
  }
  bool CanRunAbandonedCalls() override { return true; }

  int64_t request_count = 0;
  int64_t table_count = 0;
};

class ClientBlockPoolTest : public testing::Test {
 protected:
  BatchPlan PlanBatch(const std::vector<int32_t>& block_tables,
                      const std::vector<int32_t>& context_lengths,
                      const std::vector<int32_t>& query_counts) const {
    return ValueOrDie(pool_.PlanBatch({block_tables, context_lengths, query_counts}));
  }

  // Stores one token for each of `values`, and returns each token's output.
  static absl::StatusOr<std::vector<float>> RunLayer(const BatchPlan& plan, int64_t layer,
                                                     const std::vector<float>& values) {
    MeanTensors tensors(values);
    const absl::StatusOr<StepTimes> times = plan.RunLayer(
        {layer, tensors.zeros, tensors.zeros, tensors.v, {tensors.out.mutable_view()}});
    if (!times.ok()) return times.status();
    return GetRowValues(tensors.out);
  }

  std::shared_ptr<PoolCountingService> service_ = std::make_shared<PoolCountingService>();
  Client client_ = ValueOrDie(Client::Over(service_));
  Model model_ = ValueOrDie(client_.CreateModel(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer()})));
  BlockPool pool_ = ValueOrDie(model_.ReserveBlockPool(4, {{.block_tokens = kPageTokens}}));
};

TEST_F(ClientBlockPoolTest, TablesAreSentOncePerPlanAndAgainAfterEviction) {
  const BatchPlan plan = PlanBatch({3}, {2}, {2});
  EXPECT_THAT(ValueOrDie(RunLayer(plan, 0, {1, 3})), ElementsNear({1, 2}));
  EXPECT_THAT(ValueOrDie(RunLayer(plan, 1, {2, 4})), ElementsNear({2, 3}));
  EXPECT_EQ(service_->table_count, 1);
  for (int index = 0; index < 100; ++index) ValueOrDie(RunLayer(PlanBatch({0}, {1}, {1}), 0, {1}));
  EXPECT_THAT(ValueOrDie(RunLayer(plan, 0, {5, 7})), ElementsNear({5, 6}));
  EXPECT_EQ(service_->table_count, 102);
}

TEST_F(ClientBlockPoolTest, ChunkedStepReadsWhatLaterRowWrites) {
  // The first row has token 32, and the second row has tokens 0 to 31.
  std::vector<float> values = MakeConsecutiveValues(0, 33);
  values[0] = 33;
  const std::vector<float> outputs =
      ValueOrDie(RunLayer(PlanBatch({2, 0, 1, 2, 0, -1}, {33, 32}, {1, 32}), 0, values));
  EXPECT_FLOAT_EQ(outputs.front(), 17);
  EXPECT_FLOAT_EQ(outputs.back(), 16.5);
  EXPECT_GT(service_->request_count, 3);
  EXPECT_EQ(service_->table_count, 1);
}

TEST_F(ClientBlockPoolTest, WriteWithLostReplyReleasesPool) {
  const BatchPlan plan = PlanBatch({0}, {1}, {1});
  service_->should_drop_replies = true;
  EXPECT_TRUE(FailsWith(RunLayer(plan, 0, {1}), absl::StatusCode::kUnavailable, "pool is lost"));
  service_->should_drop_replies = false;
  EXPECT_TRUE(FailsWith(RunLayer(plan, 0, {1}), absl::StatusCode::kNotFound, "got no reply"));
  EXPECT_EQ(ValueOrDie(client_.GetInfo()).used_pages, 0);
}

}  // namespace
}  // namespace attnd::test
