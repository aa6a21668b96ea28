#include "tests/support/differential_tester.h"

#include <algorithm>
#include <numeric>

#include "kernels/reference/attention.h"
#include "tests/conformance/random_layers.h"
#include "tests/support/matchers.h"

namespace attnd::test {
namespace {

// The documented bound on the relative error of an f32 cache.
constexpr double kMaxRelativeError = 2e-5;

void ExpectClose(const std::vector<float>& actual, const std::vector<float>& expected) {
  const std::vector<double> expected_doubles(expected.begin(), expected.end());
  ASSERT_LE(ComputeRelativeError(actual, expected_doubles), kMaxRelativeError);
}

}  // namespace

ModelSpec DifferentialTester::MakeRandomModel(std::mt19937& random) {
  std::vector<Layer> layers(2, {.q_heads = 4, .kv_heads = 2, .qk_dim = 16, .v_dim = 16});
  for (Layer& layer : layers) AddRandomVariants(layer, random);
  layers[0].chunk.reset();
  layers[1].window = DrawChoice(random, {1, 7, 40});
  layers[1].v_from_k = DrawOneIn(random, 2);
  const int64_t source_layer = DrawInteger(random, 0, 1);
  layers.push_back(layers[source_layer]);
  layers[2].kv_from_layer = source_layer;
  layers[2].sinks.clear();
  layers[2].sinks_per_step = true;
  return {"random", layers, DataType::kF32, "weights", DrawChoice<int64_t>(random, {0, 20})};
}

DifferentialTester::DifferentialTester(const Client& subject, const Client& baseline,
                                       const ModelSpec& model, std::mt19937& random,
                                       Options options)
    : clients_{subject, baseline},
      models_{ValueOrDie(subject.CreateModel(model)), ValueOrDie(baseline.CreateModel(model))},
      layers_(models_[0].spec().layers),
      random_(random),
      options_(std::move(options)) {}

void DifferentialTester::RunRandomCalls(int call_count) {
  for (int call_index = 0; call_index < call_count && !testing::Test::HasFailure(); ++call_index) {
    SCOPED_TRACE(call_index);
    if (std::ssize(pairs_) < options_.max_sequence_count &&
        (pairs_.empty() || DrawOneIn(random_, 2)))
      OpenPair();
    const int64_t pair_index = DrawInteger(random_, 0, std::ssize(pairs_) - 1);
    SequencePair& pair = pairs_[pair_index];
    const int64_t choice = DrawInteger(random_, 0, 15);
    if (choice == 0) {
      pairs_.erase(pairs_.begin() + pair_index);
    } else if (choice == 1 && std::ssize(pairs_) < options_.max_sequence_count) {
      SequencePair fork{.ids = pair.ids};
      for (Sequence& sequence : pair.sequences)
        fork.sequences.push_back(ValueOrDie(sequence.Fork()));
      pairs_.push_back(std::move(fork));
    } else if (choice == 2) {
      TruncatePair(pair);
    } else if (choice == 3) {
      ValueOrDie(pair.sequences[0].Reserve(DrawInteger(random_, 0, 60)));
    } else if (choice == 4) {
      RunQueryOnlyStep(pair);
    } else if (choice == 5) {
      RunStatelessAttention();
    } else if (choice < 8 && options_.perturb_sequence) {
      options_.perturb_sequence(pair.sequences[0]);
    } else {
      RunForwardPass();
    }
    std::erase_if(pairs_, [&](const SequencePair& live_pair) {
      return std::ssize(live_pair.ids) > options_.max_sequence_length;
    });
    for (SequencePair& live_pair : pairs_) {
      ASSERT_EQ(ValueOrDie(live_pair.sequences[0].NamedTokens()), std::ssize(live_pair.ids));
      for (int64_t layer = 0; layer < std::ssize(layers_); ++layer)
        ASSERT_EQ(ValueOrDie(live_pair.sequences[0].Length(layer)), std::ssize(live_pair.ids));
    }
  }
}

void DifferentialTester::GenerateKv(const std::vector<uint32_t>& ids, size_t first_position,
                                    int64_t tensor_seed, int64_t values_per_token,
                                    std::vector<float>& values) {
  uint32_t seed = tensor_seed;
  for (size_t token = 0; token < ids.size(); ++token) {
    seed = seed * 2654435761U + ids[token] + 1;
    if (token < first_position) continue;
    std::minstd_rand token_random(seed);
    std::normal_distribution<float> gaussian;
    for (int64_t i = 0; i < values_per_token; ++i) values.push_back(gaussian(token_random));
  }
}

void DifferentialTester::OpenPair() {
  SequencePair& pair = pairs_.emplace_back();
  pair.ids.assign(DrawInteger(random_, 1, 120), DrawInteger(random_, 0, 2));
  for (const Model& model : models_) {
    Sequence& sequence =
        pair.sequences.emplace_back(ValueOrDie(model.OpenSequence({pair.ids, "salt"})));
    const int64_t cached_length = ValueOrDie(sequence.Length(0));
    const Shape shape{std::ssize(pair.ids) - cached_length, 2, 16};
    for (const int64_t layer : {0, 1}) {
      std::vector<float> k;
      std::vector<float> v;
      GenerateKv(pair.ids, cached_length, layer, 32, k);
      GenerateKv(pair.ids, cached_length, layer + 2, 32, v);
      const Tensor keys = Tensor::FromFloats(DataType::kF32, shape, k);
      const Tensor values = Tensor::FromFloats(DataType::kF32, shape, v);
      ValueOrDie(
          model.Run({.layer = layer,
                     .sequences = {&sequence},
                     .k = keys,
                     .v = layers_[layer].v_from_k ? std::nullopt : std::optional(values.view())}));
    }
  }
  RunAndCompareStep({.layer = 2, .counts = {1}, .at_end = true}, {&pair});
}

TokenLayout DifferentialTester::MakeRandomLayout(int64_t token_count) {
  TokenLayout layout;
  if (DrawOneIn(random_, 5)) {
    for (int64_t node = 0; node < token_count; ++node)
      layout.parents.push_back(DrawInteger(random_, Max(-1, node - 3), node - 1));
  } else if (DrawOneIn(random_, 4)) {
    const int64_t begin = DrawInteger(random_, 0, token_count);
    layout.spans.push_back({begin, DrawInteger(random_, begin, token_count)});
  }
  return layout;
}

void DifferentialTester::RunForwardPass() {
  std::ranges::shuffle(pairs_, random_);
  std::vector<PassEntry> entries;
  std::vector<SequencePair*> pairs;
  StepArgs args;
  for (SequencePair& pair : std::span(pairs_).first(
           DrawInteger(random_, 1, Min(options_.max_batch_size, std::ssize(pairs_))))) {
    const auto token_count = DrawChoice<int64_t>(random_, {0, 1, 1, 1, 5, 33, 70});
    PassEntry& entry =
        entries.emplace_back(PassEntry{&pair, pair.ids, MakeRandomLayout(token_count)});
    for (int64_t token = 0; token < token_count; ++token) entry.ids.push_back(random_());
    pairs.push_back(&pair);
    args.counts.push_back(token_count);
    args.layouts.push_back(entry.layout);
  }
  const Shape shape{std::reduce(args.counts.begin(), args.counts.end()), 2, 16};
  for (args.layer = 0; args.layer < 2; ++args.layer) {
    std::vector<float> k;
    std::vector<float> v;
    for (const PassEntry& entry : entries) {
      GenerateKv(entry.ids, entry.pair->ids.size(), args.layer, 32, k);
      GenerateKv(entry.ids, entry.pair->ids.size(), args.layer + 2, 32, v);
    }
    const Tensor keys = Tensor::FromFloats(DataType::kF32, shape, k);
    const Tensor values = Tensor::FromFloats(DataType::kF32, shape, v);
    StepArgs step = args;
    if (!layers_[args.layer].v_from_k) step.v = values;
    if (!k.empty() && DrawOneIn(random_, 6)) {
      k.back() = NAN;
      const Tensor non_finite_keys = Tensor::FromFloats(DataType::kF32, shape, k);
      step.k = non_finite_keys;
      RunAndCompareStep(step, pairs, true);
    }
    step.k = keys;
    RunAndCompareStep(step, pairs);
  }
  RunAndCompareStep(args, pairs);
  for (const PassEntry& entry : entries) CommitTokens(entry);
}

void DifferentialTester::CommitTokens(const PassEntry& entry) {
  SequencePair& pair = *entry.pair;
  std::vector<uint32_t> ids(entry.ids.begin() + std::ssize(pair.ids), entry.ids.end());
  if (const std::vector<int64_t>& parents = entry.layout.parents; !parents.empty()) {
    std::vector<int64_t> path;
    for (int64_t node = DrawInteger(random_, -1, std::ssize(parents) - 1); node >= 0;
         node = parents[node])
      path.insert(path.begin(), node);
    for (Sequence& sequence : pair.sequences) ValueOrDie(sequence.KeepPath(path));
    ids.resize(path.size());
  }
  for (Sequence& sequence : pair.sequences) ValueOrDie(sequence.ExtendTokens(ids));
  pair.ids.insert(pair.ids.end(), ids.begin(), ids.end());
}

void DifferentialTester::RunQueryOnlyStep(SequencePair& pair) {
  StepArgs args{
      .counts = {DrawInteger(random_, 1, 90)}, .layouts = {{}}, .omit_sink = DrawOneIn(random_, 2)};
  for (int64_t token = DrawOneIn(random_, 2) ? args.counts[0] : 0; token > 0; --token)
    args.layouts[0].query_positions.push_back(DrawInteger(random_, 0, std::ssize(pair.ids) + 5));
  RunAndCompareStep(args, {&pair});
}

void DifferentialTester::TruncatePair(SequencePair& pair) {
  const int64_t min_length =
      Max(ValueOrDie(pair.sequences[0].MinTruncate()), ValueOrDie(pair.sequences[1].MinTruncate()));
  ASSERT_LE(min_length, std::ssize(pair.ids));
  pair.ids.resize(DrawInteger(random_, min_length, std::ssize(pair.ids)));
  for (Sequence& sequence : pair.sequences) ValueOrDie(sequence.Truncate(std::ssize(pair.ids)));
}

void DifferentialTester::RunStatelessAttention() {
  const Tensor tensor =
      MakeRandomTensor(DataType::kF32, {DrawInteger(random_, 1, 90), 2, 16}, random_);
  std::vector<float> outputs[2];
  for (const int client_index : {0, 1}) {
    Tensor out(DataType::kF32, tensor.view().shape);
    ValueOrDie(
        clients_[client_index].Attention({{tensor}, {tensor}, {tensor}, {out.mutable_view()}}));
    outputs[client_index] = ToFloats(out);
  }
  ExpectClose(outputs[0], outputs[1]);
}

void DifferentialTester::RunAndCompareStep(StepArgs args, const std::vector<SequencePair*>& pairs,
                                           bool should_fail) {
  SCOPED_TRACE(args.layer);
  const Shape shape{std::reduce(args.counts.begin(), args.counts.end()), 4, 16};
  const Tensor q = MakeRandomTensor(DataType::kF32, shape, random_);
  args.q = q;
  if (layers_[args.layer].sinks_per_step) args.sinks = {0.5, -1, 2, 0};
  std::vector<float> outputs[2];
  std::vector<float> lses[2];
  for (const int client_index : {0, 1}) {
    Tensor out(DataType::kF32, shape);
    lses[client_index].resize(shape.tokens * shape.heads);
    args.output = {out.mutable_view(), lses[client_index].data()};
    args.sequences.clear();
    for (SequencePair* pair : pairs) args.sequences.push_back(&pair->sequences[client_index]);
    const absl::Status status = models_[client_index].Run(args).status();
    if (!should_fail) ValueOrDie(status);
    outputs[client_index] = ToFloats(out);
    if (should_fail) {
      ASSERT_TRUE(FailsWith(status, absl::StatusCode::kInvalidArgument, "finite"));
      ASSERT_EQ(FaultsOf(status).size(), 1);
      ASSERT_GT(args.counts.at(FaultsOf(status)[0].entry), 0);
      ASSERT_EQ(std::reduce(args.counts.begin() + FaultsOf(status)[0].entry + 1, args.counts.end()),
                0);
    }
  }
  if (should_fail) return;
  ExpectClose(outputs[0], outputs[1]);
  for (size_t row = 0; row < lses[0].size(); ++row) {
    if (lses[0][row] == lses[1][row]) continue;
    ASSERT_NEAR(lses[0][row], lses[1][row],
                kMaxRelativeError * std::max(1.0F, std::abs(lses[1][row])));
  }
}

}  // namespace attnd::test
