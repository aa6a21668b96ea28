// Tests, through the engine, that keys with a constant offset or uneven channel scales stay within
// each quantized type's error bound.
#include <array>
#include <ranges>

#include "kernels/reference/random_tensor.h"
#include "tests/conformance/comparison.h"
#include "tests/conformance/harness.h"
#include "tests/conformance/small_chunk_server.h"
#include "tests/support/raw_block_pool.h"

namespace attnd::test {
namespace {

class KeyTransformTest : public ConformanceTest {};
INSTANTIATE_TEST_SUITE_P(Each, KeyTransformTest,
                         testing::ValuesIn(ListConformanceCases(std::array{
                             DataType::kInt8, DataType::kFp8, DataType::kInt4})),
                         ConformanceTest::GetCaseName);

enum class KeyDistribution : uint8_t {
  kOffsetInFourChannels,
  kOffsetInAllChannels,
  kHalvesOnDifferentScales,
  kDominantQueryDirection,
};

// Inputs with one KeyDistribution, and buffers for their outputs. For every distribution, the
// scores within a row have the same variance as with unit Gaussian inputs.
struct UnevenInputs {
  static constexpr int64_t kTokenCount = 96;

  UnevenInputs(const LayerSpec& spec, KeyDistribution distribution, std::mt19937 random)
      : layer(spec),
        q(MakeRandomTensor(DataType::kF32, {kTokenCount, layer.q_heads, layer.qk_dim}, random)),
        k(MakeRandomTensor(DataType::kF32, {kTokenCount, layer.kv_heads, layer.qk_dim}, random)),
        v(MakeRandomTensor(DataType::kF32, {kTokenCount, layer.kv_heads, layer.v_dim}, random)) {
    const int64_t dim = layer.qk_dim;
    std::vector<float> queries = ToFloats(q);
    std::vector<float> keys = ToFloats(k);
    for (int64_t row = 0; row < std::ssize(keys) / dim; ++row) {
      const std::span key(&keys[row * dim], dim);
      const float mean = std::reduce(key.begin(), key.end()) / static_cast<float>(dim);
      const auto head = static_cast<float>(row % layer.kv_heads);
      for (int64_t i = 0; i < dim; ++i) {
        using enum KeyDistribution;
        if (distribution == kOffsetInFourChannels && i % (dim / 2) < 2) key[i] += 150 - 250 * head;
        if (distribution == kOffsetInAllChannels) key[i] += 20 + 10 * head;
        if (distribution == kHalvesOnDifferentScales && i < dim / 2) key[i] *= 30;
        if (distribution == kDominantQueryDirection) key[i] += 5 - mean;
      }
    }
    for (int64_t i = 0; i < std::ssize(queries); ++i) {
      using enum KeyDistribution;
      if (distribution == kHalvesOnDifferentScales && i % dim < dim / 2) queries[i] /= 30;
      if (distribution == kDominantQueryDirection) queries[i] += 10;
    }
    q = Tensor::FromFloats(DataType::kF32, q.view().shape, queries);
    k = Tensor::FromFloats(DataType::kF32, k.view().shape, keys);
  }

  StepArgs MakeStep(Sequence& sequence, Range tokens) {
    StepArgs args{.sequences = {&sequence},
                  .q = q.view().Tokens(tokens.begin, tokens.size()),
                  .k = k.view().Tokens(tokens.begin, tokens.size()),
                  .output = StepOutput{out.mutable_view(), lse.data()}.SliceTokens(tokens.begin,
                                                                                   tokens.size())};
    if (!layer.v_from_k) args.v = v.view().Tokens(tokens.begin, tokens.size());
    return args;
  }

  void RunSteps(const Model& model, Sequence& sequence, Range tokens, int64_t step_size) {
    for (int64_t first = tokens.begin; first < tokens.end; first += step_size)
      ValueOrDie(model.Run(MakeStep(sequence, {first, Min(tokens.end, first + step_size)})));
  }

  // Compares the rows from `first_token` on with the reference on the unquantised inputs.
  void ExpectWithinBounds(int64_t first_token = 0) const {
    const int64_t count = kTokenCount - first_token;
    const ReferenceResult expected =
        ComputeReferenceAttention(layer, q.view().Tokens(first_token, count), k, v);
    const double bound = GetErrorBounds(layer).against_inputs;
    EXPECT_LE(ComputeRelativeError(ToFloats(out.view().Tokens(first_token, count)), expected.out),
              bound);
    // An absolute error in the LSE is a relative error in the weight of a merged result.
    double squared_error = 0;
    for (size_t row = 0; row < expected.lse.size(); ++row)
      squared_error += std::pow(lse[first_token * layer.q_heads + row] - expected.lse[row], 2);
    EXPECT_LE(std::sqrt(squared_error / static_cast<double>(expected.lse.size())), bound);
  }

  LayerSpec layer;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out{DataType::kF32, {kTokenCount, layer.q_heads, layer.v_dim}};
  std::vector<float> lse = std::vector<float>(kTokenCount * layer.q_heads);
};

constexpr Range kAllTokens{0, UnevenInputs::kTokenCount};

Layer MakeGroupedLayer() { return {.q_heads = 4, .kv_heads = 2, .qk_dim = 64}; }

Model CreateOneLayerModel(const Client& client, const Layer& layer, DataType type) {
  return ValueOrDie(
      client.CreateModel({.name = "m", .layers = {layer}, .kv_type = type, .fingerprint = "f"}));
}

TEST_P(KeyTransformTest, UnevenKeysKeepErrorBoundsInPrefillAndDecode) {
  const Model model =
      CreateOneLayerModel(StartSmallChunkServer(choice(), {}, {}), MakeGroupedLayer(), type());
  using enum KeyDistribution;
  for (const KeyDistribution distribution : {kOffsetInFourChannels, kOffsetInAllChannels,
                                             kHalvesOnDifferentScales, kDominantQueryDirection}) {
    for (const int64_t first_step_size : {kAllTokens.end, int64_t{1}}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(distribution) << " " << first_step_size);
      UnevenInputs inputs(ResolveLayer(MakeGroupedLayer()), distribution, std::mt19937(1));
      Sequence sequence = ValueOrDie(model.OpenSequence());
      const int64_t middle = Max(20, first_step_size);
      inputs.RunSteps(model, sequence, {0, middle}, first_step_size);
      inputs.RunSteps(model, sequence, {middle, kAllTokens.end}, kAllTokens.end);
      // The transform uses the dominant query direction only from the eighth token on.
      inputs.ExpectWithinBounds(
          distribution == kDominantQueryDirection && first_step_size == 1 ? 7 : 0);
    }
  }
}

TEST_P(KeyTransformTest, SoftcapSinksAndLatentValuesIncludeOffset) {
  Layer with_sinks = MakeGroupedLayer();
  with_sinks.sinks = {-10, 0, 5, 20};
  Layer capped = with_sinks;
  capped.softcap = 40;
  Layer latent = with_sinks;
  latent.v_from_k = true;
  latent.v_dim = 48;
  for (const Layer& layer : {with_sinks, capped, latent}) {
    const Model model = CreateOneLayerModel(
        StartSmallChunkServer(choice(), {.forced_split_count = 2}, {.micro_batch_cost = 1}), layer,
        type());
    for (const KeyDistribution distribution :
         {KeyDistribution::kOffsetInFourChannels, KeyDistribution::kHalvesOnDifferentScales}) {
      UnevenInputs inputs(ResolveLayer(layer), distribution, std::mt19937(2));
      Sequence sequence = ValueOrDie(model.OpenSequence());
      inputs.RunSteps(model, sequence, kAllTokens, kAllTokens.end);
      inputs.ExpectWithinBounds();
    }
  }
}

TEST_P(KeyTransformTest, ForkAndCopyAfterKeepPathMatchSourceBitwise) {
  const Layer layer = MakeGroupedLayer();
  const Model model = CreateOneLayerModel(StartSmallChunkServer(choice(), {}, {}), layer, type());
  const Model other_model =
      CreateOneLayerModel(StartSmallChunkServer(choice(), {}, {}), layer, type());
  UnevenInputs inputs(ResolveLayer(layer), KeyDistribution::kOffsetInFourChannels, std::mt19937(3));
  // The transform is still provisional at 6 tokens, and fixed at 40.
  for (const int64_t length : {6, 40}) {
    Sequence source = ValueOrDie(model.OpenSequence());
    inputs.RunSteps(model, source, {0, length - 2}, length);
    // A tree whose second node is a rejected draft, and whose third holds the next token.
    UnevenInputs drafts = inputs;
    for (Tensor* tensor : {&drafts.q, &drafts.k, &drafts.v})
      CopyTensor(tensor->view().Tokens(length - 1, 1), tensor->mutable_view().Tokens(length, 1));
    CopyTensor(inputs.v.view().Tokens(90, 1), drafts.v.mutable_view().Tokens(length - 1, 1));
    StepArgs tree = drafts.MakeStep(source, {length - 2, length + 1});
    tree.layouts = {{.parents = {-1, 0, 0}}};
    ValueOrDie(model.Run(tree));
    ValueOrDie(source.KeepPath({0, 2}));

    Sequence fork = ValueOrDie(source.Fork());
    Sequence copy = ValueOrDie(other_model.CopySequence(source));
    const auto run_to_end = [&](const Model& sequence_model, Sequence& sequence) {
      inputs.RunSteps(sequence_model, sequence, {length, kAllTokens.end}, kAllTokens.end);
      return ToFloats(inputs.out);
    };
    const std::vector<float> expected = run_to_end(model, fork);
    inputs.ExpectWithinBounds(length);
    EXPECT_TRUE(run_to_end(model, source) == expected) << length;
    EXPECT_TRUE(run_to_end(other_model, copy) == expected) << length;
  }
}

TEST_P(KeyTransformTest, PrefixHitUsesPagesOfOneTransform) {
  const Layer layer = MakeGroupedLayer();
  const Model model =
      CreateOneLayerModel(StartSmallChunkServer(choice(), {.page_tokens = 16}, {}), layer, type());
  UnevenInputs inputs(ResolveLayer(layer), KeyDistribution::kOffsetInFourChannels, std::mt19937(4));
  const Prefix prefix{std::vector<uint32_t>(kAllTokens.end, 7)};
  // Both sequences open before either has added pages to the prefix cache, and their first steps
  // produce different transforms.
  Sequence shorter = ValueOrDie(model.OpenSequence(prefix));
  Sequence longer = ValueOrDie(model.OpenSequence(prefix));
  inputs.RunSteps(model, shorter, {0, 16}, 16);
  inputs.RunSteps(model, longer, {0, 48}, 48);
  inputs.RunSteps(model, longer, {48, kAllTokens.end}, 48);
  const std::vector<float> expected = ToFloats(inputs.out);
  ValueOrDie(longer.Truncate(48));

  Sequence hit = ValueOrDie(model.OpenSequence({std::vector<uint32_t>(49, 7)}));
  ASSERT_EQ(ValueOrDie(hit.Length(0)), 48);
  inputs.RunSteps(model, hit, {48, kAllTokens.end}, 48);
  EXPECT_TRUE(ToFloats(inputs.out) == expected);
}

TEST_P(KeyTransformTest, BatchInvariantModeRemovesOffsetAndMatchesDecodeBitwise) {
  const Layer layer = MakeGroupedLayer();
  const Model model = CreateOneLayerModel(
      StartSmallChunkServer(choice(), {.batch_invariant = true}, {}), layer, type());
  UnevenInputs inputs(ResolveLayer(layer), KeyDistribution::kOffsetInFourChannels, std::mt19937(5));
  Sequence prefilled = ValueOrDie(model.OpenSequence());
  inputs.RunSteps(model, prefilled, kAllTokens, kAllTokens.end);
  const std::vector<float> expected = ToFloats(inputs.out);
  // Subtracting the first key doubles the variance of the others.
  EXPECT_LE(
      ComputeRelativeError(
          expected, ComputeReferenceAttention(inputs.layer, inputs.q, inputs.k, inputs.v).out),
      std::numbers::sqrt2 * GetErrorBounds(inputs.layer).against_inputs);
  Sequence decoded = ValueOrDie(model.OpenSequence());
  inputs.RunSteps(model, decoded, {0, 20}, 1);
  EXPECT_TRUE(ToFloats(inputs.out) == expected);
}

// A block pool with one layer, in which each request has six blocks of its own.
class UnevenPool {
 public:
  static constexpr int32_t kRequestBlockCount = UnevenInputs::kTokenCount / kPageTokens;

  UnevenPool(const BackendChoice& choice, DataType type, bool is_batch_invariant = false)
      : server_({.name = "m", .layers = {MakeGroupedLayer()}, .kv_type = type},
                choice.CreateBackend({.pool_bytes = 1 << 20,
                                      .page_tokens = kPageTokens,
                                      .batch_invariant = is_batch_invariant})),
        pool_(*server_.engine, 8L * kRequestBlockCount, {"m", {{.block_tokens = kPageTokens}}}) {}

  void RunSteps(UnevenInputs& inputs, int32_t request_index, Range tokens, int64_t step_size,
                bool should_write = true) {
    for (int64_t first = tokens.begin; first < tokens.end; first += step_size) {
      const int64_t count = Min(step_size, tokens.end - first);
      PoolRow row{{}, static_cast<int32_t>(first + count), static_cast<int32_t>(count)};
      for (int32_t block = 0; block * kPageTokens < first + count; ++block)
        row.block_ids.push_back(request_index * kRequestBlockCount + block);
      Step step{.q = inputs.q.view(), .output = {inputs.out.mutable_view(), inputs.lse.data()}};
      if (should_write) {
        step.k = inputs.k.view();
        step.v = inputs.v.view();
      }
      ValueOrDie(pool_.RunStep(step.SliceTensors(first, count), pool_.MakePlan({row})));
    }
  }
  const RawBlockPool& pool() const { return pool_; }

 private:
  MeanServer server_;
  RawBlockPool pool_;
};

TEST_P(KeyTransformTest, BlockPoolKeepsErrorBoundsAfterTinyFirstSteps) {
  using enum KeyDistribution;
  for (const KeyDistribution distribution :
       {kOffsetInFourChannels, kHalvesOnDifferentScales, kDominantQueryDirection}) {
    SCOPED_TRACE(static_cast<int>(distribution));
    UnevenPool pool(choice(), type());
    UnevenInputs first(ResolveLayer(MakeGroupedLayer()), distribution, std::mt19937(1));
    pool.RunSteps(first, 0, {0, 4}, 1);
    pool.RunSteps(first, 0, {4, kAllTokens.end}, kAllTokens.end);
    first.ExpectWithinBounds(4);
    // The first request moves to the blocks of request 5 while the transform is provisional.
    const auto list_slots = [](int64_t request_index) {
      return std::vector<int64_t>(
          std::from_range,
          std::views::iota(request_index * kAllTokens.end, (request_index + 1) * kAllTokens.end));
    };
    ValueOrDie(pool.pool().CopySlots(list_slots(0), list_slots(5)));
    // The transform changes with the next two requests, and is final for the third.
    for (const int32_t request_index : {0, 1, 2}) {
      UnevenInputs later(first.layer, distribution, std::mt19937(2 + request_index));
      pool.RunSteps(later, request_index, kAllTokens, kAllTokens.end);
      later.ExpectWithinBounds();
    }
    pool.RunSteps(first, 5, kAllTokens, kAllTokens.end, /*should_write=*/false);
    first.ExpectWithinBounds();
  }
}

TEST_P(KeyTransformTest, BlockPoolIgnoresWarmUpOfRepeatedToken) {
  UnevenPool pool(choice(), type());
  UnevenInputs inputs(ResolveLayer(MakeGroupedLayer()), KeyDistribution::kOffsetInFourChannels,
                      std::mt19937(1));
  UnevenInputs warm_up = inputs;
  warm_up.k = MakeFilledTensor(kAllTokens.end, 0, 2);
  warm_up.v = MakeFilledTensor(kAllTokens.end, 1, 2);
  for (const int32_t request_index : {0, 1, 2, 3})
    pool.RunSteps(warm_up, request_index, kAllTokens, kAllTokens.end);
  pool.RunSteps(inputs, 1, kAllTokens, kAllTokens.end);
  inputs.ExpectWithinBounds();
}

TEST_P(KeyTransformTest, BatchInvariantBlockPoolMatchesDecodeBitwise) {
  UnevenInputs inputs(ResolveLayer(MakeGroupedLayer()), KeyDistribution::kOffsetInFourChannels,
                      std::mt19937(5));
  UnevenPool(choice(), type(), /*is_batch_invariant=*/true)
      .RunSteps(inputs, 0, kAllTokens, kAllTokens.end);
  const std::vector<float> expected = ToFloats(inputs.out);
  EXPECT_LE(
      ComputeRelativeError(
          expected, ComputeReferenceAttention(inputs.layer, inputs.q, inputs.k, inputs.v).out),
      std::numbers::sqrt2 * GetErrorBounds(inputs.layer).against_inputs);
  UnevenPool(choice(), type(), /*is_batch_invariant=*/true).RunSteps(inputs, 3, {0, 8}, 1);
  EXPECT_TRUE(ToFloats(inputs.out) == expected);
}

}  // namespace
}  // namespace attnd::test
