// Tests the engine's handling of models, sequences, steps, memory and per-tenant limits.
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

TEST(Models, CreateIsIdempotentAndRejectsDifferentSpec) {
  const MeanServer server;
  ModelSpec explicit_spec = MakeMeanModel();
  explicit_spec.layers[0].v_dim = 64;
  explicit_spec.layers[0].scale = 0.125;
  EXPECT_TRUE(server.client.CreateModel(explicit_spec).ok());
  explicit_spec.fingerprint = "other weights";
  EXPECT_TRUE(FailsWith(server.client.CreateModel(explicit_spec), kAlreadyExists, "fingerprint"));
  EXPECT_TRUE(FailsWith(server.client.CreateModel(MakeMeanModel({MakeMeanLayer(8)})),
                        kAlreadyExists, "layers[0]"));
}

TEST(Models, CreateWithInvalidModelCreatesNothing) {
  const MeanServer server;
  const ModelCall call{ModelCall::Operation::kCreate,
                       {{"good", {MakeMeanLayer()}}, {"bad", {MakeMeanLayer(), {4, 3, 64}}}}};
  EXPECT_TRUE(FailsWith(server.engine->RunModelCall(call), kInvalidArgument,
                        "models[1].layers[1].kv_heads is 3"));
  EXPECT_TRUE(FailsWith(server.client.GetModel("good"), kNotFound));
}

TEST(Models, DeleteFailsWhileSequencesExist) {
  const MeanServer server;
  Sequence sequence = server.OpenSequence();
  EXPECT_TRUE(FailsWith(server.client.DeleteModel("mean"), kFailedPrecondition, "1 sequences"));
  ValueOrDie(sequence.Release());
  ValueOrDie(server.client.DeleteModel("mean"));
  EXPECT_TRUE(FailsWith(server.model.OpenSequence(), kNotFound));
}

TEST(Models, ModelsShareOnePool) {
  const MeanServer server;
  const Model two_layer_model = ValueOrDie(
      server.client.CreateModel({"wide", {MakeMeanLayer(), MakeMeanLayer(9)}, DataType::kF32}));
  EXPECT_EQ(ValueOrDie(two_layer_model.FreeTokens()), kPoolTokens / 2);
  Sequence sequence = server.OpenSequence();
  ValueOrDie(sequence.Reserve(kPoolTokens / 2));
  EXPECT_EQ(ValueOrDie(two_layer_model.FreeTokens()), kPoolTokens / 4);
  EXPECT_TRUE(ValueOrDie(two_layer_model.OpenSequence()).Reserve(kPoolTokens / 4).ok());
}

TEST(Steps, FailedStepReportsEveryEntryErrorAndChangesNothing) {
  const MeanServer server;
  Sequence a = server.OpenSequence();
  Sequence b = server.OpenSequence();
  const Sequence c = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&b}, {1, 2}));
  ValueOrDie(b.Truncate(1));
  // Entry 0 is valid. The others have a stale version, an unknown handle and a wrong position.
  const auto result = RunRawStep(*server.engine,
                                 {{a.handle(), 0, 1, 1, 1},
                                  {b.handle(), 1, 1, 1, 1},
                                  {"gone", 0, 1, 1, 1},
                                  {c.handle(), 5, 1, 1, 1}},
                                 {9, 9, 9, 9});
  EXPECT_TRUE(FailsWith(result, kFailedPrecondition, "entries[1]"));
  EXPECT_THAT(FaultsOf(result.status()),
              ElementsAre(Fault{1, Reason::kWrongPosition, 1, 2}, Fault{2, Reason::kUnknownHandle},
                          Fault{3, Reason::kWrongPosition, 0, 1}));
  EXPECT_EQ(server.CountUsedPages(), 1);
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&a, &b}, {5, 3})), ElementsNear({5, 2}));
}

TEST(Steps, AppendRejectsValuesNotFiniteInCacheType) {
  ModelSpec spec = MakeMeanModel();
  spec.kv_type = DataType::kF16;
  const MeanServer server(spec);
  Sequence a = server.OpenSequence();
  Sequence b = server.OpenSequence();
  for (const float invalid_value : {NAN, -INFINITY, 70000.0F}) {
    const auto result = RunPrefill(server.model, {&a, &b}, {1, invalid_value});
    EXPECT_TRUE(FailsWith(result, kInvalidArgument, "finite in f16"));
    EXPECT_THAT(FaultsOf(result.status()), ElementsAre(Fault{1, Reason::kBadValue}));
  }
  EXPECT_TRUE(FailsWith(server.model.Append(0, a, MakeFilledTensor(1, NAN), MakeFilledTensor(1, 0)),
                        kInvalidArgument, "k holds"));
  EXPECT_EQ(server.CountUsedPages(), 0);
}

TEST(Steps, StepRejectsDuplicateOrOtherModelSequence) {
  const MeanServer server;
  Sequence sequence = server.OpenSequence();
  const Sequence other_model_sequence = ValueOrDie(
      ValueOrDie(server.client.CreateModel({"other", {MakeMeanLayer()}})).OpenSequence());
  EXPECT_TRUE(FailsWith(RunPrefill(server.model, {&sequence, &sequence}, {1, 2}), kInvalidArgument,
                        "expected each once"));
  EXPECT_TRUE(
      FailsWith(RunRawStep(*server.engine, {{other_model_sequence.handle(), 0, 1, 1, 1}}, {1}),
                kInvalidArgument, "belongs to"));
}

TEST(Steps, RetrySucceedsOnlyInCurrentForwardPass) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer()}));
  const Sequence sequence = server.OpenSequence();
  const auto run_step = [&](int64_t layer, int64_t position, float value, const char* step_id) {
    return RunRawStep(*server.engine, {{sequence.handle(), position, 1, 1, 1}}, {value}, layer,
                      step_id);
  };
  ValueOrDie(run_step(0, 0, 2, "a"));
  ValueOrDie(run_step(1, 0, 4, "b"));
  // A retry with the same step ID uses the stored V, and ignores the new value.
  EXPECT_THAT(ValueOrDie(run_step(0, 0, 99, "a")), ElementsNear({2}));
  EXPECT_TRUE(FailsWith(run_step(0, 0, 2, "b"), kFailedPrecondition));
  EXPECT_TRUE(FailsWith(run_step(0, 0, 2, ""), kFailedPrecondition));
  EXPECT_THAT(ValueOrDie(run_step(0, 1, 4, "c")), ElementsNear({3}));
  // Step "c" began a new forward pass, so step "b" can no longer be retried.
  EXPECT_TRUE(FailsWith(run_step(1, 0, 4, "b"), kFailedPrecondition));
}

TEST(Memory, StartedForwardPassCompletesInFullCache) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer(500)}));
  Sequence a = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&a}, {0}, 0));
  ValueOrDie(RunPrefill(server.model, {&a}, {0}, 1));
  const Sequence fork = ValueOrDie(a.Fork());
  ValueOrDie(RunPrefill(server.model, {&a}, MakeConsecutiveValues(1, 99), 0));
  Sequence cache_filler = server.OpenSequence();
  ValueOrDie(cache_filler.Reserve(ValueOrDie(server.model.FreeTokens())));
  ASSERT_EQ(ValueOrDie(server.client.GetInfo()).free_bytes, 0);
  EXPECT_FLOAT_EQ(
      ValueOrDie(RunPrefill(server.model, {&a}, MakeConsecutiveValues(1, 99), 1)).back(), 49.5);
}

TEST(Memory, ForkPreservesReservation) {
  const MeanServer server;
  Sequence a = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&a}, {0, 1}));
  ValueOrDie(a.Reserve(30));
  Sequence b = ValueOrDie(a.Fork());
  Sequence cache_filler = server.OpenSequence();
  ValueOrDie(cache_filler.Reserve(ValueOrDie(server.model.FreeTokens())));
  EXPECT_FLOAT_EQ(ValueOrDie(RunPrefill(server.model, {&a}, MakeConsecutiveValues(2, 30))).back(),
                  15.5);
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&b}, {8})), ElementsNear({3}));
  EXPECT_EQ(GetErrorReasons(RunPrefill(server.model, {&a}, {0}).status()),
            std::vector{Reason::kCacheFull});
}

TEST(Memory, SlidingWindowDecodesIndefinitelyInFullCache) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(17)}));
  Sequence sequence = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, 32)));
  Sequence cache_filler = server.OpenSequence();
  ValueOrDie(cache_filler.Reserve(ValueOrDie(server.model.FreeTokens())));
  for (int64_t position = 32; position < 3 * kPoolTokens; ++position) {
    ASSERT_THAT(
        ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(position, 1))),
        ElementsNear(MakeConsecutiveValues(position - 8, 1)));
  }
}

TEST(Memory, TruncateIsLimitedToLastPassAndRollbackTokens) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(5)}, 12));
  Sequence sequence = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, 96)));
  EXPECT_EQ(ValueOrDie(sequence.MinTruncate()), 0);
  ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(96, 100)));
  EXPECT_EQ(ValueOrDie(sequence.MinTruncate()), 84);

  Tensor out = MakeFilledTensor(113, 0);
  const auto query =
      server.model.Query(0, {&sequence}, MakeFilledTensor(113, 0), {out.mutable_view()});
  EXPECT_EQ(GetErrorReasons(query.status()), std::vector{Reason::kRecycled});
  EXPECT_TRUE(FailsWith(sequence.Truncate(83), kFailedPrecondition, "at least 84"));
  EXPECT_EQ(ValueOrDie(sequence.Length(0)), 196);
  ValueOrDie(sequence.Truncate(84));
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&sequence}, {84})), ElementsNear({82}));
}

TEST(Sequences, ForkFailsDuringForwardPass) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer()}));
  Sequence sequence = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&sequence}, {1}, 0));
  EXPECT_EQ(GetErrorReasons(sequence.Fork().status()), std::vector{Reason::kMidPass});
  ValueOrDie(RunPrefill(server.model, {&sequence}, {1}, 1));
  const Sequence fork = ValueOrDie(sequence.Fork());
  // Truncating one layer must fail, because that layer would then write to a page the fork reads.
  EXPECT_TRUE(FailsWith(
      server.engine->RunSequenceCall(
          TruncateCall{{{.sequence = sequence.handle(), .version = 1, .length = 0, .layer = 1}}}),
      kFailedPrecondition));
}

TEST(Sequences, OpenForkAndTruncateAreIdempotent) {
  const MeanServer server;
  Engine& engine = *server.engine;
  const std::string request_id = "0123456789abcdef";
  const OpenCall open{.model = "mean", .count = 2, .request_id = request_id};
  const std::string handle = ValueOrDie(engine.RunSequenceCall(open))[1].handle;
  EXPECT_EQ(ValueOrDie(engine.RunSequenceCall(open))[1].handle, handle);
  const ForkCall fork{.sequences = {handle}, .request_id = request_id};
  const std::string fork_handle = ValueOrDie(engine.RunSequenceCall(fork))[0].handle;
  EXPECT_EQ(ValueOrDie(engine.RunSequenceCall(fork))[0].handle, fork_handle);
  EXPECT_EQ(ValueOrDie(engine.GetInfo()).sequences, 3);

  const TruncateCall truncate{{{.sequence = handle, .version = 1, .length = 0}}, request_id};
  ValueOrDie(engine.RunSequenceCall(truncate));
  ValueOrDie(RunRawStep(engine, {{handle, 0, 2, 1, 1}}, {1}));
  const SequenceInfo retry_info = ValueOrDie(engine.RunSequenceCall(truncate))[0];
  EXPECT_EQ(retry_info.version, 2);
  EXPECT_THAT(retry_info.lengths, ElementsAre(1));
  EXPECT_TRUE(FailsWith(
      engine.RunSequenceCall(TruncateCall{.entries = truncate.entries, .request_id = "another"}),
      kFailedPrecondition));
  EXPECT_TRUE(FailsWith(engine.RunSequenceCall(OpenCall{.model = "mean", .request_id = "1"}),
                        kInvalidArgument));
}

TEST(Memory, WindowedModelReachesExactlyItsFreeContextTokens) {
  for (const int64_t window : {1, 17, 18, 40}) {
    SCOPED_TRACE(window);
    const MeanServer server(
        MakeMeanModel({MakeMeanLayer(window), MakeMeanLayer(window), MakeMeanLayer()}, 16));
    const ModelInfo info = ValueOrDie(server.client.ListModels()).at(0);
    EXPECT_EQ(info.free_tokens, 10 * kPageTokens);
    Sequence sequence = server.OpenSequence();
    while (RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, kPageTokens)).ok()) {
      for (const int64_t layer : {1, 2})
        ValueOrDie(
            RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, kPageTokens), layer));
    }
    EXPECT_EQ(ValueOrDie(sequence.Length(0)), info.free_context_tokens);
  }
  const MeanServer server(MakeMeanModel({MakeMeanLayer(17)}));
  EXPECT_EQ(ValueOrDie(server.client.ListModels()).at(0).free_context_tokens, kMaxSequenceTokens);
}

TEST(Models, CreationCallbackRunsOnlyForNewModels) {
  std::vector<std::string> names;
  const MeanServer server(MakeMeanModel(), MakeSmallBackend(),
                          {.on_model_created = [&](const std::string&, const ModelSpec& spec) {
                            names.push_back(spec.name);
                          }});
  ValueOrDie(server.client.CreateModel(MakeMeanModel()));
  EXPECT_FALSE(server.client.CreateModel(MakeMeanModel({MakeMeanLayer(8)})).ok());
  ValueOrDie(server.client.CreateModel({"other", {MakeMeanLayer()}}));
  EXPECT_THAT(names, ElementsAre("mean", "other"));
}

TEST(Tenants, TenantIsLimitedToHalfOfMaxModels) {
  Engine engine(MakeSmallBackend(), {});
  const auto create_models = [&](const std::string& tenant, int64_t count) {
    ModelCall call{ModelCall::Operation::kCreate};
    for (int64_t index = 0; index < count; ++index)
      call.models.push_back({std::to_string(index), {MakeMeanLayer()}});
    return engine.Call(call, {.tenant = tenant}).status();
  };
  ValueOrDie(create_models("a", kMaxModels / 2));
  EXPECT_TRUE(
      FailsWith(create_models("a", kMaxModels / 2 + 1), kResourceExhausted, "limit is 512"));
  ValueOrDie(create_models("b", kMaxModels / 4));
  // Tenant "a" is now over its limit, but creating an existing model again still succeeds.
  ValueOrDie(create_models("a", 1));
}

TEST(Tenants, TenantIsLimitedToHalfOfMaxSequences) {
  Engine engine(MakeSmallBackend(), {});
  const auto open_sequences = [&](const std::string& tenant, int64_t count) {
    ValueOrDie(engine.Call(ModelCall{ModelCall::Operation::kCreate, {MakeMeanModel()}},
                           {.tenant = tenant}));
    return engine.Call(OpenCall{.model = "mean", .count = count}, {.tenant = tenant});
  };
  std::string handle;
  for (int64_t count = 0; count < kMaxSequences / 2; count += kMaxCallEntries)
    handle = ValueOrDie(open_sequences("a", kMaxCallEntries))[0].handle;
  EXPECT_TRUE(FailsWith(open_sequences("a", 1), kResourceExhausted, "limit is 131072"));
  const ForkCall fork{.sequences = {handle}};
  EXPECT_EQ(GetErrorReasons(engine.Call(fork, {.tenant = "a"}).status()),
            std::vector{Reason::kQuota});
  ValueOrDie(engine.Call(ReleaseCall{{handle}}, {.tenant = "a"}));
  ValueOrDie(open_sequences("a", 1));
  ValueOrDie(open_sequences("b", kMaxCallEntries));
}

TEST(PlanReuse, LayersShareKeyUntilBlockTableChanges) {
  std::vector<std::vector<int64_t>> keys;
  const auto record_key = [&](const Batch& batch) {
    EXPECT_TRUE(BuildPlanKey(batch.layer, batch.entries, keys.emplace_back()));
  };
  const MeanServer server(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer()}), MakeSmallBackend(),
                          {.scheduler = {.on_batch = record_key}});
  Sequence sequence = server.OpenSequence();
  // Both passes have the same shape, but the second has a new page.
  for (int pass = 0; pass < 2; ++pass) {
    for (const int64_t layer : {0, 1})
      ValueOrDie(RunPrefill(server.model, {&sequence}, {1, 2}, layer));
    ValueOrDie(sequence.Truncate(0));
  }
  ASSERT_EQ(keys.size(), 4);
  EXPECT_EQ(keys[0], keys[1]);
  EXPECT_NE(keys[1], keys[2]);
  EXPECT_EQ(keys[2], keys[3]);
}

}  // namespace
}  // namespace attnd::test
