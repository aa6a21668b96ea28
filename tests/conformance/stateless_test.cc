// Tests the stateless Attention call, with known answers and with seeded random inputs.
#include <cfloat>

#include "kernels/numerics/convert.h"
#include "tests/conformance/comparison.h"
#include "tests/conformance/harness.h"
#include "tests/conformance/random_layers.h"
#include "tests/conformance/small_chunk_server.h"

namespace attnd::test {
namespace {

class StatelessTest : public ConformanceTest {
 protected:
  // Runs a batch of one sequence with Q and K zero, and returns each query's output.
  std::vector<float> ComputeMeans(int64_t query_count, const std::vector<float>& values,
                                  AttentionArgs args) {
    const Tensor q = MakeFilledTensor(query_count, 0);
    const Tensor k = RoundToType(type(), MakeFilledTensor(std::ssize(values), 0));
    const Tensor v = RoundToType(type(), MakePerTokenTensor(values));
    Tensor out = MakeFilledTensor(query_count, -1);
    lse_.assign(query_count, -1);
    args.q = {q};
    args.k = {k};
    args.v = {v};
    args.output = {out.mutable_view(), lse_.data()};
    const Client client = StartSmallChunkServer(choice(), {}, {});
    ValueOrDie(client.Attention(args));
    EXPECT_EQ(ValueOrDie(client.GetInfo()).used_pages, 0);
    return GetRowValues(out);
  }

  std::vector<float> lse_;
};
INSTANTIATE_TEST_SUITE_P(Each, StatelessTest, testing::ValuesIn(ListConformanceCases(kFloatTypes)),
                         ConformanceTest::GetCaseName);

TEST_P(StatelessTest, QueriesBeforeFirstKeyReturnZero) {
  EXPECT_THAT(ComputeMeans(3, {7}, {.causal = true}), Near({0, 0, 7}));
  EXPECT_THAT(lse_, Near({-INFINITY, -INFINITY, 0}));
  EXPECT_THAT(ComputeMeans(2, {}, {}), Near({0, 0}));
}

TEST_P(StatelessTest, SoftcapKeepsPaddingMasked) {
  EXPECT_THAT(ComputeMeans(1, std::vector<float>(65, 1), {.softcap = 1}), Near({1}));
}

TEST_P(StatelessTest, AdditiveMaskIsNeitherScaledNorCapped) {
  const Tensor mask = Tensor::FromFloats(DataType::kF32, {1, 1, 2}, {0, std::log(3.0F)});
  EXPECT_THAT(ComputeMeans(1, {0, 1}, {.mask = {{mask}}, .scale = 0.125F, .softcap = 0.5F}),
              Near({0.75}));
}

TEST_P(StatelessTest, WindowBoundsAreInclusive) {
  EXPECT_THAT(ComputeMeans(5, MakeConsecutiveValues(0, 5), {.window_left = 1, .window_right = 2}),
              Near({1, 1.5, 2.5, 3, 3.5}));
  EXPECT_THAT(ComputeMeans(2, MakeConsecutiveValues(0, 5), {.window_left = 0}), Near({3.5, 4}));
}

TEST_P(StatelessTest, FullyMaskedRowReturnsZero) {
  const Tensor mask = Tensor::FromFloats(DataType::kF32, {3, 1, 2},
                                         {-INFINITY, -INFINITY, -FLT_MAX, -FLT_MAX, -FLT_MAX, 0});
  EXPECT_THAT(ComputeMeans(3, {1, 2}, {.mask = {{mask}}}), Near({0, 0, 2}));
}

TEST_P(StatelessTest, KeysBeyondKvLengthAreNotRead) {
  EXPECT_THAT(ComputeMeans(3, {1, 3, NAN}, {.causal = true, .q_lengths = {2}, .kv_lengths = {2}}),
              Near({1, 2, 0}));
}

TEST_P(StatelessTest, CascadeOverBroadcastKeysRespectsLengthsAndMask) {
  const Tensor q = MakeFilledTensor(3, 0);
  const Tensor k = RoundToType(type(), MakeFilledTensor(256, 0));
  const Tensor v = RoundToType(type(), MakePerTokenTensor(MakeConsecutiveValues(0, 256)));
  Tensor out = MakeFilledTensor(3, -1);
  AttentionArgs args{.q = {q.view().Tokens(0, 1), 3, q.view().token_stride}, .k = {k}, .v = {v}};
  args.kv_lengths = {256, 150, 201};
  args.output = {out.mutable_view()};
  const Client client = StartSmallChunkServer(choice(), {.force_cascade = true}, {});
  ValueOrDie(client.Attention(args));
  EXPECT_THAT(GetRowValues(out), Near({127.5, 74.5, 100}));

  std::vector<float> biases(3 * 256);
  std::fill_n(biases.begin() + 256, 100, -INFINITY);
  const Tensor mask = Tensor::FromFloats(DataType::kF32, {3, 1, 256}, biases);
  args.mask = {mask.view().Tokens(0, 1), 3, mask.view().token_stride};
  ValueOrDie(client.Attention(args));
  EXPECT_THAT(GetRowValues(out), Near({127.5, 124.5, 100}));
}

// A mask of shape [batch, heads, queries, keys]. Its runs of 100 keys are long enough to make whole
// key blocks hidden or visible.
class RandomMask {
 public:
  RandomMask(int64_t batch_size, Shape shape, std::mt19937& random)
      : batch_size_(batch_size), shape_(shape), biases_(batch_size * shape.size()) {
    const DataType type = DrawChoice(random, {DataType::kBool, DataType::kBool, DataType::kF32,
                                              DataType::kF16, DataType::kBf16});
    // Each run is hidden (0), mixed (1) or visible (2).
    std::vector<int64_t> run_kinds(CeilDiv(shape.dim, 100));
    for (int64_t i = 0; i < std::ssize(biases_); ++i) {
      if (i % (shape.dim * 20) == 0)
        std::ranges::generate(run_kinds, [&] { return DrawInteger(random, 0, 2); });
      const int64_t kind = run_kinds[i % shape.dim / 100];
      const bool is_hidden = kind == 0 || (kind == 1 && DrawOneIn(random, 2));
      const bool is_biased = kind == 1 && type != DataType::kBool;
      biases_[i] = is_hidden   ? -INFINITY
                   : is_biased ? static_cast<float>(DrawInteger(random, -8, 8)) / 4
                               : 0;
      if (type == DataType::kBool)
        AppendElement<uint8_t>(is_hidden ? 0 : DrawInteger(random, 1, 255));
      if (type == DataType::kF32) AppendElement(biases_[i]);
      if (type == DataType::kBf16) AppendElement(ConvertFromFloat<Bf16>(biases_[i]));
      if (type == DataType::kF16)
        AppendElement(is_hidden ? F16{0xfc00} : ConvertFromFloat<F16>(biases_[i]));
    }
    view_ = {{bytes_.data(), type, shape, shape.dim, shape.tokens * shape.dim},
             batch_size,
             shape.size()};
  }

  const BatchedTensorView& view() const { return view_; }
  float GetBias(int64_t row, int64_t head, int64_t token, int64_t key) const {
    return biases_[((row % batch_size_ * shape_.heads + head % shape_.heads) * shape_.tokens +
                    token % shape_.tokens) *
                       shape_.dim +
                   key];
  }

 private:
  template <class T>
  void AppendElement(T value) {
    AppendAll(bytes_, std::vector(reinterpret_cast<std::byte*>(&value),
                                  reinterpret_cast<std::byte*>(&value + 1)));
  }

  int64_t batch_size_;
  Shape shape_;
  std::vector<float> biases_;
  std::vector<std::byte> bytes_;
  BatchedTensorView view_;
};

// An independent implementation of the documented rules for which keys a query attends to. `row` is
// the index in the batch.
std::optional<VisiblePair> GetVisiblePair(const AttentionArgs& args, int64_t row, int64_t token,
                                          int64_t key, float bias) {
  const int64_t query_count =
      args.q_lengths.empty() ? args.q.first.shape.tokens : args.q_lengths[row];
  const int64_t key_count =
      args.kv_lengths.empty() ? args.k.first.shape.tokens : args.kv_lengths[row];
  const int64_t distance = key_count - query_count + token - key;
  if (token >= query_count || key >= key_count || bias == -INFINITY ||
      (args.causal && distance < 0) || (args.window_left >= 0 && distance > args.window_left) ||
      (args.window_right >= 0 && -distance > args.window_right)) {
    return std::nullopt;
  }
  return VisiblePair{distance, bias};
}

TEST_P(StatelessTest, RandomCallsMatchReference) {
  for (const int seed : SelectSeeds(40, std::size(kFloatTypes))) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Layer layer{.kv_heads = DrawChoice(random, {1, 2}),
                .qk_dim = DrawChoice(random, {16, 40}),
                .v_dim = DrawChoice(random, {16, 24})};
    layer.q_heads = layer.kv_heads * DrawChoice(random, {1, 2, 3});
    AddRandomVariants(layer, random);
    const int64_t batch_size = DrawInteger(random, 1, 3);
    const int64_t query_count = DrawInteger(random, 64, 120);
    const int64_t key_count = DrawChoice<int64_t>(random, {30, 129, 450});
    const auto pick_broadcast_or = [&](int64_t size) { return DrawOneIn(random, 2) ? 1 : size; };
    std::vector<StridedTensor> storage;
    storage.reserve(3);
    const auto make_batched_tensor = [&](int64_t count, Shape shape) {
      const TensorView flat_view =
          storage.emplace_back(type(), Shape{count * shape.tokens, shape.heads, shape.dim}, random)
              .view();
      return BatchedTensorView{flat_view.Tokens(0, shape.tokens), count,
                               shape.tokens * flat_view.token_stride};
    };
    AttentionArgs args{
        .q = make_batched_tensor(batch_size, {query_count, layer.q_heads, layer.qk_dim}),
        .k = make_batched_tensor(pick_broadcast_or(batch_size),
                                 {key_count, layer.kv_heads, layer.qk_dim}),
        .v = make_batched_tensor(pick_broadcast_or(batch_size),
                                 {key_count, layer.kv_heads, *layer.v_dim}),
        .causal = DrawOneIn(random, 3),
        .window_left = DrawChoice(random, {-1, -1, 0, 70}),
        .window_right = DrawChoice(random, {-1, -1, 0, 30}),
        .softcap = layer.softcap,
        .alibi_slopes = layer.alibi_slopes,
        .sinks = layer.sinks};
    for (int64_t row = 0; row < batch_size; ++row) {
      if (seed % 2 == 1)
        args.kv_lengths.push_back(DrawInteger(random, row == 0 ? key_count / 2 : 0, key_count));
      if (seed % 3 == 1)
        args.q_lengths.push_back(DrawInteger(random, row == 0 ? 64 : 0, query_count));
    }
    std::optional<RandomMask> mask;
    if (!DrawOneIn(random, 3)) {
      const int64_t mask_batch_size = pick_broadcast_or(batch_size);
      args.mask = mask.emplace(mask_batch_size,
                               Shape{pick_broadcast_or(query_count),
                                     pick_broadcast_or(layer.q_heads), key_count},
                               random)
                      .view();
    }
    Tensor out(DataType::kF32, args.output_shape());
    std::vector<float> lse(batch_size * query_count * layer.q_heads);
    args.output = {out.mutable_view(), lse.data()};
    ValueOrDie(StartSmallChunkServer(choice(),
                                     {.page_tokens = DrawChoice(random, {16, 64}),
                                      .thread_count = 3,
                                      .forced_split_count = DrawChoice(random, {0, 0, 3})},
                                     {.micro_batch_cost = DrawChoice(random, {1e12, 1.0})})
                   .Attention(args));

    ReferenceComparison comparison(ResolveLayer(layer));
    for (int64_t row = 0; row < batch_size; ++row) {
      const StepOutput output = args.output.SliceTokens(row * query_count, query_count);
      comparison.AddRows(output.out, {output.lse, output.lse + query_count * layer.q_heads},
                         {choice(), ResolveLayer(layer), args.q.GetRow(row), args.k.GetRow(row),
                          args.v.GetRow(row), [&](int64_t token, int64_t head, int64_t key) {
                            return GetVisiblePair(args, row, token, key,
                                                  mask ? mask->GetBias(row, head, token, key) : 0);
                          }});
    }
    comparison.ExpectWithinBounds();
  }
}

}  // namespace
}  // namespace attnd::test
