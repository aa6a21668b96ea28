// Known-answer tests that exercise the engine's cache management together with each backend.
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

using StateTest = testing::TestWithParam<BackendChoice>;
INSTANTIATE_TEST_SUITE_P(Each, StateTest, testing::ValuesIn(ListBackendChoices()),
                         [](const auto& test) { return test.param.GetName(); });

TEST_P(StateTest, SlidingWindowKeepsPagesNeededByLongStep) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(4)}), MakeSmallBackend(GetParam()));
  Sequence sequence = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, 256)));
  const std::vector<float> out =
      ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(256, 256)));
  EXPECT_THAT((std::vector{out.front(), out.back()}), ElementsNear({254.5, 509.5}));
  EXPECT_EQ(server.CountUsedPages(), 256 / kPageTokens + 1);
}

TEST_P(StateTest, ChunkedLayerRunsBeyondPoolCapacity) {
  const MeanServer server(MakeMeanModel({{.q_heads = 1, .kv_heads = 1, .qk_dim = 64, .chunk = 50}}),
                          MakeSmallBackend(GetParam()));
  Sequence sequence = server.OpenSequence();
  for (int64_t first = 0; first < 3 * kPoolTokens; first += 30) {
    const int64_t last = first + 29;
    ASSERT_FLOAT_EQ(
        ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(first, 30))).back(),
        static_cast<float>(2 * last - last % 50) / 2);
  }
}

TEST_P(StateTest, ForksAppendIndependently) {
  const MeanServer server(MakeMeanModel(), MakeSmallBackend(GetParam()));
  Sequence a = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&a}, MakeConsecutiveValues(0, 6)));
  Sequence b = ValueOrDie(a.Fork());
  EXPECT_EQ(server.CountUsedPages(), 1);
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&a}, {6})), ElementsNear({3}));
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&b}, {13})), ElementsNear({4}));
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&a}, {7})), ElementsNear({3.5}));
  EXPECT_EQ(server.CountUsedPages(), 2);
}

TEST_P(StateTest, RetriedAppendIsIdempotent) {
  const MeanServer server(MakeMeanModel(), MakeSmallBackend(GetParam()));
  Sequence sequence = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&sequence}, {0, 1, 2}));
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(
        ValueOrDie(RunRawStep(*server.engine, {{sequence.handle(), 3, 1, 1, 1}}, {3}, 0, "id")),
        ElementsNear({1.5}));
    EXPECT_EQ(GetSequenceInfo(*server.engine, sequence.handle()).lengths[0], 4);
  }
}

TEST_P(StateTest, OversizedStepIsRejectedAndFullPoolStepSucceeds) {
  const MeanServer server(MakeMeanModel(), MakeSmallBackend(GetParam()));
  ASSERT_EQ(ValueOrDie(server.model.FreeTokens()), kPoolTokens);
  Sequence sequence = server.OpenSequence();
  const auto rejected =
      RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, kPoolTokens + 1));
  EXPECT_TRUE(FailsWith(rejected, absl::StatusCode::kResourceExhausted, "can never fit"));
  EXPECT_EQ(GetErrorReasons(rejected.status()), std::vector{Reason::kCanNeverFit});
  EXPECT_FLOAT_EQ(
      ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, kPoolTokens)))
          .back(),
      255.5);
}

TEST_P(StateTest, ChunkedPrefillReservesCapacityForWholePrompt) {
  const MeanServer server(MakeMeanModel(), MakeSmallBackend(GetParam()));
  const Sequence a = server.OpenSequence();
  const Sequence b = server.OpenSequence();
  ValueOrDie(
      RunRawStep(*server.engine, {{a.handle(), 0, 1, 100, 300}}, MakeConsecutiveValues(0, 100)));
  const auto rejected =
      RunRawStep(*server.engine, {{b.handle(), 0, 1, 100, 300}}, MakeConsecutiveValues(0, 100));
  EXPECT_EQ(GetErrorReasons(rejected.status()), std::vector{Reason::kCacheFull});
  EXPECT_FLOAT_EQ(ValueOrDie(RunRawStep(*server.engine, {{a.handle(), 100, 1, 200, 200}},
                                        MakeConsecutiveValues(100, 200)))
                      .back(),
                  149.5);
}

}  // namespace
}  // namespace attnd::test
