// Seeded random scenarios that combine every feature, run through the client library and the
// engine.
#include <numeric>

#include "kernels/plan/cascade.h"
#include "tests/conformance/comparison.h"
#include "tests/conformance/harness.h"
#include "tests/conformance/random_layers.h"
#include "tests/conformance/small_chunk_server.h"

namespace attnd::test {
namespace {

// An independent implementation of the documented rules for which keys an entry's queries attend
// to.
class EntryVisibility {
 public:
  EntryVisibility(const LayerSpec& layer, const TokenLayout& layout, int64_t first_slot)
      : layer_(layer), layout_(layout), first_slot_(first_slot) {}

  std::optional<VisiblePair> operator()(int64_t token, int64_t, int64_t slot) const {
    const int64_t query_position = layout_.query_positions.empty()
                                       ? GetPosition(first_slot_ + token)
                                       : layout_.query_positions[token];
    const int64_t key_position = GetPosition(slot);
    if (!IsInWindow(layer_, query_position, key_position)) return std::nullopt;
    const int64_t node = slot - first_slot_;
    const bool is_visible = !layout_.parents.empty() && node >= 0
                                ? IsAncestor(node, token)
                                : key_position <= query_position || IsInSameSpan(node, token);
    return is_visible ? std::optional(VisiblePair{query_position - key_position}) : std::nullopt;
  }

 private:
  int64_t GetPosition(int64_t slot) const {
    if (layout_.parents.empty() || slot < first_slot_) return layout_.key_offset + slot;
    int64_t position = layout_.key_offset + first_slot_;
    for (int64_t node = slot - first_slot_; (node = layout_.parents[node]) >= 0;) ++position;
    return position;
  }
  bool IsAncestor(int64_t ancestor, int64_t node) const {
    while (node > ancestor) node = layout_.parents[node];
    return node == ancestor;
  }
  bool IsInSameSpan(int64_t first_node, int64_t second_node) const {
    return std::ranges::any_of(layout_.spans, [&](Range span) {
      return span.begin <= std::min(first_node, second_node) &&
             std::max(first_node, second_node) < span.end;
    });
  }

  const LayerSpec& layer_;
  const TokenLayout& layout_;
  int64_t first_slot_;
};

// Returns a random layer, and a second layer that reads its cache. Their window and chunk sizes are
// multiplied by `window_multiplier`.
std::vector<Layer> MakeRandomLayers(std::mt19937& random, int64_t window_multiplier = 1) {
  Layer source = MakeRandomSmallLayer(random);
  Layer reader = source;
  reader.kv_from_layer = 0;
  reader.window =
      std::min({source.window.value_or(50), source.chunk.value_or(50), DrawInteger(random, 1, 50)});
  for (auto* limit : {&source.window, &source.chunk, &reader.window, &reader.chunk}) {
    if (*limit) **limit *= window_multiplier;
  }
  reader.sinks.clear();
  reader.sinks_per_step = true;
  return {source, reader};
}

// Runs random forward passes on two sequences of a model from MakeRandomLayers, and compares every
// output with the reference.
class RandomScenario {
 public:
  RandomScenario(const BackendChoice& choice, const Client& client, DataType type,
                 std::mt19937& random, int64_t window_multiplier = 1)
      : choice_(choice),
        random_(random),
        model_(ValueOrDie(
            client.CreateModel({"random", MakeRandomLayers(random, window_multiplier), type}))),
        layers_{ValueOrDie(LayerSpec::Resolve(model_.spec().layers[0], type)),
                ValueOrDie(LayerSpec::Resolve(model_.spec().layers[1], type))},
        comparison_(layers_[0]) {
    layers_[1].sinks = ToFloats(MakeRandomF32(1, 1, layers_[1].q_heads));
    for (int i = 0; i < 2; ++i) {
      sequences_.push_back(
          {ValueOrDie(model_.OpenSequence()), DrawChoice<int64_t>(random, {0, 0, 1003})});
    }
  }

  void RunIndependent() {
    RunRandomForwardPass([&] { return DrawInteger(random_, 30, 150); });
    for (int pass = 1; pass < 5; ++pass)
      RunRandomForwardPass([&] { return DrawChoice<int64_t>(random_, {1, 9, 20, 110}); });
    QueryAtExplicitPositions(70);
    comparison_.ExpectWithinBounds();
  }

  // Forks the second sequence from the first, then runs steps short enough for cascade attention.
  void RunForked() {
    while (sequences_[0].k.size() < 130)
      RunRandomForwardPass([&] { return DrawInteger(random_, 65, 80); });
    sequences_[1] = {ValueOrDie(sequences_[0].sequence.Fork()), sequences_[0].key_offset,
                     sequences_[0].k, sequences_[0].v};
    comparison_ = ReferenceComparison(layers_[0]);
    for (int pass = 0; pass < 4; ++pass) RunRandomForwardPass([] { return 4; });
    QueryAtExplicitPositions(4);
    comparison_.ExpectWithinBounds();
  }

 private:
  struct TrackedSequence {
    Sequence sequence;
    int64_t key_offset;
    std::vector<std::vector<float>> k;  // K and V have one element per token.
    std::vector<std::vector<float>> v;
  };

  Tensor MakeRandomF32(int64_t token_count, int64_t head_count, int64_t dim) {
    return MakeRandomTensor(DataType::kF32, {token_count, head_count, dim}, random_);
  }

  TokenLayout MakeRandomLayout(int64_t token_count, int64_t key_offset) {
    TokenLayout layout{.key_offset = key_offset};
    enum LayoutKind : uint8_t { kCausal, kTree, kSpans };
    const auto kind = static_cast<LayoutKind>(DrawInteger(random_, 0, 2));
    for (int64_t node = 0; kind == kTree && node < token_count; ++node) {
      layout.parents.push_back(DrawInteger(random_, std::max<int64_t>(-1, node - 4), node - 1));
    }
    for (int64_t end = 0; kind == kSpans && end < token_count; end = layout.spans.back().end) {
      const int64_t begin = std::min(token_count, end + DrawInteger(random_, 0, 20));
      layout.spans.push_back({begin, std::min(token_count, begin + DrawInteger(random_, 1, 70))});
    }
    return layout;
  }

  void RunRandomForwardPass(absl::FunctionRef<int64_t()> get_token_count) {
    StepArgs args;
    for (TrackedSequence& tracked : sequences_) {
      args.sequences.push_back(&tracked.sequence);
      args.counts.push_back(get_token_count());
      args.layouts.push_back(MakeRandomLayout(args.counts.back(), tracked.key_offset));
    }
    RunForwardPass(args);
    for (size_t i = 0; i < sequences_.size(); ++i)
      KeepRandomPath(sequences_[i], args.layouts[i].parents);
  }

  void RunForwardPass(StepArgs args) {
    const LayerSpec& layer = layers_[0];
    const int64_t token_count = std::reduce(args.counts.begin(), args.counts.end());
    const Tensor k = MakeRandomF32(token_count, layer.kv_heads, layer.qk_dim);
    const Tensor v = MakeRandomF32(token_count, layer.kv_heads, layer.v_dim);
    for (int64_t token = 0; token < token_count; ++token) {
      TrackedSequence& tracked = sequences_[token < args.counts[0] ? 0 : 1];
      tracked.k.push_back(ToFloats(k.view().Tokens(token, 1)));
      tracked.v.push_back(ToFloats(v.view().Tokens(token, 1)));
    }
    StepArgs append_args = args;
    append_args.k = k;
    if (!layer.v_from_k) append_args.v = v;
    if (DrawOneIn(random_, 2)) SplitOffRope(append_args.k, append_args.k_rope);
    RunAndCompareStep(append_args);
    args.layer = 1;
    args.sinks = layers_[1].sinks;
    args.at_end = DrawOneIn(random_, 2);
    RunAndCompareStep(args);
  }

  // Moves the last six dimensions of `tensor` to `rope`.
  static void SplitOffRope(std::optional<TensorView>& tensor, std::optional<TensorView>& rope) {
    if (!tensor) return;
    TensorView& rope_view = rope.emplace(*tensor);
    tensor->shape.dim -= rope_view.shape.dim = 6;
    rope_view.data += tensor->shape.dim * sizeof(float);
  }

  void RunAndCompareStep(StepArgs args) {
    LayerSpec layer = layers_[args.layer];
    const int64_t token_count = std::reduce(args.counts.begin(), args.counts.end());
    const Tensor q = MakeRandomF32(token_count, layer.q_heads, layer.qk_dim);
    Tensor out(DataType::kF32, {token_count, layer.q_heads, layer.v_dim});
    std::vector<float> lse(token_count * layer.q_heads);
    args.q = q;
    if (DrawOneIn(random_, 2)) SplitOffRope(args.q, args.q_rope);
    args.output = {out.mutable_view(), lse.data()};
    args.omit_sink = DrawOneIn(random_, 4);
    if (args.omit_sink) layer.sinks.clear();
    ValueOrDie(model_.Run(args));

    for (int64_t i = 0, first_token = 0; i < 2; first_token += args.counts[i++]) {
      const int64_t entry_token_count = args.counts[i];
      const float* entry_lse = args.output.SliceTokens(first_token, entry_token_count).lse;
      comparison_.AddRows(out.view().Tokens(first_token, entry_token_count),
                          {entry_lse, entry_lse + entry_token_count * layer.q_heads},
                          {choice_, layer, q.view().Tokens(first_token, entry_token_count),
                           StackTokens(sequences_[i].k), StackTokens(sequences_[i].v),
                           EntryVisibility(layer, args.layouts[i],
                                           std::ssize(sequences_[i].k) - entry_token_count)});
      ASSERT_EQ(ValueOrDie(sequences_[i].sequence.Length(args.layer)), std::ssize(sequences_[i].k));
    }
  }

  Tensor StackTokens(const std::vector<std::vector<float>>& token_values) const {
    std::vector<float> values;
    for (const std::vector<float>& token : token_values) AppendAll(values, token);
    const int64_t head_count = layers_[0].kv_heads;
    return Tensor::FromFloats(
        DataType::kF32,
        {std::ssize(token_values), head_count, std::ssize(token_values[0]) / head_count}, values);
  }

  // If the last step was a speculation tree, keeps a random path from its root.
  void KeepRandomPath(TrackedSequence& tracked, const std::vector<int64_t>& parents) {
    if (parents.empty()) return;
    std::vector<int64_t> path;
    for (int64_t node = DrawInteger(random_, -1, std::ssize(parents) - 1); node >= 0;
         node = parents[node]) {
      path.insert(path.begin(), node);
    }
    ValueOrDie(tracked.sequence.KeepPath(path));
    for (auto* token_values : {&tracked.k, &tracked.v}) {
      const std::vector nodes(token_values->end() - std::ssize(parents), token_values->end());
      token_values->resize(token_values->size() - parents.size());
      for (const int64_t node : path) token_values->push_back(nodes[node]);
    }
  }

  // Queries unordered positions, from 60 before the end of each sequence to 20 past it.
  void QueryAtExplicitPositions(int64_t query_count) {
    StepArgs args{.layer = DrawInteger(random_, 0, 1), .counts = {query_count, 3}};
    if (args.layer == 1) args.sinks = layers_[1].sinks;
    for (size_t i = 0; i < sequences_.size(); ++i) {
      if (sequences_[i].k.empty()) return;
      args.sequences.push_back(&sequences_[i].sequence);
      TokenLayout& layout =
          args.layouts.emplace_back(TokenLayout{.key_offset = sequences_[i].key_offset});
      const int64_t end = layout.key_offset + std::ssize(sequences_[i].k);
      while (std::ssize(layout.query_positions) < args.counts[i]) {
        layout.query_positions.push_back(
            DrawInteger(random_, std::max<int64_t>(0, end - 60), end + 20));
      }
    }
    RunAndCompareStep(args);
  }

  const BackendChoice& choice_;
  std::mt19937& random_;
  Model model_;
  std::vector<LayerSpec> layers_;
  std::vector<TrackedSequence> sequences_;
  ReferenceComparison comparison_;
};

TEST_P(ConformanceTest, RandomFeatureCombinationsMatchReference) {
  for (const int seed : SelectSeeds(16)) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed * 10 + static_cast<int>(type()));
    const Client client = StartSmallChunkServer(
        choice(),
        {.page_tokens = DrawChoice(random, {16, 64}),
         .thread_count = DrawChoice(random, {1, 3}),
         .batch_invariant = DrawOneIn(random, 3),
         .forced_split_count = DrawChoice(random, {0, 0, 3})},
        {DrawChoice<int64_t>(random, {INT64_MAX, 20'000}), DrawChoice(random, {1e12, 1.0})});
    RandomScenario(choice(), client, type(), random).RunIndependent();
  }
}

TEST_P(TwoTypesTest, CascadeOverForksWithAllFeaturesMatchesReference) {
  int64_t saved_key_count = 0;
  for (int seed = 0; seed < 3; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed * 10 + static_cast<int>(type()));
    std::unique_ptr<Backend> backend =
        choice().CreateBackend({.pool_bytes = 4 << 20,
                                .page_tokens = DrawChoice(random, {16, 64}),
                                .thread_count = DrawChoice(random, {1, 3}),
                                .forced_split_count = DrawChoice(random, {0, 0, 3}),
                                .force_cascade = true});
    FillWithNan(*backend, 0, backend->info().pool_bytes);
    const auto count_saved_keys = [&saved_key_count,
                                   sharing = backend->info().cascade_options](const Batch& batch) {
      saved_key_count += CountKeysSavedByCascade(batch, sharing);
    };
    const Client client = ValueOrDie(Client::Over(std::make_shared<Engine>(
        std::move(backend), EngineOptions{.scheduler = {.on_batch = count_saved_keys}})));
    RandomScenario(choice(), client, type(), random, 20).RunForked();
  }
  EXPECT_EQ(saved_key_count > 0, choice().backend != "reference");
}

// A sequence's outputs must be bitwise identical for any thread count, split count, step size,
// micro-batch size and other sequence in the batch.
TEST_P(ConformanceTest, BatchInvariantOutputIsIndependentOfScheduling) {
  constexpr int64_t kLength = 2200;
  constexpr int64_t kQueryCount = 110;
  for (const int seed : SelectSeeds(4)) {
    std::mt19937 random(seed * 10 + static_cast<int>(type()));
    Layer layer{.q_heads = 6, .kv_heads = 2, .qk_dim = 32};
    if (seed % 2 == 1) {
      AddRandomVariants(layer, random);
      AddRandomStorage(layer, random);
      layer.chunk.reset();
      layer.window = 1500;
    }
    const int64_t v_dim = layer.v_dim.value_or(32);
    const Tensor q = MakeRandomTensor(DataType::kF32, {kQueryCount + 7, 6, 32}, random);
    const Tensor k = MakeRandomTensor(DataType::kF32, {kLength + 7, 2, 32}, random);
    const Tensor v = MakeRandomTensor(DataType::kF32, {kLength + 7, 2, v_dim}, random);

    const auto run_sequence = [&](int thread_count, int split_count, int64_t step_size,
                                  int64_t other_token_count, double micro_batch_cost) {
      const Client client = StartSmallChunkServer(choice(),
                                                  {.page_tokens = seed % 3 == 1 ? 16 : 64,
                                                   .thread_count = thread_count,
                                                   .batch_invariant = true,
                                                   .forced_split_count = split_count},
                                                  {.micro_batch_cost = micro_batch_cost});
      const Model model = ValueOrDie(client.CreateModel({"m", {layer}, type()}));
      Sequence sequence = ValueOrDie(model.OpenSequence());
      Sequence other_sequence = ValueOrDie(model.OpenSequence());
      std::vector<float> outputs;
      for (int64_t first_token = 0, entry_token_count = kLength - kQueryCount;
           first_token < kLength; first_token += entry_token_count, entry_token_count = step_size) {
        const int64_t token_count = entry_token_count + other_token_count;
        StepArgs args{.sequences = {&sequence, &other_sequence},
                      .counts = {entry_token_count, other_token_count},
                      .k = k.view().Tokens(first_token, token_count)};
        if (!layer.v_from_k) args.v = v.view().Tokens(first_token, token_count);
        Tensor out(DataType::kF32, {token_count, 6, v_dim});
        if (first_token > 0)
          args.q = q.view().Tokens(first_token - (kLength - kQueryCount), token_count);
        args.output = {out.mutable_view()};
        ValueOrDie(model.Run(args));
        if (first_token > 0) AppendAll(outputs, ToFloats(out.view().Tokens(0, entry_token_count)));
      }
      return outputs;
    };
    const std::vector<float> expected = run_sequence(1, 0, kQueryCount, 0, 1e12);
    ASSERT_EQ(std::ssize(expected), kQueryCount * 6 * v_dim);
    EXPECT_TRUE(run_sequence(7, 0, kQueryCount, 7, 1) == expected) << "seed " << seed;
    EXPECT_TRUE(run_sequence(2, 3, 11, 1, 1e12) == expected) << "seed " << seed;
    EXPECT_TRUE(run_sequence(3, 0, 1, 2, 1e12) == expected) << "seed " << seed;
  }
}

}  // namespace
}  // namespace attnd::test
