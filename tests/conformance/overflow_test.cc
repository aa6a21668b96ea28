// Tests that finite inputs produce either finite outputs or an error.
#include <cmath>

#include "tests/conformance/harness.h"
#include "tests/conformance/small_chunk_server.h"
#include "tests/support/matchers.h"

namespace attnd::test {
namespace {

TEST_P(ConformanceTest, ScoreOverflowFailsStepWithoutAppending) {
  if (choice().backend == "reference") GTEST_SKIP() << "the reference's f64 scores do not overflow";
  const Client client = StartSmallChunkServer(choice(), {}, {});
  const Model model = ValueOrDie(client.CreateModel({"m", {{1, 1, 64}}, type()}));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  Tensor out(DataType::kF32, {2, 1, 64});
  const auto run_prefill = [&](float last_query) {
    return model.Prefill(0, sequence, MakePerTokenTensor({1, last_query}),
                         MakePerTokenTensor({1e4, -1e4}), MakePerTokenTensor({1, 2}),
                         {out.mutable_view()});
  };
  for (const float query : {1e37F, -1e37F}) {
    EXPECT_TRUE(FailsWith(run_prefill(query), absl::StatusCode::kInvalidArgument,
                          "token 1, head 0 overflow"));
    EXPECT_EQ(ValueOrDie(sequence.Length(0)), 0);
  }
  // A query that is not finite affects only its own row.
  ValueOrDie(run_prefill(NAN));
  EXPECT_THAT(GetRowValues(out.view().Tokens(0, 1)), Near({1}));
  EXPECT_TRUE(IsNanRow(out, 1, 0));
}

TEST_P(ConformanceTest, MaximumAcceptedValuesProduceFiniteOutput) {
  const Client client = StartSmallChunkServer(choice(), {}, {});
  const Model model = ValueOrDie(client.CreateModel({"m", {{1, 1, 64}}, type()}));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  const Tensor zeros = MakeFilledTensor(300, 0);
  EXPECT_TRUE(FailsWith(model.Append(0, sequence, zeros, MakeFilledTensor(300, 1e37F)),
                        absl::StatusCode::kInvalidArgument, "v holds a value of magnitude 1e+37"));
  const float float_limit = type() == DataType::kF16 ? 65504 : kMaxValueMagnitude;
  const float limit = IsQuantized(type()) ? kMaxQuantized : float_limit;
  ValueOrDie(model.Append(0, sequence, zeros, MakeFilledTensor(300, limit)));
  Tensor out(DataType::kF32, {1, 1, 64});
  ValueOrDie(model.Query(0, {&sequence}, MakeFilledTensor(1, 0), {out.mutable_view()}));
  EXPECT_NEAR(ToFloats(out)[0] / limit, 1, 1e-2);
}

}  // namespace
}  // namespace attnd::test
