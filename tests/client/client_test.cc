// Tests the client library's request chunks and rollback, with one engine that can lose replies.
#include <atomic>

#include "kernels/reference/attention.h"
#include "kernels/reference/random_tensor.h"
#include "tests/support/mean_model.h"
#include "tests/support/wrapped_engine.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

// While `loses_replies` is set, steps and sequence calls run but return UNAVAILABLE.
class LossyService final : public WrappedEngine {
 public:
  // A request chunk holds ten tokens of a MakeMeanLayer.
  LossyService() : WrappedEngine(MakeSmallBackend()) { chunk_bytes = 10 << 10; }

  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
    auto result = engine.RunSequenceCall(call);
    return should_drop_replies ? absl::UnavailableError("the reply was lost") : result;
  }
  StepsResult RunSteps(std::span<const Step> steps) override {
    last_chunk_count = std::ssize(steps);
    return WrappedEngine::RunSteps(steps);
  }

  int64_t last_chunk_count = 0;  // The number of request chunks in the most recent step.
};

class ClientTest : public testing::Test {
 protected:
  std::vector<int64_t> GetServerLengths(const Sequence& sequence) {
    return GetSequenceInfo(service_->engine, sequence.handle()).lengths;
  }

  std::shared_ptr<LossyService> service_ = std::make_shared<LossyService>();
  Client client_ = ValueOrDie(Client::Over(service_));
  Model model_ = ValueOrDie(client_.CreateModel(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer()})));
  Sequence first_ = ValueOrDie(model_.OpenSequence());
  Sequence second_ = ValueOrDie(model_.OpenSequence());
};

TEST_F(ClientTest, LayerRollbackKeepsUnbranchedTree) {
  MeanTensors tensors({1, 3});
  StepArgs args{Phase::kDecode,
                0,
                {&first_},
                {},
                tensors.zeros,
                tensors.zeros,
                tensors.v,
                {tensors.out.mutable_view()},
                {{.parents = {-1, 0}}}};
  ValueOrDie(model_.Run(args));
  args.layer = 1;
  service_->should_drop_replies = true;
  EXPECT_TRUE(FailsWith(model_.Run(args), kUnavailable));
  service_->should_drop_replies = false;
  ValueOrDie(model_.Run(args));
  ValueOrDie(first_.KeepPath({0}));
  EXPECT_THAT(GetServerLengths(first_), ElementsAre(1, 1));
}

TEST_F(ClientTest, ChunkedRaggedStepMatchesReference) {
  const LayerSpec layer = ValueOrDie(LayerSpec::Resolve(MakeMeanLayer(), DataType::kF32));
  for (int seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    std::vector<Sequence> sequences;
    sequences.reserve(4);
    StepArgs args;
    int64_t token_count = 0;
    for (int index = 0; index < 4; ++index) {
      args.sequences.push_back(&sequences.emplace_back(ValueOrDie(model_.OpenSequence())));
      args.counts.push_back(index == 2 ? 25 : DrawChoice(random, {0, 1, 7, 10, 33}));
      token_count += args.counts.back();
    }
    const Tensor q = MakeRandomTensor(DataType::kF32, {token_count, 1, 64}, random);
    const Tensor kv = MakeRandomTensor(DataType::kF32, {token_count, 1, 64}, random);
    std::vector<double> expected;
    std::vector<double> expected_lse;
    for (int64_t index = 0, first_token = 0; index < 4; first_token += args.counts[index++]) {
      const TensorView sequence_kv = kv.view().Tokens(first_token, args.counts[index]);
      const ReferenceResult reference = ComputeReferenceAttention(
          layer, q.view().Tokens(first_token, args.counts[index]), sequence_kv, sequence_kv);
      expected.insert(expected.end(), reference.out.begin(), reference.out.end());
      expected_lse.insert(expected_lse.end(), reference.lse.begin(), reference.lse.end());
    }
    args.q = q;
    // The second iteration appends nothing, so its queries attend to what the first one stored.
    for (const auto& appended_kv : {std::optional(kv.view()), std::optional<TensorView>()}) {
      Tensor out = MakeFilledTensor(token_count, 0);
      std::vector<float> lse(token_count);
      args.k = args.v = appended_kv;
      args.output = {out.mutable_view(), lse.data()};
      ValueOrDie(model_.Run(args));
      EXPECT_GT(service_->last_chunk_count, 1);
      EXPECT_LT(ComputeRelativeError(ToFloats(out), expected), 2e-5) << "seed " << seed;
      EXPECT_LT(ComputeRelativeError(lse, expected_lse), 2e-5) << "seed " << seed;
    }
    for (int index = 0; index < 4; ++index)
      EXPECT_EQ(ValueOrDie(sequences[index].Length(0)), args.counts[index]);
  }
}

TEST_F(ClientTest, FailedChunkRollsBackOnlyItsLayer) {
  std::vector<float> values = MakeConsecutiveValues(0, 60);
  ValueOrDie(RunPrefill(model_, {&first_, &second_}, values, 0, {30, 30}));
  values.back() = NAN;
  const auto result = RunPrefill(model_, {&first_, &second_}, values, 1, {30, 30});
  EXPECT_THAT(FaultsOf(result.status()), ElementsAre(Fault{1, Reason::kBadValue}));
  EXPECT_THAT(GetServerLengths(first_), ElementsAre(30, 0));
  EXPECT_THAT(GetServerLengths(second_), ElementsAre(30, 0));
  values.back() = 59;
  EXPECT_FLOAT_EQ(ValueOrDie(RunPrefill(model_, {&first_, &second_}, values, 1, {30, 30})).back(),
                  44.5);
}

TEST_F(ClientTest, FirstChunkReservesPagesForEverySequence) {
  const auto result =
      RunPrefill(model_, {&first_, &second_}, MakeConsecutiveValues(0, 300), 0, {150, 150});
  EXPECT_TRUE(FailsWith(result, kResourceExhausted));
  EXPECT_EQ(GetSequenceInfo(service_->engine, first_.handle()).version, 1)
      << "the version changed, so a chunk ran and was rolled back";
}

TEST_F(ClientTest, StepWithLostReplyIsRolledBackBeforeNextStep) {
  ValueOrDie(RunPrefill(model_, {&first_}, {1}));
  service_->should_drop_replies = true;
  EXPECT_TRUE(FailsWith(RunPrefill(model_, {&first_}, {1000}), kUnavailable));
  EXPECT_THAT(GetServerLengths(first_), ElementsAre(2, 0));
  EXPECT_EQ(ValueOrDie(first_.Length(0)), 1);
  EXPECT_TRUE(FailsWith(RunPrefill(model_, {&first_}, {1000}), kUnavailable));
  service_->should_drop_replies = false;
  EXPECT_THAT(ValueOrDie(RunPrefill(model_, {&first_}, {3})), ElementsNear({2}));
}

TEST_F(ClientTest, StepAtStalePositionLeavesSequenceUnchanged) {
  Sequence stale_owner = ValueOrDie(model_.Adopt(first_.handle()));
  ValueOrDie(RunPrefill(model_, {&first_}, MakeConsecutiveValues(0, 10)));
  EXPECT_TRUE(FailsWith(RunPrefill(model_, {&stale_owner}, MakeConsecutiveValues(0, 40)),
                        kFailedPrecondition));
  EXPECT_THAT(ValueOrDie(RunPrefill(model_, {&first_}, {10})), ElementsNear({5}));
}

TEST_F(ClientTest, DestructorReleasesSequenceUnlessDetached) {
  const std::string released_handle = ValueOrDie(model_.OpenSequence()).handle();
  EXPECT_TRUE(FailsWith(model_.Adopt(released_handle), kNotFound));
  const std::string detached_handle = ValueOrDie(model_.OpenSequence()).Detach();
  EXPECT_TRUE(model_.Adopt(detached_handle).ok());
}

TEST(FreedWindowTest, StepsOnFreedPagesAreRejected) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(8)}));
  Sequence sequence = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, 20)));
  ValueOrDie(server.engine->RunSequenceCall(
      ReserveCall{{{.sequence = sequence.handle(), .context_position = 100}}}));
  EXPECT_EQ(server.CountUsedPages(), 0);
  ValueOrDie(sequence.Reserve(30));
  Tensor out = MakeFilledTensor(1, 0);
  for (const auto& result :
       {server.model.Append(0, sequence, MakeFilledTensor(1, 0), MakeFilledTensor(1, 0)),
        server.model.Query(0, {&sequence}, MakeFilledTensor(1, 0), {out.mutable_view()})})
    EXPECT_THAT(GetErrorReasons(result.status()), ElementsAre(Reason::kRecycled));
}

TEST_F(ClientTest, ShapeErrorsNameTheArgument) {
  Tensor out = MakeFilledTensor(2, 0);
  EXPECT_TRUE(
      FailsWith(model_.Prefill(0, first_, MakeFilledTensor(2, 0), MakeFilledTensor(2, 0, 1, 32),
                               MakeFilledTensor(2, 0), {out.mutable_view()}),
                kInvalidArgument, "k has shape [2, 1, 32]; expected [2, 1, 64]"));
  EXPECT_TRUE(FailsWith(model_.Query(0, {&first_}, MakeFilledTensor(3, 0), {out.mutable_view()}),
                        kInvalidArgument, "out has shape"));
  EXPECT_TRUE(FailsWith(RunPrefill(model_, {&first_}, {1}, 2), kInvalidArgument,
                        "layer is 2; expected 0 to 1"));
  EXPECT_TRUE(FailsWith(RunPrefill(model_, {&first_, &second_}, {1}, 0, {2, -1}), kInvalidArgument,
                        "entries[1].tokens is -1"));
  EXPECT_TRUE(
      FailsWith(RunPrefill(model_, {&first_, &second_}, {1}, 0, {1}), kInvalidArgument, "counts"));
}

}  // namespace
}  // namespace attnd::test
