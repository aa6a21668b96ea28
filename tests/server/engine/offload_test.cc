// Tests the offloading of pages to host memory. The random tests compare the results with those of
// an engine whose device holds the whole cache.
#include <future>
#include <semaphore>

#include "tests/support/differential_tester.h"
#include "tests/support/mean_model.h"
#include "tests/support/wrapped_backend.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

// Returns options with a host pool that is filled with NaN, which exposes any use of unwritten
// memory.
EngineOptions MakeOffloadOptions(int64_t bytes = 5 * kPoolBytes) {
  EngineOptions options{.host_pool = ValueOrDie(MapHostMemory(bytes))};
  std::fill_n(options.host_pool.get(), bytes, std::byte{0xff});
  return options;
}

// Delays transfers between host and device memory, and can block or fail uploads.
class SlowTransferBackend final : public WrappedBackend {
 public:
  SlowTransferBackend() : WrappedBackend(MakeSmallBackend()) {}

  absl::Status Upload(std::span<const HostCopy> copies) override {
    if (should_block_upload.exchange(false)) {
      upload_started.release();
      upload_allowed.acquire();
    }
    std::this_thread::sleep_for(delay.load());
    return should_fail_uploads ? absl::InternalError("injected upload failure")
                               : inner_->Upload(copies);
  }
  absl::Status Download(std::span<const HostCopy> copies) override {
    std::this_thread::sleep_for(delay.load());
    return inner_->Download(copies);
  }

  // If set, the next upload releases `upload_started`, and then waits for `upload_allowed`.
  std::atomic<bool> should_block_upload = false;
  std::atomic<bool> should_fail_uploads = false;
  std::atomic<std::chrono::microseconds> delay = std::chrono::microseconds(0);
  std::counting_semaphore<> upload_started{0};
  std::counting_semaphore<> upload_allowed{0};
};

class OffloadTest : public testing::Test {
 protected:
  // Returns a sequence whose V values all equal `value`, which is therefore its expected output.
  Sequence OpenFilledSequence(int64_t token_count, float value) {
    Sequence sequence = server_.OpenSequence();
    ValueOrDie(RunPrefill(server_.model, {&sequence}, std::vector(token_count, value)));
    return sequence;
  }
  TierInfo GetTierInfo() const { return ValueOrDie(server_.client.GetInfo()).tiers; }

  SlowTransferBackend* backend_ = new SlowTransferBackend;
  MeanServer server_{MakeMeanModel(), std::unique_ptr<Backend>(backend_), MakeOffloadOptions()};
};

TEST_F(OffloadTest, DecodeAtFourTimesDeviceCapacityWritesBackOnlyDirtyPages) {
  std::vector<Sequence> sequences;
  sequences.reserve(8);
  for (int index = 0; index < 8; ++index)
    sequences.push_back(OpenFilledSequence(kPoolTokens / 2 + 1, static_cast<float>(index)));
  int64_t initial_offloaded_bytes = 0;
  for (int round = 0; round < 4; ++round) {
    initial_offloaded_bytes = GetTierInfo().to_host.bytes;
    for (int index = 0; index < 8; ++index) {
      const auto value = static_cast<float>(index);
      EXPECT_THAT(ValueOrDie(RunPrefill(server_.model, {&sequences[index]}, {value})),
                  ElementsNear({value}));
    }
  }
  constexpr int64_t kPageBytes = kPoolBytes / 32;
  // The last round wrote back only the one modified page of each sequence.
  EXPECT_EQ(GetTierInfo().to_host.bytes - initial_offloaded_bytes, 8 * kPageBytes);
  EXPECT_GE(GetTierInfo().host_bytes, 4 * kPoolBytes);
  EXPECT_LE(GetTierInfo().device_bytes, kPoolBytes);
  sequences.clear();
  EXPECT_EQ(GetTierInfo().host_bytes + GetTierInfo().device_bytes, 0);
}

TEST_F(OffloadTest, OtherStepsRunDuringUpload) {
  Sequence offloaded = OpenFilledSequence(200, 1);
  const Sequence large = OpenFilledSequence(400, 2);
  Sequence small = OpenFilledSequence(10, 3);
  backend_->should_block_upload = true;
  auto blocked_step = std::async([&] { return RunPrefill(server_.model, {&offloaded}, {1}); });
  backend_->upload_started.acquire();
  EXPECT_THAT(ValueOrDie(RunPrefill(server_.model, {&small}, {3})), ElementsNear({3}));
  EXPECT_EQ(blocked_step.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  backend_->upload_allowed.release();
  EXPECT_THAT(ValueOrDie(blocked_step.get()), ElementsNear({1}));
}

TEST_F(OffloadTest, StepTimeoutDuringUploadChangesNothing) {
  Sequence offloaded = OpenFilledSequence(208, 1);
  const Sequence large = OpenFilledSequence(500, 2);
  backend_->should_block_upload = true;
  MeanTensors tensors({1000});
  const Step step = tensors.ToStep({{offloaded.handle(), 208, 1, 1, 1}});
  EXPECT_TRUE(
      FailsWith(server_.engine->RunStep(step, {Clock::now() + std::chrono::milliseconds(50)},
                                        [&](Shape) { return step.output; }),
                kDeadlineExceeded));
  backend_->upload_allowed.release();
  EXPECT_THAT(ValueOrDie(RunPrefill(server_.model, {&offloaded}, {1})), ElementsNear({1}));
  EXPECT_EQ(ValueOrDie(offloaded.Length(0)), 209);
}

TEST_F(OffloadTest, WriteWaitsForPendingCopyOnWrite) {
  Sequence source = OpenFilledSequence(20, 1);
  Sequence fork = ValueOrDie(source.Fork());
  const Sequence device_filler = OpenFilledSequence(kPoolTokens - 32, 2);
  backend_->delay = std::chrono::milliseconds(50);
  ValueOrDie(fork.Reserve(1));
  ValueOrDie(source.Truncate(17));
  ValueOrDie(RunPrefill(server_.model, {&source}, {1000}));
  EXPECT_THAT(ValueOrDie(RunPrefill(server_.model, {&fork}, {1})), ElementsNear({1}));
}

TEST(Offload, CopyOnWriteKeepsSourceFreedBySlidingWindowInSameStep) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(9)}), MakeSmallBackend(),
                          MakeOffloadOptions());
  Sequence source = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&source}, std::vector<float>(40, 3)));
  Sequence truncated_fork = ValueOrDie(source.Fork());
  ValueOrDie(truncated_fork.Truncate(4));
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&source, &truncated_fork}, {3, 8})),
              ElementsNear({3, 4}));
}

TEST(Offload, PagesStayResidentBetweenMicroBatches) {
  EngineOptions options = MakeOffloadOptions();
  std::atomic<bool> is_slow = false;
  std::counting_semaphore<> micro_batch_completed(0);
  options.scheduler = {.on_batch =
                           [&](const Batch&) {
                             if (!is_slow) return;
                             micro_batch_completed.release();
                             std::this_thread::sleep_for(std::chrono::milliseconds(10));
                           },
                       .micro_batch_cost = 1e5};
  const MeanServer server(MakeMeanModel(), MakeSmallBackend(), std::move(options));
  Sequence offloaded = server.OpenSequence();
  ValueOrDie(RunPrefill(server.model, {&offloaded}, std::vector<float>(500, 2)));
  Sequence running = server.OpenSequence();
  is_slow = true;
  auto prefill =
      std::async([&] { return RunPrefill(server.model, {&running}, std::vector<float>(500, 1)); });
  micro_batch_completed.acquire();
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&offloaded}, {2})), ElementsNear({2}));
  EXPECT_THAT(ValueOrDie(prefill.get()), ElementsNear(std::vector<float>(500, 1)));
}

TEST_F(OffloadTest, BatchLargerThanDeviceIsRejectedWithoutDataLoss) {
  Sequence a = OpenFilledSequence(300, 1);
  Sequence b = OpenFilledSequence(300, 2);
  const auto result = RunPrefill(server_.model, {&a, &b}, {1, 2});
  EXPECT_TRUE(FailsWith(result, kResourceExhausted, "send fewer in one call"));
  EXPECT_THAT(GetErrorReasons(result.status()),
              ElementsAre(Reason::kCanNeverFit, Reason::kCanNeverFit));
  EXPECT_THAT(ValueOrDie(RunPrefill(server_.model, {&a}, {1})), ElementsNear({1}));
  EXPECT_THAT(ValueOrDie(RunPrefill(server_.model, {&b}, {2})), ElementsNear({2}));
  EXPECT_THAT(GetErrorReasons(a.Reserve(kPoolTokens)), ElementsAre(Reason::kCanNeverFit));
  EXPECT_EQ(ValueOrDie(server_.model.FreeTokens()), kPoolTokens);
}

TEST_F(OffloadTest, FullHostPoolRejectsAllocationAndKeepsExistingPages) {
  std::vector<Sequence> sequences;
  sequences.reserve(5);
  for (int index = 0; index < 5; ++index)
    sequences.push_back(OpenFilledSequence(kPoolTokens - 1, static_cast<float>(index)));
  Sequence new_sequence = server_.OpenSequence();
  EXPECT_THAT(GetErrorReasons(RunPrefill(server_.model, {&new_sequence}, {1}).status()),
              ElementsAre(Reason::kCacheFull));
  EXPECT_THAT(ValueOrDie(RunPrefill(server_.model, {&sequences[1]}, {1})), ElementsNear({1}));
}

TEST_F(OffloadTest, FailedUploadReturnsDataLoss) {
  Sequence offloaded = OpenFilledSequence(300, 1);
  const Sequence device_filler = OpenFilledSequence(500, 2);
  backend_->should_fail_uploads = true;
  EXPECT_TRUE(FailsWith(RunPrefill(server_.model, {&offloaded}, {1}), kDataLoss,
                        "injected upload failure"));
}

TEST(Offload, CachedPrefixSurvivesEvictionFromDevice) {
  ModelSpec spec = MakeMeanModel();
  spec.fingerprint = "weights";
  const MeanServer server(spec, MakeSmallBackend(), MakeOffloadOptions());
  const auto make_prompt = [](uint32_t id) { return Prefix{std::vector(401, id)}; };
  for (const uint32_t id : {1, 2, 3}) {
    Sequence sequence = ValueOrDie(server.model.OpenSequence(make_prompt(id)));
    ValueOrDie(RunPrefill(server.model, {&sequence}, std::vector(400, static_cast<float>(id))));
  }
  Sequence reopened = ValueOrDie(server.model.OpenSequence(make_prompt(1)));
  EXPECT_EQ(ValueOrDie(reopened.Length(0)), 400);
  EXPECT_THAT(ValueOrDie(RunPrefill(server.model, {&reopened}, {1})), ElementsNear({1}));
  EXPECT_GT(ValueOrDie(server.client.GetInfo()).tiers.to_device.bytes, 0);
}

// Compares `offloading_client` with an engine that does not offload. The model has two page sizes.
void RunDifferentialTest(const Client& offloading_client, int seed, const std::string& model_name,
                         int64_t max_batch_size) {
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  ModelSpec model = DifferentialTester::MakeRandomModel(random);
  model.name = model_name;
  const Client baseline_client = ValueOrDie(
      Client::Over(std::make_shared<Engine>(MakeSmallBackend({"cpu"}, 4 << 20), EngineOptions())));
  DifferentialTester(
      offloading_client, baseline_client, model, random,
      {.max_sequence_count = 12, .max_batch_size = max_batch_size, .max_sequence_length = 130})
      .RunRandomCalls(200);
}

TEST(Offload, RandomCallsMatchBaseline) {
  for (int seed = 0; seed < GetSeedCount(12); ++seed) {
    auto backend = std::make_unique<SlowTransferBackend>();
    // With odd seeds, transfers are slow enough that later calls arrive before they complete.
    backend->delay = std::chrono::microseconds(seed % 2 * 300);
    const Client offloading_client = ValueOrDie(
        Client::Over(std::make_shared<Engine>(std::move(backend), MakeOffloadOptions(2 << 20))));
    RunDifferentialTest(offloading_client, seed, "random", 2);
    const ServerInfo info = ValueOrDie(offloading_client.GetInfo());
    EXPECT_GT(info.tiers.to_device.bytes, kPoolBytes);
    EXPECT_EQ(info.used_pages, 0);
  }
}

// The Vulkan validation layer checks the copy worker's transfers, which run concurrently with the
// executor's submissions.
TEST(Offload, RandomCallsOnVulkanMatchBaseline) {
  if (GetSharedVulkanDevice() == nullptr)
    GTEST_SKIP() << "this build or this machine has no Vulkan device";
  const Client offloading_client = ValueOrDie(Client::Over(std::make_shared<Engine>(
      MakeSmallBackend({"vulkan", "scalar", true}), MakeOffloadOptions(8 << 20))));
  auto concurrent_run =
      std::async(std::launch::async, RunDifferentialTest, offloading_client, 200, "other", 2);
  RunDifferentialTest(offloading_client, 201, "random", 2);
  concurrent_run.get();
  EXPECT_GT(ValueOrDie(offloading_client.GetInfo()).tiers.to_device.bytes, kPoolBytes);
}

TEST(Offload, ClientsContendingForDeviceAllComplete) {
  auto backend = std::make_unique<SlowTransferBackend>();
  backend->delay = std::chrono::microseconds(50);
  const Client offloading_client = ValueOrDie(
      Client::Over(std::make_shared<Engine>(std::move(backend), MakeOffloadOptions(8 << 20))));
  std::vector<std::future<void>> clients(4);
  for (int seed = 0; seed < 4; ++seed)
    clients[seed] = std::async(std::launch::async, RunDifferentialTest, offloading_client,
                               100 + seed, std::to_string(seed), 2);
  for (std::future<void>& client : clients) client.get();
}

}  // namespace
}  // namespace attnd::test
