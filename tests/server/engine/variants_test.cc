// Tests the engine's handling and validation of attention variants: cross-layer KV sharing,
// speculation trees, bidirectional spans, sinks and stateless attention.
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;

Layer ModifyLayer(const std::function<void(Layer&)>& modify, Layer layer = MakeMeanLayer()) {
  modify(layer);
  return layer;
}

// Returns a layer that stores nothing, and reads the KV cache of `source_layer`.
Layer MakeReaderLayer(std::optional<int64_t> window = std::nullopt, int64_t source_layer = 0) {
  return ModifyLayer([&](Layer& layer) { layer.kv_from_layer = source_layer; },
                     MakeMeanLayer(window));
}

// Runs a step with one token for each of `values`, and returns the outputs. A layer that reads
// another layer's cache gets only queries, so there only the number of values matters.
absl::StatusOr<std::vector<float>> RunLayerStep(const Model& model, Sequence& sequence,
                                                int64_t layer, const std::vector<float>& values,
                                                TokenLayout layout = {}) {
  MeanTensors tensors(values);
  StepArgs args{.layer = layer,
                .sequences = {&sequence},
                .q = tensors.zeros,
                .output = {tensors.out.mutable_view()},
                .layouts = {std::move(layout)}};
  if (!model.spec().layers[layer].kv_from_layer) {
    args.k = tensors.zeros;
    args.v = tensors.v;
  }
  if (const auto result = model.Run(args); !result.ok()) return result.status();
  return GetRowValues(tensors.out);
}

TEST(Variants, CreateModelRejectsInvalidCombinationsWithReason) {
  const MeanServer server;
  const std::pair<std::vector<Layer>, const char*> cases[] = {
      {{ModifyLayer([](Layer& layer) { layer.v_from_k = true, layer.v_dim = 65; })},
       "expected at most qk_dim"},
      {{ModifyLayer([](Layer& layer) { layer.v_from_k = true, layer.v_type = DataType::kInt8; })},
       "expected k_type"},
      {{ModifyLayer([](Layer& layer) { layer.sinks_per_step = true, layer.sinks = {0}; })},
       "one source of sinks"},
      {{ModifyLayer([](Layer& layer) { layer.k_type = DataType::kBool; })}, "k_type is bool"},
      {{MakeReaderLayer()}, "layers[0].kv_from_layer is 0, which is not an earlier layer"},
      {{MakeMeanLayer(), MakeReaderLayer(4, -1)}, "not an earlier layer"},
      {{MakeMeanLayer(), MakeReaderLayer(), MakeReaderLayer(4, 1)},
       "layers[2].kv_from_layer is 1, which stores nothing"},
      {{MakeMeanLayer(8), MakeReaderLayer(9)}, "which keeps 8 tokens"},
      {{MakeMeanLayer(8), MakeReaderLayer()}, "which keeps 8 tokens"},
      {{MakeMeanLayer(), ModifyLayer([](Layer& layer) { layer.qk_dim = 32; }, MakeReaderLayer())},
       "different qk_dim"},
      {{MakeMeanLayer(),
        ModifyLayer([](Layer& layer) { layer.v_from_k = true; }, MakeReaderLayer())},
       "different v_from_k"},
      {{MakeMeanLayer(),
        ModifyLayer([](Layer& layer) { layer.v_type = DataType::kInt4; }, MakeReaderLayer())},
       "different v_type"}};
  for (const auto& [layers, expected_text] : cases) {
    EXPECT_TRUE(
        FailsWith(server.client.CreateModel({"bad", layers}), kInvalidArgument, expected_text))
        << expected_text;
  }
  EXPECT_TRUE(FailsWith(server.client.CreateModel({"bad", {MakeMeanLayer()}, DataType::kBool}),
                        kInvalidArgument, "kv_type"));
  ValueOrDie(server.client.CreateModel({"twice", {MakeMeanLayer(), MakeMeanLayer()}}));
  EXPECT_TRUE(FailsWith(server.client.CreateModel({"twice", {MakeMeanLayer(), MakeReaderLayer()}}),
                        kAlreadyExists));
}

TEST(Variants, SharedKvIsStoredOnceAndReadAtReaderPosition) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(), MakeReaderLayer(2)}));
  EXPECT_EQ(ValueOrDie(server.model.FreeTokens()), kPoolTokens);
  Sequence sequence = server.OpenSequence();
  ValueOrDie(RunLayerStep(server.model, sequence, 0, MakeConsecutiveValues(0, 4)));
  EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, sequence, 1, {0, 0})), ElementsNear({0, 0.5}));
  EXPECT_TRUE(FailsWith(sequence.Fork(), kFailedPrecondition, "middle of a forward pass"));
  EXPECT_TRUE(FailsWith(RunLayerStep(server.model, sequence, 1, {0, 0, 0}), kFailedPrecondition,
                        "holds 4"));
  EXPECT_TRUE(FailsWith(RunPrefill(server.model, {&sequence}, {1}, 1), kInvalidArgument,
                        "expected q alone"));

  MeanTensors last_token({0});
  ValueOrDie(server.model.Query(1, {&sequence}, last_token.zeros, {last_token.out.mutable_view()}));
  EXPECT_THAT(GetRowValues(last_token.out), ElementsNear({2.5}));
  EXPECT_EQ(ValueOrDie(ValueOrDie(sequence.Fork()).Length(1)), 4);
}

TEST(Variants, SlidingWindowKeepsPagesForLaggingReaderLayer) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(4), MakeReaderLayer(4)}));
  Sequence sequence = server.OpenSequence();
  for (int64_t position = 0; position < 100; position += 20)
    ValueOrDie(RunLayerStep(server.model, sequence, 0, MakeConsecutiveValues(position, 20)));
  EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, sequence, 1, MakeConsecutiveValues(0, 100)))[5],
              3.5);
  ValueOrDie(RunLayerStep(server.model, sequence, 0, {100}));
  EXPECT_EQ(server.CountUsedPages(), 1);
}

TEST(Variants, PendingTreeBlocksSequenceUntilResolved) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer()}));
  Sequence sequence = server.OpenSequence();
  const TokenLayout tree{.parents = {-1, 0, 0, 2}};
  const auto is_tree_pending = [](const absl::Status& status) {
    return GetErrorReasons(status) == std::vector{Reason::kTreePending};
  };
  EXPECT_TRUE(FailsWith(sequence.KeepPath({0}), kInvalidArgument, "no tree"));
  ValueOrDie(RunLayerStep(server.model, sequence, 0, {1}));
  EXPECT_TRUE(FailsWith(RunLayerStep(server.model, sequence, 0, {3, 5, 8, 12}, tree),
                        kFailedPrecondition, "pass of its own"));
  ValueOrDie(RunLayerStep(server.model, sequence, 1, {1}));

  EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, sequence, 0, {3, 5, 8, 12}, tree)),
              ElementsNear({2, 3, 4, 6}));
  EXPECT_TRUE(FailsWith(sequence.KeepPath({0}), kFailedPrecondition, "each layer"));
  EXPECT_TRUE(is_tree_pending(RunLayerStep(server.model, sequence, 1, {3, 5, 8, 12}).status()));
  ValueOrDie(RunLayerStep(server.model, sequence, 1, {3, 5, 8, 12}, tree));
  EXPECT_TRUE(is_tree_pending(RunLayerStep(server.model, sequence, 0, {0}).status()));
  EXPECT_TRUE(is_tree_pending(sequence.Fork().status()));
  EXPECT_TRUE(is_tree_pending(sequence.Truncate(4)));
  for (const std::vector<int64_t>& path : {std::vector<int64_t>{2}, {0, 1, 3}, {0, 4}, {-1}}) {
    EXPECT_TRUE(FailsWith(sequence.KeepPath(path), kInvalidArgument, "whose parent is"));
  }

  ValueOrDie(sequence.KeepPath({0, 2, 3}));
  for (const int64_t layer : {0, 1})
    EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, sequence, layer, {11})), ElementsNear({7}));
  ValueOrDie(RunLayerStep(server.model, sequence, 0, {3, 5, 8, 12}, tree));
  ValueOrDie(sequence.Truncate(5));
  EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, sequence, 0, {1})), ElementsNear({6}));
}

TEST(Variants, KeepPathDoesNotAffectFork) {
  const MeanServer server;
  Sequence sequence = server.OpenSequence();
  ValueOrDie(RunLayerStep(server.model, sequence, 0, {2}));
  Sequence fork = ValueOrDie(sequence.Fork());
  ValueOrDie(RunLayerStep(server.model, fork, 0, {4}));
  ValueOrDie(RunLayerStep(server.model, sequence, 0, {100, 10}, {.parents = {-1, -1}}));
  ValueOrDie(sequence.KeepPath({1}));
  EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, fork, 0, {6})), ElementsNear({4}));
  EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, sequence, 0, {6})), ElementsNear({6}));
}

TEST(Variants, SpanAttendsForwardAndWindowLimitsEarlierKeys) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(2)}));
  Sequence sequence = server.OpenSequence();
  EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, sequence, 0, MakeConsecutiveValues(0, 5),
                                      {.spans = {{1, 4}}})),
              ElementsNear({0, 1.5, 2, 2.5, 3.5}));
}

TEST(Variants, StepRejectsInvalidTokenLayouts) {
  const MeanServer server;
  Sequence sequence = server.OpenSequence();
  const std::pair<TokenLayout, const char*> cases[] = {
      {{.parents = {-1}}, "one for each of 2 tokens"},
      {{.parents = {-1, 1}}, "parents[1] is 1"},
      {{.parents = {-2, 0}}, "parents[0] is -2"},
      {{.parents = std::vector<int64_t>(kMaxTreeNodes + 1, -1)}, "0 to 1024"},
      {{.parents = {-1, 0}, .spans = {{0, 1}}}, "exclude each other"},
      {{.spans = {{0, 3}}}, "spans[0]"},
      {{.spans = {{0, 2}, {1, 2}}}, "spans[1]"},
      {{.query_positions = {0, 1}}, "with q alone"},
      {{.key_offset = -1}, "key_offset"},
      {{.key_offset = kMaxSequenceTokens - 1}, "key_offset"}};
  for (const auto& [layout, expected_text] : cases) {
    EXPECT_TRUE(FailsWith(RunLayerStep(server.model, sequence, 0, {1, 2}, layout), kInvalidArgument,
                          expected_text))
        << expected_text;
  }
  EXPECT_EQ(server.CountUsedPages(), 0);
}

TEST(Variants, StepRejectsMissingSinksAndQuantizedOverflow) {
  const MeanServer server(
      MakeMeanModel({ModifyLayer([](Layer& layer) { layer.sinks_per_step = true; }),
                     ModifyLayer([](Layer& layer) { layer.v_type = DataType::kInt4; })}));
  Sequence sequence = server.OpenSequence();
  EXPECT_TRUE(FailsWith(RunLayerStep(server.model, sequence, 0, {1}), kInvalidArgument,
                        "sinks is missing"));
  EXPECT_TRUE(FailsWith(RunLayerStep(server.model, sequence, 1, {2e20F}), kInvalidArgument,
                        "at most 1e+20"));
  EXPECT_THAT(ValueOrDie(RunLayerStep(server.model, sequence, 1, {-1e20F})),
              ElementsNear({-1e20F}));
}

TEST(Variants, StatelessAttentionUsesFreePagesAndReportsFullCache) {
  const MeanServer server;
  const auto run_attention = [&](int64_t key_count, float value) {
    MeanTensors query({0});
    const Tensor kv = MakeFilledTensor(key_count, value);
    return server.client.Attention({{query.zeros}, {kv}, {kv}, {query.out.mutable_view()}})
        .status();
  };
  EXPECT_EQ(GetErrorReasons(run_attention(kPoolTokens + 1, 1)), std::vector{Reason::kCanNeverFit});
  EXPECT_TRUE(FailsWith(run_attention(1, NAN), kInvalidArgument, "NaN"));
  ValueOrDie(run_attention(kPoolTokens, 1));
  Sequence sequence = server.OpenSequence();
  ValueOrDie(sequence.Reserve(1));
  EXPECT_EQ(GetErrorReasons(run_attention(kPoolTokens, 1)), std::vector{Reason::kCacheFull});
  EXPECT_EQ(server.CountUsedPages(), 1);
}

}  // namespace
}  // namespace attnd::test
