// Tests Model::CopySequence, and the outline, export and import calls that it uses.
#include "kernels/core/kv_serialization.h"
#include "tests/support/differential_tester.h"
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

constexpr int64_t kBytesPerToken = 512;  // The serialized K and V of a MakeMeanLayer.

// The fingerprint enables the prefix cache.
ModelSpec MakeCacheableModel(std::vector<Layer> layers = {MakeMeanLayer()}) {
  ModelSpec spec = MakeMeanModel(std::move(layers));
  spec.fingerprint = "weights";
  return spec;
}

// Between forward passes, sequences are copied to a server with larger pages and back again.
TEST(CopyTest, RandomCallsMatchReferenceAfterCopy) {
  for (int seed = 0; seed < GetSeedCount(20) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ModelSpec spec = DifferentialTester::MakeRandomModel(random);
    const MeanServer source_server(spec, MakeSmallBackend({"cpu"}, 8 << 20));
    const MeanServer reference_server(spec, MakeSmallBackend({"cpu"}, 8 << 20));
    EngineOptions offload_options;
    offload_options.host_pool = ValueOrDie(MapHostMemory(8 << 20));
    const MeanServer offloading_server(
        spec, BackendChoice{"cpu"}.CreateBackend({.pool_bytes = 1 << 20, .page_tokens = 128}),
        std::move(offload_options));
    const auto copy_round_trip = [&](Sequence& sequence) {
      Sequence copy = ValueOrDie(offloading_server.model.CopySequence(sequence));
      sequence = ValueOrDie(source_server.model.CopySequence(copy));
    };
    DifferentialTester(source_server.client, reference_server.client, spec, random,
                       {.perturb_sequence = copy_round_trip})
        .RunRandomCalls(120);
    EXPECT_EQ(source_server.CountUsedPages() + offloading_server.CountUsedPages(), 0);
  }
}

TEST(CopyTest, CopySkipsCachedPrefixAndTokensOutsideWindow) {
  ModelSpec spec = MakeCacheableModel({MakeMeanLayer(), MakeMeanLayer(20)});
  spec.rewind = 10;
  const MeanServer source_server(spec);
  const MeanServer destination_server(spec);
  Sequence source =
      ValueOrDie(source_server.model.OpenSequence({std::vector<uint32_t>(100, 7), "salt"}));
  for (const int64_t layer : {0, 1})
    ValueOrDie(RunPrefill(source_server.model, {&source}, MakeConsecutiveValues(0, 100), layer));
  const auto get_imported_token_count = [&] {
    return ValueOrDie(destination_server.client.GetInfo()).tiers.imported.bytes / kBytesPerToken;
  };
  const Sequence first_copy = ValueOrDie(destination_server.model.CopySequence(source));
  EXPECT_EQ(get_imported_token_count(), 100 + 36);
  Sequence second_copy = ValueOrDie(destination_server.model.CopySequence(source));
  EXPECT_EQ(get_imported_token_count(), 100 + 36 + 4 + 4);
  EXPECT_EQ(ValueOrDie(second_copy.NamedTokens()), 100);
  EXPECT_TRUE(FailsWith(second_copy.Truncate(80), kFailedPrecondition, "min_truncate"));
  EXPECT_THAT(ValueOrDie(RunPrefill(destination_server.model, {&second_copy}, {100}, 0)),
              ElementsNear({50}));
  EXPECT_THAT(ValueOrDie(RunPrefill(destination_server.model, {&second_copy}, {100}, 1)),
              ElementsNear({90.5}));
}

TEST(CopyTest, ZeroPaddingIsNeitherAttendedToNorCached) {
  ModelSpec spec = MakeCacheableModel({MakeMeanLayer(20)});
  const MeanServer source_server(spec);
  spec.rewind = 1000;
  const MeanServer destination_server(
      spec, BackendChoice{"cpu"}.CreateBackend({.pool_bytes = 1 << 20, .page_tokens = 128}));
  const Prefix prefix{std::vector<uint32_t>(200, 7)};
  Sequence source = ValueOrDie(source_server.model.OpenSequence(prefix));
  for (const int64_t position : {0, 140})
    ValueOrDie(RunPrefill(source_server.model, {&source},
                          MakeConsecutiveValues(position, position == 0 ? 140 : 1)));
  ASSERT_EQ(ValueOrDie(source.MinTruncate()), 112 + 19);
  Sequence copy = ValueOrDie(destination_server.model.CopySequence(source));
  EXPECT_EQ(ValueOrDie(copy.MinTruncate()), 112 + 19);
  EXPECT_EQ(ValueOrDie(ValueOrDie(copy.Fork()).MinTruncate()), 112 + 19);
  EXPECT_EQ(ValueOrDie(destination_server.model.MatchPrefix(prefix)), 0);
}

TEST(CopyTest, FailedCopyReportsReasonAndReleasesDestination) {
  const MeanServer source_server(MakeCacheableModel({MakeMeanLayer(), MakeMeanLayer()}));
  Sequence source = source_server.OpenSequence();
  ValueOrDie(RunPrefill(source_server.model, {&source}, MakeConsecutiveValues(0, 200), 0));
  EXPECT_THAT(GetErrorReasons(source_server.model.CopySequence(source).status()),
              ElementsAre(Reason::kMidPass));
  ValueOrDie(RunPrefill(source_server.model, {&source}, MakeConsecutiveValues(0, 200), 1));
  EXPECT_THAT(GetErrorReasons(source_server.model.CopySequence(source).status()),
              ElementsAre(Reason::kCacheFull));
  EXPECT_EQ(ValueOrDie(source_server.client.GetInfo()).sequences, 1);

  ModelSpec other_spec = MakeCacheableModel({MakeMeanLayer(), MakeMeanLayer(5)});
  EXPECT_TRUE(FailsWith(MeanServer(other_spec).model.CopySequence(source), kFailedPrecondition,
                        "layers[1]"));
  other_spec.kv_type = DataType::kInt8;
  EXPECT_TRUE(FailsWith(MeanServer(other_spec).model.CopySequence(source), kFailedPrecondition,
                        "cache types"));
  other_spec.fingerprint = "others";
  EXPECT_TRUE(FailsWith(MeanServer(other_spec).model.CopySequence(source), kFailedPrecondition,
                        "fingerprint"));
}

TEST(CopyTest, InvalidOutlineOrSerializedKvIsRejected) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer(8)}));
  const auto open_with_outline = [&](SequenceOutline outline, int64_t count = 1) {
    return server.engine->RunSequenceCall(
        OpenCall{.model = "mean", .count = count, .outline = std::move(outline)});
  };
  EXPECT_TRUE(FailsWith(open_with_outline({-1, {0, 0}}), kInvalidArgument, "outline.length"));
  EXPECT_TRUE(FailsWith(open_with_outline({40, {0}}), kInvalidArgument, "each of 2 layers"));
  EXPECT_TRUE(FailsWith(open_with_outline({40, {1, 0}}), kInvalidArgument, "first_tokens[0]"));
  EXPECT_TRUE(FailsWith(open_with_outline({40, {0, 41}}), kInvalidArgument, "first_tokens[1]"));
  EXPECT_TRUE(
      FailsWith(open_with_outline({40, {0, 0}, {{5, 9}, {8, 12}}}), kInvalidArgument, "spans"));
  EXPECT_TRUE(FailsWith(open_with_outline({40, {0, 0}}, 2), kInvalidArgument, "count"));
  EXPECT_TRUE(
      FailsWith(open_with_outline({kMaxSequenceTokens, {0, 0}}), kResourceExhausted, "never fit"));

  const SequenceInfo info = ValueOrDie(open_with_outline({40, {0, 0}}))[0];
  EXPECT_THAT(info.lengths, ElementsAre(0, 32));
  const auto import_tokens = [&](int64_t position, const std::string& serialized_kv) {
    return server.engine->TransferKv(
        KvTransferCall{true, "mean", info.handle, 1, 0, position, 0, serialized_kv});
  };
  const auto make_zero_kv = [](int64_t token_count) {
    return std::string(token_count * kBytesPerToken, 0);
  };
  EXPECT_TRUE(
      FailsWith(import_tokens(0, "short"), kInvalidArgument, "multiple of 512, the layer's"));
  EXPECT_TRUE(FailsWith(import_tokens(0, make_zero_kv(1) + std::string(kBytesPerToken, -1)),
                        kInvalidArgument, "k in record 1"));
  EXPECT_TRUE(FailsWith(import_tokens(0, make_zero_kv(41)), kFailedPrecondition, "holds 0 of 40"));
  EXPECT_TRUE(FailsWith(import_tokens(16, make_zero_kv(1)), kFailedPrecondition, "holds 0 of 40"));
  ValueOrDie(import_tokens(0, make_zero_kv(17)));
  EXPECT_TRUE(FailsWith(import_tokens(17, make_zero_kv(1)), kInvalidArgument, "tokens in a page"));

  const auto export_tokens = [&](int64_t layer, int64_t position, int64_t token_count) {
    return server.engine->TransferKv(
        KvTransferCall{false, "mean", info.handle, 1, layer, position, token_count});
  };
  EXPECT_EQ(ValueOrDie(export_tokens(0, 3, 14)), make_zero_kv(14));
  EXPECT_TRUE(FailsWith(export_tokens(0, 3, 15), kFailedPrecondition, "holds 17"));
  EXPECT_TRUE(FailsWith(export_tokens(0, 0, 1 << 20), kInvalidArgument, "count of tokens"));
  EXPECT_THAT(GetErrorReasons(export_tokens(1, 0, 1).status()), ElementsAre(Reason::kRecycled));
  const SequenceCall rollback =
      TruncateCall{{{.sequence = info.handle, .version = 1, .length = 5, .layer = 1}}};
  EXPECT_THAT(GetErrorReasons(server.engine->RunSequenceCall(rollback).status()),
              ElementsAre(Reason::kRecycled));
}

TEST(CopyTest, ImportRejectsOutOfRangeScales) {
  for (const DataType type : {DataType::kInt8, DataType::kFp8, DataType::kInt4}) {
    const LayerSpec layer = ValueOrDie(LayerSpec::Resolve(MakeMeanLayer(), type));
    std::vector<float> serialized_values(GetSerializedTokenBytes(layer) / 4);
    for (const float scale : {0.0F, 1e18F, -1.0F, 1e30F, NAN}) {
      serialized_values.back() = BitsToFloat(FloatToBits(scale) & 0xffff0000);
      EXPECT_EQ(ValidateSerializedKv(layer, std::as_bytes(std::span(serialized_values))).ok(),
                scale == 0 || scale == 1e18F)
          << scale;
    }
  }
}

}  // namespace
}  // namespace attnd::test
