// Tests recovery from restarts, outages and failed steps, in single-server and cluster clients.
#include <numeric>
#include <thread>

#include "client/cpp/cancellation.h"
#include "common/mutex.h"
#include "tests/support/mean_model.h"
#include "tests/support/wrapped_engine.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

// Leases are renewed every 25 ms, and never expire.
EngineOptions MakeFrozenClockOptions() {
  return {.lease = std::chrono::milliseconds(100), .now = [] { return Clock::time_point(); }};
}

// Forwards every call to an engine, which Restart replaces with an empty one.
class RestartableServer final : public Service {
 public:
  void Restart() {
    const MutexLock lock(mutex_);
    process_ = StartProcess();
  }
  std::shared_ptr<WrappedEngine> GetProcess() {
    const MutexLock lock(mutex_);
    return process_;
  }

  absl::StatusOr<ServerInfo> GetInfo() override { return GetProcess()->GetInfo(); }
  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) override {
    return GetProcess()->RunModelCall(call);
  }
  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
    return GetProcess()->RunSequenceCall(call);
  }
  absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall& call) override {
    return GetProcess()->RunPrefixCall(call);
  }
  absl::StatusOr<std::string> TransferKv(const KvTransferCall& call) override {
    return GetProcess()->TransferKv(call);
  }
  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& call) override {
    return GetProcess()->RunBlockPoolCall(call);
  }
  absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override {
    return GetProcess()->RunAttention(args);
  }
  StepsResult RunSteps(std::span<const Step> steps) override {
    absl::Status status = WaitCancellably([&](TimePoint) {
      std::this_thread::sleep_for(std::chrono::milliseconds(should_block_steps ? 1 : 0));
      return !should_block_steps;
    });
    return status.ok() ? GetProcess()->RunSteps(steps) : StepsResult{std::move(status)};
  }

  std::atomic<bool> should_block_steps = false;

 private:
  static std::shared_ptr<WrappedEngine> StartProcess() {
    return std::make_shared<WrappedEngine>(MakeSmallBackend(), MakeFrozenClockOptions());
  }

  Mutex mutex_;
  std::shared_ptr<WrappedEngine> process_ ABSL_GUARDED_BY(mutex_) = StartProcess();
};

// The parameter is whether the client is a cluster.
class RecoveryTest : public testing::TestWithParam<bool> {
 protected:
  Client Connect() const {
    if (!GetParam()) return ValueOrDie(Client::Over(server_));
    return ValueOrDie(
        Client::OverAll({[] { return std::vector<std::string>{"a"}; },
                         [server = server_](const std::string&, bool) { return server; }}));
  }

  static ModelSpec MakeSpec(std::string fingerprint = "weights") {
    ModelSpec spec = MakeMeanModel();
    spec.fingerprint = std::move(fingerprint);
    return spec;
  }

  // Returns the token IDs of two pages, plus one, because a prefix match omits the last token.
  static Prefix MakePrefix(uint32_t first_id) {
    Prefix prefix{std::vector<uint32_t>(2 * kPageTokens + 1)};
    std::ranges::iota(prefix.ids, first_id);
    return prefix;
  }

  PendingStep StartAppend(Sequence& sequence, const MeanTensors& tensors) const {
    return model_.Start({.sequences = {&sequence}, .k = tensors.zeros, .v = tensors.v});
  }

  std::shared_ptr<RestartableServer> server_ = std::make_shared<RestartableServer>();
  Client client_ = Connect();
  Model model_ = ValueOrDie(client_.CreateModel(MakeSpec()));
};

INSTANTIATE_TEST_SUITE_P(, RecoveryTest, testing::Bool(), [](const auto& instance) {
  return instance.param ? "Cluster" : "OneServer";
});

TEST_P(RecoveryTest, RestartRecreatesModelAndLosesSequences) {
  Sequence lost_sequence = ValueOrDie(model_.OpenSequence());
  server_->Restart();
  const absl::Status status = RunPrefill(model_, {&lost_sequence}, {1}).status();
  EXPECT_TRUE(FailsWith(status, GetParam() ? kDataLoss : kNotFound, "prefill again"));
  EXPECT_EQ(FaultsOf(status).size(), 1);

  Sequence sequence = ValueOrDie(model_.OpenSequence());
  EXPECT_THAT(ValueOrDie(RunPrefill(model_, {&sequence}, {1, 3})), ElementsNear({1, 2}));
  server_->Restart();
  EXPECT_EQ(ValueOrDie(model_.FreeTokens()), kPoolTokens);
  server_->Restart();
  EXPECT_EQ(ValueOrDie(model_.MatchPrefix(MakePrefix(0))), 0);
}

TEST_P(RecoveryTest, DeletedModelIsNotRecreated) {
  const Client other_client = Connect();
  // The other client creates the model first, so this one learns of the restart from a success.
  server_->Restart();
  ValueOrDie(other_client.CreateModel(MakeSpec()));
  ValueOrDie(model_.OpenSequence());
  ASSERT_EQ(ValueOrDie(client_.GetInfo()).sequences, 0);
  ValueOrDie(other_client.DeleteModel("mean"));
  for (int restart_count = 0; restart_count < 2; ++restart_count) {
    EXPECT_TRUE(FailsWith(model_.OpenSequence(), kNotFound, "deleted"));
    EXPECT_TRUE(FailsWith(model_.FreeTokens(), kNotFound));
    EXPECT_THAT(ValueOrDie(other_client.ListModels()), testing::IsEmpty());
    server_->Restart();
  }
  ValueOrDie(client_.CreateModel(MakeSpec()));
  server_->Restart();
  EXPECT_TRUE(model_.OpenSequence().ok());
}

TEST_P(RecoveryTest, ModelWithOtherWeightsIsRejectedAfterRestart) {
  server_->Restart();
  ValueOrDie(Connect().CreateModel(MakeSpec("other weights")));
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(FailsWith(model_.OpenSequence(), kFailedPrecondition, "fingerprint"));
    EXPECT_TRUE(FailsWith(model_.FreeTokens(), kFailedPrecondition, "fingerprint"));
  }
}

TEST_P(RecoveryTest, OutageKeepsLiveSequenceAndRetriesRelease) {
  Sequence retained = ValueOrDie(model_.OpenSequence());
  ValueOrDie(RunPrefill(model_, {&retained}, {1}));
  std::optional<Sequence> released = ValueOrDie(model_.OpenSequence());
  server_->GetProcess()->is_down = true;
  released.reset();
  EXPECT_TRUE(FailsWith(RunPrefill(model_, {&retained}, {1000}), kUnavailable));
  server_->GetProcess()->is_down = false;
  EXPECT_THAT(ValueOrDie(RunPrefill(model_, {&retained}, {3})), ElementsNear({2}));
  for (int poll = 0; poll < 3000 && ValueOrDie(server_->GetInfo()).sequences > 1; ++poll)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_EQ(ValueOrDie(server_->GetInfo()).sequences, 1);
}

TEST_P(RecoveryTest, UnreportedStepFailureAbortsNextDependentCall) {
  const MeanTensors invalid_tensors({NAN});
  Sequence sequence = ValueOrDie(model_.OpenSequence());
  const std::function<absl::Status()> calls[] = {
      [&] { return sequence.Fork().status(); },
      [&] { return model_.CopySequence(sequence).status(); },
      [&] { return sequence.ExtendTokens({1}); }, [&] { return sequence.Synchronize(); },
      [&] { return RunPrefill(model_, {&sequence}, {1}).status(); }};
  for (const auto& call : calls) {
    StartAppend(sequence, invalid_tensors);
    // Reserve does not depend on the step, so it leaves the failure unreported.
    ValueOrDie(sequence.Reserve(1));
    EXPECT_TRUE(FailsWith(call(), kAborted, "finite"));
    ValueOrDie(call());
  }
  StartAppend(sequence, invalid_tensors);
  EXPECT_TRUE(FailsWith(model_.Adopt(sequence.Detach()), kNotFound));
}

TEST_P(RecoveryTest, CancelledStepIsRolledBackAndDoesNotHideEarlierFailure) {
  const MeanTensors valid_tensors({1000});
  const MeanTensors invalid_tensors({NAN});
  Sequence sequence = ValueOrDie(model_.OpenSequence());
  server_->should_block_steps = true;
  PendingStep running_step = StartAppend(sequence, valid_tensors);
  {
    const CancellationScope scope([] { return true; });
    EXPECT_TRUE(FailsWith(running_step.Wait(), kCancelled));
  }
  sequence.Synchronize().IgnoreError();

  const PendingStep failing_step = StartAppend(sequence, invalid_tensors);
  PendingStep queued_step = StartAppend(sequence, valid_tensors);
  queued_step.Cancel();
  EXPECT_TRUE(FailsWith(queued_step.Wait(), kCancelled));
  server_->should_block_steps = false;
  EXPECT_TRUE(FailsWith(sequence.Fork(), kAborted, "finite"));
  EXPECT_THAT(ValueOrDie(RunPrefill(model_, {&sequence}, {1, 3})), ElementsNear({1, 2}));
}

TEST_P(RecoveryTest, OtherTokensAreNotCachedUnderIdsOfFailedStep) {
  const std::vector<float> prompt = MakeConsecutiveValues(0, 2 * kPageTokens);
  const std::vector<float> other_prompt = MakeConsecutiveValues(100, 2 * kPageTokens);
  const MeanTensors invalid_tensors(std::vector<float>(2 * kPageTokens, NAN));
  const std::function<void(Sequence&)> failures[] = {
      [&](Sequence& sequence) { EXPECT_FALSE(StartAppend(sequence, invalid_tensors).Wait().ok()); },
      [&](Sequence& sequence) {
        EXPECT_FALSE(RunPrefill(model_, {&sequence}, prompt, 0, {1}).ok());
      },
      [&](Sequence& sequence) {
        EXPECT_FALSE(RunPrefill(model_, {&sequence}, MakeConsecutiveValues(0, 600)).ok());
      },
      [&](Sequence& sequence) {
        server_->GetProcess()->should_drop_replies = true;
        EXPECT_FALSE(RunPrefill(model_, {&sequence}, prompt).ok());
        server_->GetProcess()->should_drop_replies = false;
      }};
  uint32_t first_id = 0;
  for (const auto& fail_step : failures) {
    for (const bool uses_fork : {false, true}) {
      const Prefix prefix = MakePrefix(++first_id);
      Sequence sequence = ValueOrDie(model_.OpenSequence(prefix));
      fail_step(sequence);
      if (uses_fork) sequence = ValueOrDie(sequence.Fork());
      ValueOrDie(RunPrefill(model_, {&sequence}, other_prompt));
      EXPECT_EQ(ValueOrDie(model_.MatchPrefix(prefix)), 0) << "case " << first_id;

      // Truncation drops the token IDs, so IDs that are registered afterwards are cached.
      ValueOrDie(sequence.Truncate(0));
      ValueOrDie(sequence.ExtendTokens(prefix.ids));
      ValueOrDie(RunPrefill(model_, {&sequence}, prompt));
      EXPECT_EQ(ValueOrDie(model_.MatchPrefix(prefix)), 2 * kPageTokens) << "case " << first_id;
    }
  }
}

TEST_P(RecoveryTest, RetriedStepIsCached) {
  const std::vector<float> prompt = MakeConsecutiveValues(0, 2 * kPageTokens);
  Sequence sequence = ValueOrDie(model_.OpenSequence(MakePrefix(0)));
  Sequence reservation = ValueOrDie(model_.OpenSequence());
  ValueOrDie(reservation.Reserve(kPoolTokens));
  for (int attempt = 0; attempt < 2; ++attempt)
    EXPECT_TRUE(FailsWith(RunPrefill(model_, {&sequence}, prompt), kResourceExhausted));
  ValueOrDie(reservation.Release());
  ValueOrDie(RunPrefill(model_, {&sequence}, prompt));
  EXPECT_EQ(ValueOrDie(model_.MatchPrefix(MakePrefix(0))), 2 * kPageTokens);
}

TEST_P(RecoveryTest, ReleaseRollsBackStepWithLostReply) {
  Sequence sequence = ValueOrDie(model_.OpenSequence(MakePrefix(0)));
  server_->GetProcess()->should_drop_replies = true;
  EXPECT_FALSE(RunPrefill(model_, {&sequence}, MakeConsecutiveValues(0, 2 * kPageTokens)).ok());
  sequence.ReleaseInBackground();
  EXPECT_EQ(ValueOrDie(model_.MatchPrefix(MakePrefix(0))), 0);
}

TEST_P(RecoveryTest, DestroyingClientReleasesItsPins) {
  Sequence sequence = ValueOrDie(model_.OpenSequence(MakePrefix(0)));
  ValueOrDie(RunPrefill(model_, {&sequence}, MakeConsecutiveValues(0, 2 * kPageTokens)));
  ValueOrDie(sequence.Release());
  {
    const Model model = ValueOrDie(Connect().GetModel("mean"));
    EXPECT_EQ(ValueOrDie(model.PinPrefix(MakePrefix(0))), 2 * kPageTokens);
    EXPECT_EQ(ValueOrDie(client_.GetInfo()).used_pages, 2);
  }
  EXPECT_EQ(ValueOrDie(server_->GetInfo()).used_pages, 0);
}

}  // namespace
}  // namespace attnd::test
