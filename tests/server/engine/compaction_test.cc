// Tests compaction, which relocates the pages of live sequences, on real backends.
#include <cstring>
#include <future>
#include <list>
#include <semaphore>

#include "server/offload/ordered_copies.h"
#include "tests/support/mean_model.h"
#include "tests/support/wrapped_backend.h"

namespace attnd::test {
namespace {

// A model and its sequences, which have one page each. All tokens of a sequence have the same V
// value, so that value is the expected output.
class OnePageSequences {
 public:
  // A page of this model takes `layer_count` × 8 KiB.
  OnePageSequences(const Client& client, int64_t layer_count)
      : model_(ValueOrDie(client.CreateModel({.name = std::to_string(layer_count),
                                              .layers = {MakeMeanLayer()},
                                              .kv_type = DataType::kF32,
                                              .layer_count = layer_count}))),
        layer_count_(layer_count) {}

  void AddSequence(float value) {
    Sequence sequence = ValueOrDie(model_.OpenSequence());
    for (int64_t layer = 0; layer < layer_count_; ++layer)
      ValueOrDie(RunPrefill(model_, {&sequence}, std::vector(kPageTokens, value), layer));
    sequences_.emplace_back(value, std::move(sequence));
  }

  void ReleaseRandomHalf(std::mt19937& random) {
    sequences_.remove_if([&](const auto&) { return DrawInteger(random, 0, 1) == 0; });
  }

  void CheckOutputs() {
    for (auto& [value, sequence] : sequences_) {
      for (const int64_t layer : {int64_t{0}, layer_count_ - 1}) {
        Tensor out = MakeFilledTensor(1, -1);
        ValueOrDie(model_.Query(layer, {&sequence}, MakeFilledTensor(1, 0), {out.mutable_view()}));
        ASSERT_THAT(GetRowValues(out), ElementsNear({value}));
      }
    }
  }

  const Model& model() const { return model_; }
  int64_t page_bytes() const { return layer_count_ * kPageTokens * kPoolBytes / kPoolTokens; }

 private:
  Model model_;
  int64_t layer_count_;
  std::list<std::pair<float, Sequence>> sequences_;
};

// Each cycle fills the cache with pages of one of three sizes, checks every sequence's output, and
// fragments the cache by releasing a random half of all pages.
void RunFillCycles(std::unique_ptr<Backend> backend, EngineOptions options, int cycle_count) {
  const auto engine = std::make_shared<Engine>(std::move(backend), std::move(options));
  const Client client = ValueOrDie(Client::Over(engine));
  OnePageSequences groups[] = {{client, 2}, {client, 3}, {client, 7}};
  std::mt19937 random(1);
  float value = 0;
  for (int cycle = 0; cycle < cycle_count; ++cycle) {
    OnePageSequences& group = groups[cycle % std::size(groups)];
    while (ValueOrDie(group.model().FreeTokens()) > 0) group.AddSequence(++value);
    ASSERT_LT(ValueOrDie(client.GetInfo()).free_bytes, group.page_bytes());
    for (OnePageSequences& checked_group : groups) {
      ASSERT_NO_FATAL_FAILURE(checked_group.CheckOutputs()) << "in cycle " << cycle;
      checked_group.ReleaseRandomHalf(random);
    }
  }
  EXPECT_GT(ValueOrDie(engine->GetUsage()).relocated_bytes, 0);
}

TEST(Compaction, MakesAllFreeDeviceMemoryAllocatable) {
  RunFillCycles(MakeSmallBackend({"cpu"}, 2 * kPoolBytes), {}, 30);
}

TEST(Compaction, MakesAllFreeHostMemoryAllocatable) {
  RunFillCycles(MakeSmallBackend(), {.host_pool = ValueOrDie(MapHostMemory(3 * kPoolBytes))}, 30);
}

TEST(Compaction, MakesAllFreeVulkanMemoryAllocatable) {
  if (GetSharedVulkanDevice() == nullptr)
    GTEST_SKIP() << "this build or this machine has no Vulkan device";
  RunFillCycles(MakeSmallBackend({"vulkan", "scalar", true}), {}, 6);
}

// Runs the copies of each call in reverse order, since a device may reorder them. The test fails if
// a copy's source and destination overlap.
class ReorderingBackend final : public WrappedBackend {
 public:
  using WrappedBackend::WrappedBackend;

  void CopyPages(std::span<const PageCopy> copies, Completion done) override {
    for (const PageCopy& copy : copies)
      EXPECT_GE(std::abs(copy.source - copy.destination), copy.bytes);
    inner_->CopyPages(std::vector(copies.rbegin(), copies.rend()), std::move(done));
  }
};

TEST(Compaction, DependentAndOverlappingCopiesMatchMemmove) {
  constexpr int64_t kBytes = 6 << 20;
  ReorderingBackend backend(MakeSmallBackend({"cpu"}, kBytes));
  std::mt19937 random(1);
  std::vector<std::byte> expected(kBytes);
  for (size_t index = 0; index < expected.size(); ++index)
    expected[index] = static_cast<std::byte>(index % 251);
  ValueOrDie(backend.Upload({{{0, expected}}}));
  // The first copy is larger than the staging buffer.
  std::vector<PageCopy> copies = {{64, 0, 5 << 20}};
  while (copies.size() < 500) {
    const PageCopy copy{64 * DrawInteger(random, 0, 200), 64 * DrawInteger(random, 0, 200),
                        64 * DrawInteger(random, 1, 60)};
    if (copy.destination < copy.source || copy.destination >= copy.source + copy.bytes)
      copies.push_back(copy);
  }
  for (const auto& [source, destination, bytes] : copies)
    std::memmove(&expected[destination], &expected[source], bytes);
  ValueOrDie(CopyPagesInOrder(backend, copies));
  std::vector<std::byte> actual(kBytes);
  ValueOrDie(backend.Download({{{0, actual}}}));
  EXPECT_TRUE(actual == expected);
}

// Once `should_suspend` is set, suspends the next preemptible batch before it starts, and runs
// preempting jobs until `is_resumed` is set.
class SuspendingBackend final : public WrappedBackend {
 public:
  SuspendingBackend() : WrappedBackend(MakeSmallBackend()) {}

  void Submit(const Batch& batch, Completion done) override {
    if (batch.preemption != nullptr && should_suspend.exchange(false)) {
      is_suspended_ = true;
      batch_suspended.release();
      for (bool is_last_iteration = false; !is_last_iteration; std::this_thread::yield()) {
        is_last_iteration = is_resumed;
        batch.preemption->RunPendingWork();
      }
      is_suspended_ = false;
    }
    inner_->Submit(batch, std::move(done));
  }
  void CopyPages(std::span<const PageCopy> copies, Completion done) override {
    EXPECT_FALSE(is_suspended_) << "pages were relocated while a batch was suspended";
    inner_->CopyPages(copies, std::move(done));
  }

  std::atomic<bool> should_suspend = false;
  std::atomic<bool> is_resumed = false;
  std::counting_semaphore<> batch_suspended{0};

 private:
  bool is_suspended_ = false;
};

TEST(Compaction, WaitsForSuspendedBatchAndUpdatesLaterMicroBatches) {
  auto* const backend = new SuspendingBackend;
  const MeanServer server(MakeMeanModel(), std::unique_ptr<Backend>(backend),
                          {.scheduler = {.micro_batch_cost = 1e5}});
  // The running sequence takes every other page, so no two free pages are adjacent.
  Sequence running = server.OpenSequence();
  Sequence spacer = server.OpenSequence();
  for (int64_t token_count = kPageTokens; token_count <= kPoolTokens / 2;
       token_count += kPageTokens) {
    ValueOrDie(running.Reserve(token_count));
    ValueOrDie(spacer.Reserve(token_count));
  }
  ValueOrDie(spacer.Release());
  const OnePageSequences large_page_group(server.client, 8);
  Sequence large_page_sequence = ValueOrDie(large_page_group.model().OpenSequence());

  backend->should_suspend = true;
  auto prefill = std::async(std::launch::async, [&] {
    return RunPrefill(server.model, {&running}, MakeConsecutiveValues(1, kPoolTokens / 2));
  });
  backend->batch_suspended.acquire();
  EXPECT_TRUE(large_page_sequence.Reserve(2 * kPageTokens).ok());
  auto decode = std::async(std::launch::async, [&] {
    return RunPrefill(large_page_group.model(), {&large_page_sequence},
                      std::vector<float>(2 * kPageTokens, 1000));
  });
  while (server.engine->queued_job_count() < 2 &&
         decode.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
  }
  backend->is_resumed = true;

  std::vector<float> expected_means = MakeConsecutiveValues(2, kPoolTokens / 2);
  for (float& mean : expected_means) mean /= 2;
  EXPECT_THAT(ValueOrDie(prefill.get()), ElementsNear(expected_means));
  EXPECT_THAT(ValueOrDie(decode.get()), ElementsNear(std::vector<float>(2 * kPageTokens, 1000)));
  EXPECT_GT(ValueOrDie(server.engine->GetUsage()).relocated_bytes, 0);
}

}  // namespace
}  // namespace attnd::test
