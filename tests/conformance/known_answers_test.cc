// Small inputs with analytically known outputs, each of which targets one class of bug. Unless a
// test says otherwise, Q and K are zero, so each output is the mean of the visible V values.
#include <cmath>

#include "kernels/reference/attention.h"
#include "tests/conformance/harness.h"
#include "tests/support/tensors.h"

namespace attnd::test {
namespace {

// Appends one token per element of `values`, and returns each new token's output.
std::vector<float> ComputeMeans(Harness& harness, Harness::Sequence& sequence,
                                const std::vector<float>& values) {
  const Tensor zeros = MakeFilledTensor(std::ssize(values), 0);
  return GetRowValues(harness.RunStep(sequence, zeros, zeros, MakePerTokenTensor(values)).out);
}

TEST_P(ConformanceTest, StaleSlotsAreIgnored) {
  Harness harness(choice(), ResolveLayer());
  Harness::Sequence sequence;
  const std::vector<float> ones(13, 1);
  EXPECT_THAT(ComputeMeans(harness, sequence, ones), Near(ones));

  ComputeMeans(harness, sequence, std::vector<float>(70, 1000));
  sequence.length = 13;
  EXPECT_THAT(GetRowValues(harness.RunBatch({{&sequence, MakeFilledTensor(13, 0)}})[0].out),
              Near(ones));
  EXPECT_THAT(ComputeMeans(harness, sequence, {1, 1}), Near({1, 1}));

  ComputeMeans(harness, sequence, std::vector<float>(70, 1000));
  Harness::Sequence page_reuser{{sequence.pages.back()}};
  EXPECT_THAT(ComputeMeans(harness, page_reuser, ones), Near(ones));
}

TEST_P(ConformanceTest, LatentValuesArePrefixOfKAndIgnoreStaleSlots) {
  const LayerSpec layer =
      ResolveLayer({.q_heads = 1, .kv_heads = 1, .qk_dim = 96, .v_dim = 64, .v_from_k = true});
  Harness harness(choice(), layer);
  Harness::Sequence sequence;
  std::vector<float> k(64, 2);
  k.resize(96, -3);
  const Tensor key = Tensor::FromFloats(DataType::kF32, {1, 1, 96}, k);
  const auto bound = static_cast<float>(GetErrorBounds(layer).against_inputs);
  for (int token = 0; token < 3; ++token) {
    const Tensor out = harness.RunStep(sequence, MakeFilledTensor(1, 0, 1, 96), key, {}).out;
    EXPECT_LE(ComputeRelativeError(ToFloats(out), std::vector<double>(64, 2)), bound);
    harness.RunStep(sequence, MakeFilledTensor(20, 0, 1, 96), MakeFilledTensor(20, 1e4, 1, 96), {});
    sequence.length -= 20;
  }
}

// A kernel that scaled integer probabilities by the largest one, or by a masked token's V scale,
// would round the small ones to 0.
TEST_P(ConformanceTest, SmallProbabilitiesDoNotUnderflowNextToLargeOne) {
  constexpr int64_t kKeyCount = 20'001;
  Harness harness(
      choice(),
      ResolveLayer({.q_heads = 1, .kv_heads = 1, .qk_dim = 64, .scale = 1, .softcap = 12}), {},
      1300);
  Harness::Sequence sequence;
  std::vector<float> k(kKeyCount + 1, 0);
  std::vector<float> v(kKeyCount + 1, 1);
  k[0] = 100;
  v[0] = 0;
  v[kKeyCount] = 6e4;
  harness.RunBatch({{&sequence, std::nullopt, MakePerTokenTensor(k), MakePerTokenTensor(v)}});
  sequence.length = kKeyCount;
  // The expected value is 20,000 / (20,000 + e^12). The small probabilities are all equal, so their
  // bf16 rounding errors do not cancel.
  EXPECT_THAT(
      GetRowValues(harness.RunBatch({{&sequence, MakeFilledTensor(1, 1)}})[0].out),
      test::ElementsNear({0.109436F}, static_cast<float>(std::max(
                                          GetErrorBounds(ResolveLayer()).against_stored, 1e-4))));
}

TEST_P(ConformanceTest, WindowSizeIncludesQueryPosition) {
  Harness harness(choice(), ResolveLayer({.q_heads = 1, .kv_heads = 1, .qk_dim = 64, .window = 4}));
  Harness::Sequence sequence;
  EXPECT_THAT(ComputeMeans(harness, sequence, MakeConsecutiveValues(0, 8)),
              Near({0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5}));
}

TEST_P(ConformanceTest, QueriesAlignWithLastKeys) {
  Harness harness(choice(), ResolveLayer());
  Harness::Sequence sequence;
  ComputeMeans(harness, sequence, {0, 1, 2});
  EXPECT_THAT(ComputeMeans(harness, sequence, {3, 4}), Near({1.5, 2}));
}

TEST_P(ConformanceTest, QueriesBeforeFirstKeyReturnZero) {
  Harness harness(choice(), ResolveLayer());
  Harness::Sequence sequence;
  const Harness::Result result = harness.RunStep(sequence, MakeFilledTensor(3, 0),
                                                 MakeFilledTensor(1, 0), MakeFilledTensor(1, 7));
  EXPECT_THAT(GetRowValues(result.out), Near({0, 0, 7}));
  EXPECT_THAT(result.lse, Near({-INFINITY, -INFINITY, 0}));
}

TEST_P(ConformanceTest, EmptySplitsDoNotAffectOutput) {
  Harness harness(choice(), ResolveLayer(), {.forced_split_count = 8});
  Harness::Sequence sequence;
  EXPECT_THAT(ComputeMeans(harness, sequence, {7}), Near({7}));
}

TEST_P(ConformanceTest, EmptySequencesReturnZero) {
  Harness harness(choice(), ResolveLayer());
  Harness::Sequence sequences[3];
  ComputeMeans(harness, sequences[1], {0, 1, 2});
  const Tensor q = MakeFilledTensor(1, 0);
  const auto results =
      harness.RunBatch({{&sequences[0], q}, {&sequences[1], q}, {&sequences[2], q}});
  EXPECT_THAT(GetRowValues(results[0].out), Near({0}));
  EXPECT_THAT(GetRowValues(results[1].out), Near({1}));
  EXPECT_THAT(GetRowValues(results[2].out), Near({0}));
}

TEST_P(ConformanceTest, LargeScoresOfEitherSignAreStable) {
  for (const float scale : {1.0F, 0x1p90F, -1.0F, 0.0F}) {
    for (const float key : {-32.0F, 32.0F}) {
      // KV splits of unequal size expose a merge that ignores their softmax denominators.
      for (const int split_count : {1, 2}) {
        Harness harness(choice(),
                        ResolveLayer({.q_heads = 1, .kv_heads = 1, .qk_dim = 64, .scale = scale}),
                        {.forced_split_count = split_count});
        Harness::Sequence sequence;
        EXPECT_THAT(
            GetRowValues(harness
                             .RunStep(sequence, MakeFilledTensor(3, 32), MakeFilledTensor(3, key),
                                      MakePerTokenTensor({1, 3, 8}))
                             .out),
            Near({1, 2, 4}))
            << "scale " << scale << ", key " << key << ", splits " << split_count;
      }
    }
  }
}

TEST_P(ConformanceTest, AccumulatorsAreWiderThan16Bits) {
  for (const int split_count : {1, 2, 64}) {
    Harness harness(choice(), ResolveLayer(), {.forced_split_count = split_count});
    Harness::Sequence sequence;
    const Harness::Result result = harness.RunStep(
        sequence, MakeFilledTensor(1, 0), MakeFilledTensor(4096, 0), MakeFilledTensor(4096, 1024));
    EXPECT_THAT(GetRowValues(result.out), Near({1024}));
    EXPECT_THAT(result.lse, Near({8.317766}));
  }
}

TEST_P(ConformanceTest, DefaultScaleUsesUnpaddedHeadSize) {
  for (const auto& [dim, expected] : {std::pair{64, 0.731059F}, std::pair{72, 0.742817F}}) {
    Harness harness(choice(), ResolveLayer({.q_heads = 1, .kv_heads = 1, .qk_dim = dim}));
    Harness::Sequence sequence;
    const Harness::Result result =
        harness.RunStep(sequence, MakeFilledTensor(1, 1, 1, dim),
                        MakePerTokenTensor({0.125, 0}, 1, dim), MakePerTokenTensor({1, 0}, 1, dim));
    // Quantized keys are rotated, so even a constant head is not stored exactly.
    const auto tolerance = static_cast<float>(
        IsQuantized(type()) ? GetErrorBounds(ResolveLayer()).against_inputs / 4 : 1e-3);
    EXPECT_THAT(GetRowValues(result.out), test::ElementsNear({expected}, tolerance));
  }
}

TEST_P(ConformanceTest, AppendRoundsToNearest) {
  if (IsQuantized(type())) GTEST_SKIP() << "quantized types store a constant head exactly";
  Harness harness(choice(), ResolveLayer());
  Harness::Sequence sequence;
  const float stored = type() == DataType::kF32 ? 1.0078F : 1.0078125F;
  EXPECT_THAT(ComputeMeans(harness, sequence, {1.0078F}), testing::ElementsAre(stored));
}

TEST_P(ConformanceTest, QueryHeadsMapToTheirKvHead) {
  std::vector<float> v(64, 1);
  v.resize(128, 2);
  for (const int64_t group_size : {3, 5, 7, 12}) {
    Harness harness(choice(),
                    ResolveLayer({.q_heads = 2 * group_size, .kv_heads = 2, .qk_dim = 64}));
    Harness::Sequence sequence;
    const Harness::Result result =
        harness.RunStep(sequence, MakeFilledTensor(1, 0, 2 * group_size), MakeFilledTensor(1, 0, 2),
                        Tensor::FromFloats(DataType::kF32, {1, 2, 64}, v));
    std::vector<float> expected(group_size, 1);
    expected.resize(2 * group_size, 2);
    EXPECT_THAT(GetRowValues(result.out), Near(expected));
  }
}

TEST_P(ConformanceTest, LseUsesNaturalLogarithm) {
  Harness harness(choice(), ResolveLayer());
  Harness::Sequence sequence;
  EXPECT_THAT(
      harness
          .RunStep(sequence, MakeFilledTensor(1, 0), MakeFilledTensor(4, 0), MakeFilledTensor(4, 0))
          .lse,
      Near({1.386294}));
}

TEST_P(ConformanceTest, SinkIsAddedOnceForAnySplitCount) {
  for (const int split_count : {1, 2, 64, 150}) {
    // The softcap and the scale must not apply to the sink.
    Harness harness(choice(),
                    ResolveLayer({.q_heads = 1,
                                  .kv_heads = 1,
                                  .qk_dim = 64,
                                  .softcap = 1,
                                  .sinks = {std::log(4096.0F)}}),
                    {.forced_split_count = split_count});
    Harness::Sequence sequence;
    const Harness::Result empty = harness.RunBatch({{&sequence, MakeFilledTensor(1, 0)}})[0];
    EXPECT_THAT(GetRowValues(empty.out), Near({0}));
    EXPECT_THAT(empty.lse, Near({8.317766}));
    const Harness::Result full = harness.RunStep(
        sequence, MakeFilledTensor(1, 0), MakeFilledTensor(4096, 0), MakeFilledTensor(4096, 1));
    EXPECT_THAT(GetRowValues(full.out), Near({0.5}));
    EXPECT_THAT(full.lse, Near({9.010913}));
  }
}

TEST_P(ConformanceTest, SoftcapPreservesCausalMask) {
  Harness harness(choice(),
                  ResolveLayer({.q_heads = 1, .kv_heads = 1, .qk_dim = 64, .softcap = 1}));
  Harness::Sequence sequence;
  EXPECT_THAT(ComputeMeans(harness, sequence, {1, 100}), Near({1, 50.5}));
}

TEST_P(ConformanceTest, AlibiIsNeitherScaledNorCapped) {
  Harness harness(choice(), ResolveLayer({.q_heads = 1,
                                          .kv_heads = 1,
                                          .qk_dim = 64,
                                          .softcap = 0.5,
                                          .alibi_slopes = {std::log(3.0F)}}));
  Harness::Sequence sequence;
  EXPECT_THAT(ComputeMeans(harness, sequence, {0, 1}), Near({0, 0.75}));
}

TEST_P(ConformanceTest, ChunksStartAtAbsolutePositions) {
  Harness harness(choice(), ResolveLayer({.q_heads = 1, .kv_heads = 1, .qk_dim = 64, .chunk = 3}));
  Harness::Sequence sequence;
  ComputeMeans(harness, sequence, MakeConsecutiveValues(0, 100));
  EXPECT_THAT(ComputeMeans(harness, sequence, MakeConsecutiveValues(100, 4)),
              Near({99.5, 100, 102, 102.5}));
}

TEST_P(ConformanceTest, PageAddressesUse64Bits) {
  // The address is at least 4 GiB and at least 2^32 elements. Host memory is committed only where
  // it is written.
  const int64_t address = Max(GetBitWidth(type()), 8) << 29;
  if (choice().backend == "vulkan" &&
      GetSharedVulkanDevice()->description().memory_bytes < address * 5 / 4) {
    GTEST_SKIP() << "the device has too little memory";
  }
  Harness harness(choice(), ResolveLayer(), {}, 4, address);
  FillWithNan(harness.backend(), 0, 4 * harness.page_bytes());
  Harness::Sequence sequence;
  ComputeMeans(harness, sequence, {7, 7});
  FillWithNan(harness.backend(), 0, 4 * harness.page_bytes());
  EXPECT_THAT(ComputeMeans(harness, sequence, {7}), Near({7}));
}

TEST_P(ConformanceTest, BatchOf70000EntriesWritesEveryOutput) {
  if (!IsLongRun() && choice().kernels == "matrix") {
    GTEST_SKIP()
        << "this takes 10 s with software cooperative matrices; `./run test --long` runs it";
  }
  Harness harness(choice(), ResolveLayer());
  Harness::Sequence sequence;
  const std::vector<float> expected = ComputeMeans(harness, sequence, {7});
  ASSERT_THAT(expected, IsQuantized(type()) ? Near({7}) : testing::ElementsAre(7));
  const Tensor q = MakeFilledTensor(1, 0);
  int64_t matching_row_count = 0;
  for (const auto& result : harness.RunBatch(std::vector<Harness::Entry>(70'000, {&sequence, q}))) {
    matching_row_count += GetRowValues(result.out) == expected ? 1 : 0;
  }
  EXPECT_EQ(matching_row_count, 70'000);
}

TEST_P(ConformanceTest, F16OutputSaturates) {
  if (type() == DataType::kF16) GTEST_SKIP() << "an f16 cache cannot hold values that overflow f16";
  Harness harness(choice(), ResolveLayer());
  Harness::Sequence sequence;
  const Tensor zeros = MakeFilledTensor(2, 0);
  const auto results = harness.RunBatch(
      {{&sequence, zeros, zeros, MakePerTokenTensor({1e6, -1e7})}}, DataType::kF16);
  EXPECT_THAT(GetRowValues(results[0].out), testing::ElementsAre(65504, -65504));
}

TEST_P(ConformanceTest, NonFiniteQueryAffectsOnlyItsRow) {
  Harness harness(choice(), ResolveLayer());
  for (const float non_finite_value : {NAN, INFINITY, -INFINITY}) {
    Harness::Sequence sequence;
    const std::vector<float> out =
        ToFloats(harness
                     .RunStep(sequence, MakePerTokenTensor({0, non_finite_value, 0}),
                              MakeFilledTensor(3, 1), MakePerTokenTensor({0, 1, 2}))
                     .out);
    EXPECT_EQ(out[0], 0);
    EXPECT_TRUE(std::isnan(out[64])) << non_finite_value;
    EXPECT_THAT(std::vector{out[128]}, Near({1}));
  }
}

TEST_P(ConformanceTest, PageCopyAndHostRoundTripPreserveTokens) {
  Harness harness(choice(), ResolveLayer());
  Backend& backend = harness.backend();
  Harness::Sequence original;
  ComputeMeans(harness, original, {1, 2, 3});
  Harness::Sequence copied{{harness.AllocatePage()}, 3};
  Harness::Sequence imported{{harness.AllocatePage()}, 3};
  const PageCopy copy{original.pages[0], copied.pages[0], harness.page_bytes()};
  ValueOrDie(CallAndWait([&](auto done) { backend.CopyPages({&copy, 1}, std::move(done)); }));
  std::vector<std::byte> bytes(harness.page_bytes());
  ValueOrDie(backend.Download({{{original.pages[0], bytes}}}));
  ValueOrDie(backend.Upload({{{imported.pages[0], bytes}}}));
  EXPECT_THAT(ComputeMeans(harness, copied, {6}), Near({3}));
  EXPECT_THAT(ComputeMeans(harness, imported, {10}), Near({4}));
}

}  // namespace
}  // namespace attnd::test
