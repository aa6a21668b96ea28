// Tests the embedded engine's staging of tensors and its cancellation, also under the sanitizers.
#include "attnd/embedded.h"

#include <cstring>
#include <thread>

#include "client/cpp/cancellation.h"
#include "embedded/tensor_staging.h"
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

Model CreateEmbeddedModel() {
  const Client client =
      ValueOrDie(StartEngine({.cache_bytes = 32 << 20, .backend = "cpu", .threads = 2}));
  return ValueOrDie(client.CreateModel(MakeMeanModel()));
}

TEST(EmbeddedTest, OnlyOverlappingOrUnalignedTensorsAreStaged) {
  Tensor memory = MakePerTokenTensor({1, 2, 3, 4});
  const MutableTensorView tokens = memory.mutable_view();
  std::vector<std::byte> unaligned_bytes(tokens.bytes() + 1);
  std::memcpy(&unaligned_bytes[1], tokens.data, tokens.bytes());
  const TensorView unaligned = TensorView::Dense(&unaligned_bytes[1], tokens.type, tokens.shape);

  TensorStaging staging;
  std::optional<TensorView> inputs[] = {tokens.Tokens(0, 2), unaligned};
  for (std::optional<TensorView>& input : inputs) staging.StageInput(input);
  EXPECT_EQ(inputs[0].value_or(unaligned).data, tokens.data);
  EXPECT_NE(inputs[1].value_or(unaligned).data, unaligned.data);
  EXPECT_EQ(ToFloats(inputs[1].value_or(unaligned)), ToFloats(memory));

  StepOutput adjacent{tokens.Tokens(2, 2)};
  StepOutput overlapping{tokens.Tokens(1, 2)};
  staging.StageOutput(adjacent);
  staging.StageOutput(overlapping);
  EXPECT_EQ(adjacent.out.data, tokens.At(2, 0));
  CopyTensor(MakeFilledTensor(2, 9), overlapping.out);
  EXPECT_THAT(GetRowValues(memory), ElementsNear({1, 2, 3, 4}));
  staging.CopyOutput();
  EXPECT_THAT(GetRowValues(memory), ElementsNear({1, 9, 9, 4}));
}

TEST(EmbeddedTest, ConcurrentShortAndLongStepsAreCorrect) {
  const Model model = CreateEmbeddedModel();
  std::vector<std::jthread> threads;
  for (const int64_t token_count : {1, 3, 99, 201}) {
    threads.emplace_back([&model, token_count] {
      for (int round = 0; round < 5; ++round) {
        Sequence sequence = ValueOrDie(model.OpenSequence());
        const std::vector<float> outputs =
            ValueOrDie(RunPrefill(model, {&sequence}, MakeConsecutiveValues(1, token_count)));
        EXPECT_NEAR(outputs.back(), static_cast<double>(token_count + 1) / 2, 1e-2);
      }
    });
  }
}

TEST(EmbeddedTest, CancelledStepStopsUsingItsTensors) {
  const Model model = CreateEmbeddedModel();
  Sequence sequence = ValueOrDie(model.OpenSequence());
  {
    // The step takes far longer than the scope's first poll. Its tensors are freed on return, so a
    // sanitizer reports any later access.
    Tensor tensor = MakeFilledTensor(60'000, 0);
    const CancellationScope scope([] { return true; });
    EXPECT_TRUE(
        FailsWith(model.Prefill(0, sequence, tensor, tensor, tensor, {tensor.mutable_view()}),
                  absl::StatusCode::kCancelled));
  }
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&sequence}, {5})), ElementsNear({5}));
}

}  // namespace
}  // namespace attnd::test
