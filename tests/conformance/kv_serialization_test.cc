// Tests copying sequences between backends through serialized KV.
#include "tests/conformance/comparison.h"
#include "tests/conformance/harness.h"
#include "tests/conformance/random_layers.h"
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

std::string ReadSerializedKv(const MeanServer& server, const Sequence& sequence) {
  return ValueOrDie(server.engine->TransferKv(
      KvTransferCall{false, "moved", sequence.handle(), 1, 0, 0, ValueOrDie(sequence.Length(0))}));
}

TEST_P(ConformanceTest, CopiedSequenceIsBitwiseEqualAndCanContinue) {
  constexpr int64_t kCopiedTokenCount = 139;
  constexpr int64_t kNewTokenCount = 20;
  std::mt19937 random(1);
  for (const Layer& layer :
       {Layer{.q_heads = 4, .kv_heads = 2, .qk_dim = 72, .v_dim = 136},
        Layer{.q_heads = 4, .kv_heads = 1, .qk_dim = 80, .v_dim = 64, .v_from_k = true}}) {
    const auto start_server = [&](const BackendChoice& backend_choice, int64_t page_tokens) {
      auto backend =
          backend_choice.CreateBackend({.pool_bytes = 2 << 20, .page_tokens = page_tokens});
      FillWithNan(*backend, 0, 2 << 20);
      return MeanServer({"moved", {layer}, type()}, std::move(backend));
    };
    const MeanServer cpu_server = start_server({"cpu"}, 16);
    const MeanServer tested_server = start_server(choice(), 128);
    const MeanServer reference_server = start_server({"reference"}, 32);
    const Shape k_shape{kCopiedTokenCount + kNewTokenCount, layer.kv_heads, layer.qk_dim};
    const Tensor k = MakeRandomTensor(DataType::kF32, k_shape, random);
    const Tensor v = MakeRandomTensor(
        DataType::kF32, {k_shape.tokens, k_shape.heads, ResolveLayer(layer).v_dim}, random);
    const Tensor q =
        MakeRandomTensor(DataType::kF32, {kNewTokenCount, layer.q_heads, layer.qk_dim}, random);
    const auto run_step = [&](const MeanServer& server, Sequence& sequence, Range tokens,
                              bool should_attend) {
      Tensor out(DataType::kF32, {kNewTokenCount, layer.q_heads, ResolveLayer(layer).v_dim});
      StepArgs args{.sequences = {&sequence}, .output = {out.mutable_view()}};
      if (should_attend) args.q = q;
      if (tokens.size() > 0) args.k = k.view().Tokens(tokens.begin, tokens.size());
      if (tokens.size() > 0 && !layer.v_from_k)
        args.v = v.view().Tokens(tokens.begin, tokens.size());
      ValueOrDie(server.model.Run(args));
      return out;
    };

    Sequence source = cpu_server.OpenSequence();
    run_step(cpu_server, source, {0, kCopiedTokenCount}, false);
    Sequence copy = ValueOrDie(tested_server.model.CopySequence(source));
    EXPECT_TRUE(ReadSerializedKv(tested_server, copy) == ReadSerializedKv(cpu_server, source));
    const Tensor out = run_step(tested_server, copy, {kCopiedTokenCount, k_shape.tokens}, true);
    const ErrorBounds bounds = GetErrorBounds(ResolveLayer(layer));
    EXPECT_LE(ComputeRelativeError(ToFloats(out),
                                   ComputeReferenceAttention(ResolveLayer(layer), q, k, v).out),
              bounds.against_inputs);

    // Another backend must decode the tokens that this backend appended to the same values.
    Sequence reference_copy = ValueOrDie(reference_server.model.CopySequence(copy));
    const std::vector<float> reference_out =
        ToFloats(run_step(reference_server, reference_copy, {}, true));
    EXPECT_LE(ComputeRelativeError(ToFloats(out),
                                   std::vector<double>(reference_out.begin(), reference_out.end())),
              bounds.against_stored);
  }
}

}  // namespace
}  // namespace attnd::test
