// Tests the leases of sequences and pinned prefixes, with a simulated clock.
#include <atomic>

#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;

// These tests use the default lease of 60 s.
class LeaseTest : public testing::Test {
 protected:
  static ModelSpec MakeCachingModel() {
    ModelSpec spec = MakeMeanModel();
    spec.fingerprint = "weights";
    return spec;
  }

  // Simulates a running server, which checks for expired leases several times per lease.
  void AdvanceSeconds(int second_count) {
    for (int elapsed = 0; elapsed < second_count; ++elapsed) {
      ++clock_seconds_;
      engine_.ExpireLeases();
    }
  }
  void CachePrefix() {
    Sequence sequence = ValueOrDie(server_.model.OpenSequence(prefix_));
    ValueOrDie(RunPrefill(server_.model, {&sequence}, MakeConsecutiveValues(0, 32)));
    ValueOrDie(sequence.Release());
  }
  int64_t RunPrefixOperation(PrefixCall::Operation operation, const std::string& holder) {
    return ValueOrDie(engine_.RunPrefixCall(PrefixCall{operation, "mean", prefix_, holder}));
  }
  // Opens a sequence directly on the engine, so that no client renews its lease.
  std::string OpenUnrenewedSequence() {
    return ValueOrDie(engine_.RunSequenceCall(OpenCall{.model = "mean", .count = 1}))[0].handle;
  }
  int64_t CountSequences() { return ValueOrDie(engine_.GetInfo()).sequences; }

  std::atomic<int> clock_seconds_ = 0;
  MeanServer server_{MakeCachingModel(), MakeSmallBackend(), {.now = [this] {
                       return Clock::time_point(std::chrono::seconds(clock_seconds_));
                     }}};
  Engine& engine_ = *server_.engine;
  const Prefix prefix_{std::vector<uint32_t>(32, 1)};
};

TEST_F(LeaseTest, OnlyUnusedSequencesExpire) {
  Sequence idle = server_.OpenSequence();
  Sequence active = server_.OpenSequence();
  const Sequence renewed = server_.OpenSequence();
  ValueOrDie(RunPrefill(server_.model, {&idle}, {1}));
  AdvanceSeconds(50);
  ValueOrDie(RunPrefill(server_.model, {&active}, {1}));
  ValueOrDie(engine_.RunSequenceCall(RenewCall{.sequences = {"unknown", renewed.handle()}}));
  AdvanceSeconds(10);
  EXPECT_EQ(CountSequences(), 3);
  AdvanceSeconds(1);
  EXPECT_EQ(CountSequences(), 2);
  EXPECT_EQ(server_.CountUsedPages(), 1);
  EXPECT_TRUE(FailsWith(RunPrefill(server_.model, {&idle}, {1}), kNotFound, "lease"));
}

TEST_F(LeaseTest, ServerPauseLeavesHalfOfLeaseForRenewal) {
  CachePrefix();
  RunPrefixOperation(PrefixCall::Operation::kPin, "holder");
  const std::string handle = OpenUnrenewedSequence();
  OpenUnrenewedSequence();
  // A client renews every 15 s, so the worst case is a pause just before a renewal.
  AdvanceSeconds(15);
  clock_seconds_ += 3600;
  engine_.ExpireLeases();
  AdvanceSeconds(30);
  EXPECT_EQ(CountSequences(), 2);
  ValueOrDie(engine_.RunSequenceCall(RenewCall{.sequences = {handle, "holder"}}));
  AdvanceSeconds(1);
  EXPECT_EQ(CountSequences(), 1);
  EXPECT_EQ(server_.CountUsedPages(), 2);
}

TEST_F(LeaseTest, PinLastsUntilItsLastHolderExpires) {
  CachePrefix();
  for (const char* holder : {"live", "dead", "unpinned", "released", ""})
    EXPECT_EQ(RunPrefixOperation(PrefixCall::Operation::kPin, holder), 32);
  EXPECT_EQ(RunPrefixOperation(PrefixCall::Operation::kUnpin, "unknown"), 0);
  EXPECT_EQ(RunPrefixOperation(PrefixCall::Operation::kUnpin, "unpinned"), 32);
  ValueOrDie(engine_.RunSequenceCall(ReleaseCall{.sequences = {"released"}}));
  AdvanceSeconds(50);
  ValueOrDie(engine_.RunSequenceCall(RenewCall{.sequences = {"live"}}));
  AdvanceSeconds(60);
  EXPECT_EQ(server_.CountUsedPages(), 2);
  // A renewal by another tenant has no effect.
  ValueOrDie(engine_.Call(RenewCall{.sequences = {"live"}}, {.tenant = "other"}));
  AdvanceSeconds(1);
  EXPECT_EQ(server_.CountUsedPages(), 0);
  EXPECT_EQ(ValueOrDie(engine_.GetUsage()).expired_pin_count, 1);
}

TEST_F(LeaseTest, ReleasingHolderUnpinsImmediately) {
  CachePrefix();
  RunPrefixOperation(PrefixCall::Operation::kPin, "holder");
  ValueOrDie(engine_.RunSequenceCall(ReleaseCall{.sequences = {"holder"}}));
  EXPECT_EQ(server_.CountUsedPages(), 0);
}

TEST_F(LeaseTest, OnlyOwningTenantListsAndRemovesPins) {
  CachePrefix();
  RunPrefixOperation(PrefixCall::Operation::kPin, "first");
  AdvanceSeconds(3);
  RunPrefixOperation(PrefixCall::Operation::kPin, "second");
  AdvanceSeconds(4);
  for (int count = 0; count < 8; ++count) OpenUnrenewedSequence();

  const std::vector<SequenceSummary> summaries = ValueOrDie(engine_.ListSequences({}, {}));
  ASSERT_EQ(summaries.size(), 9);
  EXPECT_TRUE(std::ranges::is_sorted(summaries, {}, &SequenceSummary::id));
  const auto pin = std::ranges::find(summaries, true, &SequenceSummary::is_pinned);
  ASSERT_NE(pin, summaries.end());
  EXPECT_EQ(pin->token_count, 32);
  EXPECT_EQ(pin->bytes, 32 * kPoolBytes / kPoolTokens);
  EXPECT_EQ(pin->idle_time, std::chrono::seconds(4));
  EXPECT_EQ(std::ssize(ValueOrDie(engine_.ListSequences({.after = pin->id}, {}))),
            summaries.end() - pin - 1);

  EXPECT_TRUE(ValueOrDie(engine_.ListSequences({}, {.tenant = "other"})).empty());
  EXPECT_TRUE(FailsWith(engine_.RemoveSequences({pin->id}, {.tenant = "other"}), kNotFound));
  EXPECT_TRUE(FailsWith(engine_.RemoveSequences({pin->id, pin->id.substr(1)}, {}), kNotFound));
  EXPECT_EQ(server_.CountUsedPages(), 2);
  ValueOrDie(engine_.RemoveSequences({pin->id}, {}));
  EXPECT_EQ(server_.CountUsedPages(), 0);
}

}  // namespace
}  // namespace attnd::test
