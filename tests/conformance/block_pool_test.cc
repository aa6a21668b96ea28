// Tests block pools through the engine, on every backend and cache type.
#include <bit>

#include "tests/conformance/harness.h"
#include "tests/conformance/random_layers.h"
#include "tests/support/pool_tester.h"

namespace attnd::test {
namespace {

// Returns a server with one mean layer of `type`, on a pool that is filled with NaN.
MeanServer StartMeanServer(const BackendChoice& choice, DataType type,
                           std::vector<Layer> layers = {MakeMeanLayer()}) {
  ModelSpec spec = MakeMeanModel(std::move(layers));
  spec.kv_type = type;
  return MeanServer(spec, MakeSmallBackend(choice));
}

TEST_P(ConformanceTest, BlockPoolMatchesReferenceOnRandomPasses) {
  for (const int seed : SelectSeeds(12)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    Layer layer = MakeRandomSmallLayer(random);
    // Each new layer shape compiles Vulkan shaders for seconds, so a short run reuses a common one.
    if (choice().backend == "vulkan" && !IsLongRun())
      layer = {.q_heads = 1, .kv_heads = 1, .qk_dim = 64, .window = layer.window};
    constexpr int64_t kBytes = 4 << 20;
    std::unique_ptr<Backend> backend = choice().CreateBackend({.pool_bytes = kBytes,
                                                               .page_tokens = kPageTokens,
                                                               .thread_count = 2,
                                                               .force_cascade = true});
    FillWithNan(*backend, 0, kBytes);
    EngineOptions options;
    if (DrawOneIn(random, 2)) options.scheduler.micro_batch_cost = 1e6;
    Engine engine(std::move(backend), std::move(options));
    PoolTester(engine, layer, type(), seed, DrawOneIn(random, 2) ? 32 << 10 : INT64_MAX)
        .RunRandomPasses(4);
  }
}

TEST_P(ConformanceTest, BlockPoolRowReadsPrefixThatLaterRowWrites) {
  const MeanServer server = StartMeanServer(choice(), type());
  RawBlockPool pool(*server.engine, 8);
  // The first row's context is the second row's 32 tokens, and then a token of its own.
  std::vector<float> values(33, 2);
  values[0] = 35;
  for (const int64_t chunk_bytes : {int64_t{4 << 10}, INT64_MAX}) {
    pool.FillBlock(5, 100);
    MeanTensors tensors(values);
    ValueOrDie(pool.RunStep(tensors.ToStep({}),
                            pool.MakePlan({{{5, 2, 7}, 33, 1}, {{5, 2}, 32, 32}}), chunk_bytes));
    std::vector<float> expected(33, 2);
    expected[0] = 3;
    EXPECT_THAT(GetRowValues(tensors.out), Near(expected));
  }
}

TEST_P(ConformanceTest, BlockPoolWriteChangesOnlyItsOwnSlots) {
  const MeanServer server = StartMeanServer(choice(), type());
  RawBlockPool pool(*server.engine, 2);
  pool.FillBlock(1, 4);
  // The slots past this row's context still hold 4, and do not affect it.
  EXPECT_THAT(ValueOrDie(pool.WriteAndAttend(pool.MakePlan({{{1}, 2, 2}}), {12, 20})),
              Near({12, 16}));
  EXPECT_THAT(std::vector{pool.ReadBlockMean(1)}, Near({(12 + 20 + 14 * 4) / 16.0F}));
  // Two rows write neighboring slots, the later slots first.
  EXPECT_THAT(
      ValueOrDie(pool.WriteAndAttend(pool.MakePlan({{{1}, 3, 2}, {{1}, 1, 1}}), {6, 10, 2})),
      Near({4, 6, 2}));
}

TEST_P(ConformanceTest, BlockPoolHidesStaleBytesOfOtherUsersAndFormats) {
  Layer f32_layer = MakeMeanLayer();
  f32_layer.k_type = f32_layer.v_type = DataType::kF32;
  const MeanServer server = StartMeanServer(choice(), type(), {MakeMeanLayer(), f32_layer});
  RawBlockPool pool(*server.engine, 2, {"mean", {{{0}, 2 * kPageTokens}, {{1}, kPageTokens}}});
  // The low half of this value is NaN in f16 and bf16.
  const auto poison = std::bit_cast<float>(0x40007fffU);
  ValueOrDie(pool.WriteAndAttend(pool.MakePlan({{{0}, 16, 16}}, /*group=*/1),
                                 std::vector(16, poison), /*layer=*/1));
  // Block 0 holds the other group's tokens, and block 1 the NaN that filled the device. Each row
  // writes the last of 20 slots.
  EXPECT_THAT(
      ValueOrDie(pool.WriteAndAttend(pool.MakePlan({{{0}, 20, 1}, {{1}, 20, 1}}), {40, 80})),
      Near({2, 4}));
  EXPECT_THAT(ValueOrDie(pool.Attend(pool.MakePlan({{{0}, 16, 1}}, /*group=*/1), 1, /*layer=*/1)),
              testing::ElementsAre(0));
}

}  // namespace
}  // namespace attnd::test
