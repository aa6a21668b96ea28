// Runs the client and server sides of the shared-memory transport in one process without gRPC, so
// that ThreadSanitizer can check both.
#include <latch>
#include <thread>

#include "client/cpp/transport/shm_channel.h"
#include "client/cpp/transport/transport_hooks.h"
#include "server/transport/shm/shm_server.h"
#include "spdlog/spdlog.h"
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

constexpr int kThreadCount = 4;

// Sends steps and sequence calls through shared memory. The other calls, which would use gRPC, go
// directly to the engine.
class ShmService final : public Service, public TransportHooks {
 public:
  ShmService(Engine& engine, ShmServer& server) : engine_(engine) {
    v1::OpenChannelResponse offer;
    server.OfferChannel({nullptr, ""}, offer);
    channel_ = ValueOrDie(ShmChannel::Open(offer, std::chrono::minutes(2)));
  }

  absl::StatusOr<ServerInfo> GetInfo() override { return engine_.GetInfo(); }
  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) override {
    return engine_.RunModelCall(call);
  }
  absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall& call) override {
    return engine_.RunPrefixCall(call);
  }
  absl::StatusOr<std::string> TransferKv(const KvTransferCall& call) override {
    return engine_.TransferKv(call);
  }
  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& call) override {
    return engine_.RunBlockPoolCall(call);
  }
  absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override {
    return engine_.RunAttention(args);
  }
  // This splits a MakeMeanLayer's steps into chunks of ten tokens.
  int64_t GetChunkBytes(const Step&) override { return 10 << 10; }

  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
    std::vector<SequenceInfo> sequences;
    absl::Status status =
        RunCalls({1, [&](int64_t, OutgoingCall& outgoing) { Encode(call, outgoing.request); },
                  [&](const v1::StreamResponse& reply) { sequences = Decode(reply.sequences()); }});
    if (!status.ok()) return status;
    return sequences;
  }

  StepsResult RunSteps(std::span<const Step> steps) override {
    StepsResult result;
    result.status =
        RunCalls({std::ssize(steps),
                  [&](int64_t index, OutgoingCall& outgoing) { Encode(steps[index], outgoing); },
                  [&](const v1::StreamResponse&) { result.AddSuccess({}); }});
    return result;
  }

 private:
  absl::Status RunCalls(CallBatch calls) {
    const absl::Status status = channel_->RunCalls(calls);
    if (calls.is_finished()) return calls.failure;
    return status.ok() ? absl::UnavailableError("no shared-memory connection is available")
                       : status;
  }

  Engine& engine_;
  std::shared_ptr<ShmChannel> channel_;
};

class ShmTransportTest : public testing::Test {
 protected:
  // Debian's libraries are not instrumented, so ThreadSanitizer cannot see the guards of their
  // function-local statics. Initializing spdlog's default logger and Abseil's table of errno texts
  // before the test's threads start avoids false reports.
  static void SetUpTestSuite() {
    spdlog::default_logger_raw();
    absl::ErrnoToStatus(ENOENT, "").IgnoreError();
  }

  Client Connect() {
    return ValueOrDie(Client::Over(std::make_shared<ShmService>(engine_, *server_)));
  }
  static Model CreateModel(const Client& client) {
    return ValueOrDie(client.CreateModel(MakeMeanModel({MakeMeanLayer(32)}, 0)));
  }

  Engine engine_{MakeSmallBackend({"cpu"}, 4 * kPoolBytes), {}};
  Metrics metrics_{engine_.backend_info()};
  Handlers handlers_{engine_, metrics_, [](const absl::Status&) {}};
  RequestMemoryBudget memory_budget_{int64_t{1} << 30};
  std::unique_ptr<ShmServer> server_ = ValueOrDie(ShmServer::Start(
      "auto",
      {.region_bytes = 4 << 20, .total_region_bytes = int64_t{1} << 30, .spare_core_count = 0},
      handlers_, memory_budget_));
};

// Runs a chunked prefill and forks the sequence. Then it runs an asynchronous step on the child
// concurrently with a synchronous step on the parent.
void ForkAndDecode(const Model& model, float value) {
  Sequence parent = ValueOrDie(model.OpenSequence());
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&parent}, std::vector(19, value))),
              ElementsNear(std::vector(19, value)));
  Sequence child = ValueOrDie(parent.Fork());
  MeanTensors tensors({value + 40});
  PendingStep pending = model.Start({.sequences = {&child},
                                     .q = tensors.zeros,
                                     .k = tensors.zeros,
                                     .v = tensors.v,
                                     .output = {tensors.out.mutable_view()}});
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&parent}, {value + 20})), ElementsNear({value + 1}));
  ValueOrDie(pending.Wait());
  EXPECT_THAT(GetRowValues(tensors.out), ElementsNear({value + 2}));
}

TEST_F(ShmTransportTest, ConcurrentThreadsAndReconnectingClientsGetCorrectOutputs) {
  const Client client = Connect();
  const Model shared_model = CreateModel(client);
  std::vector<std::jthread> threads(kThreadCount);
  for (int thread_index = 0; thread_index < kThreadCount; ++thread_index) {
    threads[thread_index] = std::jthread([&, thread_index] {
      // Thread 0 connects anew in each iteration. The others share one channel.
      for (int iteration = 1; iteration <= 20; ++iteration)
        ForkAndDecode(thread_index == 0 ? CreateModel(Connect()) : shared_model,
                      static_cast<float>(20 * thread_index + iteration));
    });
  }
  threads.clear();
  // Releases are sent in the background. A call through the client waits for them first.
  EXPECT_EQ(ValueOrDie(client.GetInfo()).used_pages, 0);
}

TEST_F(ShmTransportTest, StopUnderLoadReturnsCorrectOutputOrUnavailable) {
  const Model model = CreateModel(Connect());
  std::latch all_threads_started(kThreadCount);
  std::vector<std::jthread> threads(kThreadCount);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      Sequence sequence = ValueOrDie(model.OpenSequence());
      absl::StatusOr<std::vector<float>> out = RunPrefill(model, {&sequence}, {7});
      all_threads_started.count_down();
      for (; out.ok(); out = RunPrefill(model, {&sequence}, {7}))
        EXPECT_THAT(*out, ElementsNear({7}));
      EXPECT_TRUE(FailsWith(out, absl::StatusCode::kUnavailable));
    });
  }
  all_threads_started.wait();
  server_.reset();
}

}  // namespace
}  // namespace attnd::test
