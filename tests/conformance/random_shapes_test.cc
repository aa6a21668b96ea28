// Compares outputs for seeded random shapes and data with the f64 reference.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "tests/conformance/comparison.h"
#include "tests/conformance/harness.h"
#include "tests/conformance/random_layers.h"

namespace attnd::test {
namespace {

Layer MakeRandomLayer(std::mt19937& random) {
  Layer layer{.kv_heads = DrawChoice(random, {1, 1, 2, 3, 8}),
              .qk_dim = DrawChoice(random, {1, 7, 16, 33, 64, 72, 80, 96, 128, 192, 576})};
  // With qk_dim = 1, the rounding of a single large key would dominate the error, even in exact
  // arithmetic. The bounds apply to a mean, so use several KV heads.
  if (layer.qk_dim == 1) layer.kv_heads = 8;
  layer.q_heads = layer.kv_heads * DrawChoice(random, {1, 2, 3, 4, 5, 6, 7, 8, 13});
  if (DrawInteger(random, 0, 2) == 0) layer.v_dim = DrawChoice(random, {1, 24, 48, 100, 512});
  if (DrawInteger(random, 0, 1) == 0)
    layer.window = DrawChoice(random, {1, 2, 15, 16, 17, 64, 65, 200, 300});
  return layer;
}

TEST_P(ConformanceTest, RaggedBatchesOfRandomShapesMatchReference) {
  for (const int seed : SelectSeeds(100)) {
    std::mt19937 random(seed);
    Layer layer_config = MakeRandomLayer(random);
    if (seed >= 40) AddRandomVariants(layer_config, random);
    if (seed >= 80) AddRandomStorage(layer_config, random);
    const LayerSpec layer = ResolveLayer(layer_config);
    const BackendOptions options{.page_tokens = DrawChoice(random, {16, 32, 64, 64, 256}),
                                 .thread_count = DrawChoice(random, {1, 2, 5}),
                                 .forced_split_count = DrawChoice(random, {0, 0, 0, 3})};
    SCOPED_TRACE(absl::StrFormat("seed %d: %d/%d heads of %d/%d, window %d, pages of %d", seed,
                                 layer.q_heads, layer.kv_heads, layer.qk_dim, layer.v_dim,
                                 layer.window, options.page_tokens));
    Harness harness(choice(), layer, options);
    // Limit the reference to a few tens of millions of operations.
    const int64_t max_cached_count =
        std::clamp<int64_t>(200'000 / (layer.q_heads * (layer.qk_dim + layer.v_dim)), 70, 700);
    const DataType input_type =
        DrawChoice(random, {DataType::kF32, DataType::kF32, DataType::kF16, DataType::kBf16});

    struct EntryInputs {
      StridedTensor q, k, v;
      Harness::Sequence sequence;
    };
    std::vector<EntryInputs> inputs;
    const int64_t entry_count = DrawInteger(random, 1, 4);
    inputs.reserve(entry_count);
    std::vector<Harness::Entry> entries;
    for (int64_t index = 0; index < entry_count; ++index) {
      // The first entry provides the minimum number of rows that ExpectWithinBounds requires.
      const int64_t new_count = index == 0
                                    ? CeilDiv(DrawInteger(random, 64, 260) * 2, layer.q_heads)
                                    : DrawChoice<int64_t>(random, {1, 1, 2, 5});
      const int64_t cached_count = DrawChoice<int64_t>(
          random, {0, 64, DrawInteger(random, 1, max_cached_count), max_cached_count});
      inputs.push_back(
          {{input_type, {new_count, layer.q_heads, layer.qk_dim}, random},
           {input_type, {cached_count + new_count, layer.kv_heads, layer.qk_dim}, random},
           {input_type, {cached_count + new_count, layer.kv_heads, layer.v_dim}, random}});
      auto& [q, k, v, sequence] = inputs.back();
      harness.RunBatch({{&sequence, std::nullopt, k.view().Tokens(0, cached_count),
                         v.view().Tokens(0, cached_count)}});
      entries.push_back({&sequence, q.view(), k.view().Tokens(cached_count, new_count),
                         v.view().Tokens(cached_count, new_count)});
    }
    const std::vector<Harness::Result> results = harness.RunBatch(entries);
    ReferenceComparison comparison(layer);
    for (int64_t index = 0; index < entry_count; ++index) {
      const auto& [q, k, v, sequence] = inputs[index];
      comparison.AddRows(results[index].out, results[index].lse,
                         {choice(), layer, q.view(), k.view(), v.view()});
    }
    comparison.ExpectWithinBounds();
  }
}

// The context is long enough for the planner to choose KV splits, and tiles with several heads.
TEST_P(ConformanceTest, LongDecodeMatchesReferenceAndIsDeterministic) {
  for (const Layer& layer : {Layer{.q_heads = 64, .kv_heads = 16, .qk_dim = 16},
                             Layer{.q_heads = 70, .kv_heads = 10, .qk_dim = 24, .window = 3000},
                             Layer{.q_heads = 71, .kv_heads = 1, .qk_dim = 32}}) {
    constexpr int64_t kLength = 4567;
    std::mt19937 random(1);
    Harness harness(choice(), ResolveLayer(layer), {.thread_count = 3});
    const Tensor q = MakeRandomTensor(DataType::kF32, {1, layer.q_heads, layer.qk_dim}, random);
    const Tensor k =
        MakeRandomTensor(DataType::kF32, {kLength, layer.kv_heads, layer.qk_dim}, random);
    const Tensor v = MakeRandomTensor(DataType::kF32, k.view().shape, random);
    Harness::Sequence sequence;
    const Harness::Result result = harness.RunStep(sequence, q, k, v);
    ReferenceComparison comparison(ResolveLayer(layer));
    comparison.AddRows(result.out, result.lse, {choice(), ResolveLayer(layer), q, k, v});
    comparison.ExpectWithinBounds();
    for (int repeat = 0; repeat < 3; ++repeat) {
      EXPECT_EQ(ToFloats(harness.RunBatch({{&sequence, q}})[0].out), ToFloats(result.out));
    }
  }
}

// This suite is parameterized only by cache type, so that all backends share one reference result,
// which takes most of the time.
using LongContextTest = testing::TestWithParam<DataType>;
INSTANTIATE_TEST_SUITE_P(Each, LongContextTest, testing::ValuesIn(kCacheTypes),
                         [](const auto& test) { return GetTypeName(test.param); });

TEST_P(LongContextTest, ErrorBoundsHoldAt131072Keys) {
  if (!IsLongRun() && GetParam() != DataType::kBf16 && GetParam() != DataType::kInt8) {
    GTEST_SKIP() << "`./run test --long` runs this with every cache type";
  }
  constexpr int64_t kLength = 131'072;
  std::mt19937 random(static_cast<int>(GetParam()));
  for (const bool has_features : {false, true}) {
    Layer layer_config{.q_heads = 32, .kv_heads = 1, .qk_dim = 32, .v_dim = 16};
    if (has_features) {
      AddRandomVariants(layer_config, random);
      AddRandomStorage(layer_config, random);
      layer_config.chunk.reset();
      layer_config.window = 100'000;
      for (float& slope : layer_config.alibi_slopes) slope /= 1e4F;
    }
    const LayerSpec layer = ValueOrDie(LayerSpec::Resolve(layer_config, GetParam()));
    const Tensor q = MakeRandomTensor(DataType::kF32, {2, 32, 32}, random);
    const Tensor k = MakeRandomTensor(DataType::kF32, {kLength, 1, 32}, random);
    const Tensor v = MakeRandomTensor(DataType::kF32, {kLength, 1, layer.v_dim}, random);
    const ExpectedRows expected({"reference"}, layer, q, k, v);
    for (const BackendChoice& choice : ListBackendChoices()) {
      // A software device takes five seconds for each case.
      if (!IsLongRun() && choice.backend == "vulkan") continue;
      SCOPED_TRACE(choice.GetName());
      Harness harness(choice, layer,
                      {.page_tokens = 64, .thread_count = 2, .batch_invariant = has_features},
                      kLength / 64);
      Harness::Sequence sequence;
      const Harness::Result result = harness.RunStep(sequence, q, k, v);
      ReferenceComparison comparison(layer);
      comparison.AddRows(result.out, result.lse, expected);
      comparison.ExpectWithinBounds();
    }
  }
}

// The query of head h matches only the key at boundary_keys[h]. Its output is therefore that key's
// V or, if the key is outside the window, the mean of the other values, which is 0.
TEST_P(ConformanceTest, DominantKeyIsFoundAtEveryBlockBoundary) {
  constexpr int64_t kLength = 1100;
  const std::vector<int64_t> boundary_keys = {0,   15,  16,  63,  64,   99,   100, 101,
                                              127, 128, 255, 256, 511,  512,  549, 550,
                                              599, 600, 767, 768, 1087, 1088, 1099};
  const int64_t head_count = std::ssize(boundary_keys);
  std::vector<float> q(head_count * 32);
  std::vector<float> k(kLength * 32);
  std::vector<float> v(kLength * 32);
  for (int64_t head = 0; head < head_count; ++head) {
    q[head * 32 + head] = k[boundary_keys[head] * 32 + head] = 16;
    v[boundary_keys[head] * 32 + head] = 1;
  }
  for (const int64_t window : {kLength, kLength - 100}) {
    for (const int split_count : {0, 2}) {
      Harness harness(
          choice(),
          ResolveLayer({.q_heads = head_count, .kv_heads = 1, .qk_dim = 32, .window = window}),
          {.thread_count = 4, .forced_split_count = split_count});
      Harness::Sequence sequence;
      const std::vector<float> out = ToFloats(
          harness
              .RunStep(sequence, Tensor::FromFloats(DataType::kF32, {1, head_count, 32}, q),
                       Tensor::FromFloats(DataType::kF32, {kLength, 1, 32}, k),
                       Tensor::FromFloats(DataType::kF32, {kLength, 1, 32}, v))
              .out);
      for (int64_t head = 0; head < head_count; ++head) {
        EXPECT_NEAR(out[head * 32 + head], boundary_keys[head] >= kLength - window ? 1 : 0,
                    IsQuantized(type()) ? GetErrorBounds(ResolveLayer()).against_inputs : 1e-6)
            << "key " << boundary_keys[head] << ", window " << window << ", splits " << split_count;
      }
    }
  }
}

TEST_P(ConformanceTest, HalfPrecisionOutputsEqualRoundedF32Output) {
  std::mt19937 random(1);
  Harness harness(choice(), ResolveLayer({.q_heads = 4, .kv_heads = 2, .qk_dim = 40}));
  const Tensor q = MakeRandomTensor(DataType::kBf16, {20, 4, 40}, random);
  const Tensor kv = MakeRandomTensor(DataType::kBf16, {20, 2, 40}, random);
  Harness::Sequence sequence;
  const Tensor f32_out = harness.RunStep(sequence, q, kv, kv).out;
  for (const DataType out_type : {DataType::kF16, DataType::kBf16}) {
    EXPECT_EQ(ToFloats(harness.RunBatch({{&sequence, q}}, out_type)[0].out),
              ToFloats(RoundToType(out_type, f32_out)));
  }
}

}  // namespace
}  // namespace attnd::test
