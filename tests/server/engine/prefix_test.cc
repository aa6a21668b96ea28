// Tests the prefix cache, mostly with seeded random operations. A token's V is a hash of everything
// that a real model's V would depend on, and each output is a mean of V. A page that was reused
// from a different context therefore changes the output.
#include <numeric>

#include "absl/hash/hash.h"
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

using TokenIds = std::vector<uint32_t>;

constexpr int64_t kLayerWindows[] = {kMaxSequenceTokens, 20, kMaxSequenceTokens};
constexpr int64_t kLayerCount = std::size(kLayerWindows);
// An image is a bidirectional span of kImageTokenCount tokens. All but its last have kImageTokenId.
constexpr uint32_t kImageTokenId = 9;
constexpr int64_t kImageTokenCount = 21;

// Runs random operations for two tenants on one engine, and tracks each sequence's expected state.
class RandomPrefixTester {
 public:
  explicit RandomPrefixTester(int seed) : random_(seed) {
    for (int tenant = 0; tenant < 2; ++tenant) CreateModel(tenant);
  }

  void RunRandomOperation() {
    const int64_t choice = live_sequences_.empty() ? 0 : DrawInteger(random_, 0, 29);
    if (choice <= 6) return OpenSequence();
    const auto sequence =
        live_sequences_.begin() + DrawInteger(random_, 0, std::ssize(live_sequences_) - 1);
    if (choice <= 11 || live_sequences_.size() > 5) return ReleaseSequence(sequence);
    if (choice <= 14) return TruncateRandomly(*sequence);
    if (choice == 15) return ForkSequence(*sequence);
    if (choice == 16) return ReplacePin(*sequence);
    if (choice == 17) return OverwriteLastPassAndRelease(sequence);
    if (choice == 18 && DrawInteger(random_, 0, 9) == 0) return ChangeWeights(sequence->tenant);
    if (choice <= 21) return RegisterTokenIds(*sequence);
    AppendRandomSegment(sequence->ids, sequence->spans);
    RunForwardPass(*sequence);
  }

  // Runs a query on every layer of every sequence, and compares its output with the expected mean.
  void CheckOutputs() {
    for (const TrackedSequence& sequence : live_sequences_) {
      for (int64_t layer = 0; layer < kLayerCount && !sequence.values.empty(); ++layer) {
        MeanTensors tensors({0});
        Step step = tensors.ToStep(
            {{sequence.handle, std::ssize(sequence.values), sequence.version, 1, 1}}, layer);
        step.k = step.v = std::nullopt;
        const absl::Status status = RunStepAsOwner(step, sequence).status();
        // After a truncation, the window is guaranteed for the next token but not for the last one.
        if (GetErrorReasons(status) == std::vector{Reason::kRecycled}) continue;
        ValueOrDie(status);
        const auto attended_values =
            std::span(sequence.values).last(Min(kLayerWindows[layer], std::ssize(sequence.values)));
        ASSERT_NEAR(GetRowValues(tensors.out)[0],
                    std::reduce(attended_values.begin(), attended_values.end(), 0.0) /
                        std::ssize(attended_values),
                    2e-3);
      }
    }
  }

  PrefixCacheInfo ReleaseAllAndCheckForLeaks() {
    const PrefixCacheInfo totals = ValueOrDie(engine_.GetInfo()).prefixes;
    for (int tenant = 0; tenant < 2; ++tenant) ChangeWeights(tenant);
    const ServerInfo info = ValueOrDie(engine_.GetInfo());
    EXPECT_EQ(info.free_bytes, info.cache_bytes);
    EXPECT_EQ(info.prefixes.idle_bytes, 0);
    return totals;
  }

  int64_t cancellation_count = 0;
  int64_t rejection_count = 0;

 private:
  // The state that one of the engine's sequences is expected to have.
  struct TrackedSequence {
    int tenant;
    std::string salt;
    TokenIds ids;
    std::vector<Range> spans;
    std::string handle;
    uint64_t version = 1;
    int64_t registered_id_count = 0;  // The number of leading `ids` that the engine has received.
    std::vector<float> values;        // The V value of each token that all layers have stored.
    int64_t pass_begin = 0;           // The first position of the last forward pass.
  };
  struct PinnedPrefix {
    int tenant;
    Prefix prefix;
  };
  using SequenceIterator = std::vector<TrackedSequence>::iterator;

  static CallContext MakeTenantContext(int tenant) { return {.tenant = std::to_string(tenant)}; }

  // Runs `call` as the tenant of `sequence`, and returns its first result if it has any.
  absl::StatusOr<SequenceInfo> CallAsOwner(const TrackedSequence& sequence,
                                           const SequenceCall& call) {
    const auto infos = engine_.Call(call, MakeTenantContext(sequence.tenant));
    if (!infos.ok()) return infos.status();
    return infos->empty() ? SequenceInfo() : infos->front();
  }

  absl::StatusOr<StepReport> RunStepAsOwner(const Step& step, const TrackedSequence& sequence,
                                            bool should_cancel = false) {
    CallContext context = MakeTenantContext(sequence.tenant);
    context.is_cancelled = [should_cancel] { return should_cancel; };
    return engine_.RunStep(step, context, [&](Shape) { return step.output; });
  }

  void CreateModel(int tenant) {
    ModelSpec spec =
        MakeMeanModel({MakeMeanLayer(), MakeMeanLayer(kLayerWindows[1]), MakeMeanLayer()}, 10);
    spec.fingerprint = std::to_string(++weight_versions_[tenant]);
    ValueOrDie(
        engine_.Call(ModelCall{ModelCall::Operation::kCreate, {spec}}, MakeTenantContext(tenant)));
  }

  // Releases the tenant's sequences, and replaces its model with one that has a new fingerprint.
  void ChangeWeights(int tenant) {
    for (const TrackedSequence& sequence : live_sequences_) {
      if (sequence.tenant == tenant)
        ValueOrDie(CallAsOwner(sequence, ReleaseCall{{sequence.handle}}));
    }
    std::erase_if(live_sequences_,
                  [&](const TrackedSequence& sequence) { return sequence.tenant == tenant; });
    ValueOrDie(
        engine_.Call(ModelCall{.operation = ModelCall::Operation::kDelete, .names = {"mean"}},
                     MakeTenantContext(tenant)));
    CreateModel(tenant);
  }

  // Appends an image or 13 text tokens. There are only four distinct segments, so that prompts
  // often have a common prefix.
  void AppendRandomSegment(TokenIds& ids, std::vector<Range>& spans) {
    const bool is_image = DrawInteger(random_, 0, 2) == 0;
    if (is_image) spans.push_back({std::ssize(ids), std::ssize(ids) + kImageTokenCount});
    ids.insert(ids.end(), is_image ? kImageTokenCount - 1 : 12, is_image ? kImageTokenId : 0);
    ids.push_back(DrawInteger(random_, 0, 4) == 0 ? 1 : 2);
  }

  // Returns the V values at `positions`. A token in a span depends on the IDs up to the span's end.
  std::vector<float> ComputeValues(const TrackedSequence& sequence, Range positions) const {
    std::vector<float> values;
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      int64_t end = position + 1;
      for (const Range& span : sequence.spans) {
        if (span.begin <= position && position < span.end) end = span.end;
      }
      const TokenIds visible_ids(sequence.ids.begin(), sequence.ids.begin() + end);
      values.push_back(
          static_cast<float>(absl::HashOf(sequence.tenant, weight_versions_[sequence.tenant],
                                          sequence.salt, visible_ids, position) %
                             1000));
    }
    return values;
  }

  void OpenSequence() {
    TrackedSequence sequence{static_cast<int>(DrawInteger(random_, 0, 5) / 5),
                             DrawInteger(random_, 0, 5) == 0 ? "salt" : ""};
    for (int64_t segment_count = DrawInteger(random_, 0, 5); segment_count > 0; --segment_count)
      AppendRandomSegment(sequence.ids, sequence.spans);
    const Prefix prefix{sequence.ids, sequence.salt};
    const int64_t matched_length =
        ValueOrDie(engine_.Call(PrefixCall{PrefixCall::Operation::kMatch, "mean", prefix},
                                MakeTenantContext(sequence.tenant)));
    const SequenceInfo info =
        ValueOrDie(CallAsOwner(sequence, OpenCall{.model = "mean", .count = 1, .prefix = prefix}));
    ASSERT_EQ(info.lengths, std::vector(kLayerCount, matched_length));
    ASSERT_LT(matched_length, Max(1, std::ssize(sequence.ids)));
    for (const Range& span : sequence.spans)
      ASSERT_FALSE(span.begin < matched_length && matched_length < span.end);
    sequence.handle = info.handle;
    sequence.registered_id_count = std::ssize(sequence.ids);
    sequence.values = ComputeValues(sequence, {0, matched_length});
    sequence.pass_begin = matched_length;
    RunForwardPass(live_sequences_.emplace_back(std::move(sequence)));
  }

  absl::Status AppendToLayer(const TrackedSequence& sequence, int64_t layer, int64_t first_position,
                             const std::vector<float>& values, bool should_cancel = false) {
    MeanTensors tensors(values);
    StepEntry entry{sequence.handle, first_position, sequence.version, std::ssize(values),
                    std::ssize(values)};
    for (const Range& span : sequence.spans) {
      if (span.begin >= first_position)
        entry.layout.spans.push_back({span.begin - first_position, span.end - first_position});
    }
    return RunStepAsOwner(tensors.ToStep({entry}, layer), sequence, should_cancel).status();
  }

  // Appends the tokens of `ids` that have no K and V yet, and sometimes cancels one layer's step.
  // If a step is cancelled or the cache is full, it truncates those tokens.
  void RunForwardPass(TrackedSequence& sequence) {
    const int64_t first_position = std::ssize(sequence.values);
    const std::vector<float> values =
        ComputeValues(sequence, {first_position, std::ssize(sequence.ids)});
    if (values.empty()) return;
    const int64_t cancelled_layer = DrawInteger(random_, 0, 6 * kLayerCount);
    for (int64_t layer = 0; layer < kLayerCount; ++layer) {
      const absl::Status status =
          AppendToLayer(sequence, layer, first_position, values, layer == cancelled_layer);
      if (status.ok()) continue;
      ASSERT_TRUE(absl::IsCancelled(status) || absl::IsResourceExhausted(status)) << status;
      ++(absl::IsCancelled(status) ? cancellation_count : rejection_count);
      return TruncateSequence(sequence, first_position);
    }
    sequence.pass_begin = first_position;
    sequence.values.insert(sequence.values.end(), values.begin(), values.end());
  }

  // Sends the token IDs from a random position on, so some may already be registered.
  void RegisterTokenIds(TrackedSequence& sequence) {
    const int64_t first_position = DrawInteger(random_, 0, sequence.registered_id_count);
    const ExtendCall::Entry entry{
        .sequence = sequence.handle,
        .version = sequence.version,
        .position = first_position,
        .ids = TokenIds(sequence.ids.begin() + first_position, sequence.ids.end())};
    ValueOrDie(CallAsOwner(sequence, ExtendCall{{entry}}));
    sequence.registered_id_count = std::ssize(sequence.ids);
  }

  void TruncateSequence(TrackedSequence& sequence, int64_t length) {
    const TruncateCall::Entry entry{
        .sequence = sequence.handle, .version = sequence.version, .length = length};
    const SequenceInfo info = ValueOrDie(CallAsOwner(sequence, TruncateCall{{entry}}));
    ++sequence.version;
    sequence.ids.resize(length);
    sequence.values.resize(length);
    sequence.pass_begin = length;
    sequence.registered_id_count = Min(sequence.registered_id_count, length);
    ASSERT_EQ(info.named_tokens, sequence.registered_id_count);
    std::erase_if(sequence.spans, [&](const Range& span) { return span.begin >= length; });
    if (!sequence.spans.empty()) sequence.spans.back().end = Min(sequence.spans.back().end, length);
  }

  // Truncates to a random length. If that splits a span, it appends the removed IDs again as causal
  // tokens, which gives the same IDs different K and V.
  void TruncateRandomly(TrackedSequence& sequence) {
    const int64_t min_length =
        ValueOrDie(CallAsOwner(sequence, GetCall{{sequence.handle}})).min_truncate;
    const int64_t length = DrawInteger(random_, min_length, std::ssize(sequence.values));
    const bool is_inside_span = std::ranges::any_of(sequence.spans, [&](const Range& span) {
      return span.begin < length && length < span.end;
    });
    const TokenIds original_ids = sequence.ids;
    TruncateSequence(sequence, length);
    if (!is_inside_span) return;
    sequence.ids = original_ids;
    RunForwardPass(sequence);
    RegisterTokenIds(sequence);
  }

  void ForkSequence(TrackedSequence& source) {
    source.pass_begin = std::ssize(source.values);
    TrackedSequence fork = source;
    fork.handle = ValueOrDie(CallAsOwner(source, ForkCall{{source.handle}})).handle;
    fork.version = 1;
    live_sequences_.push_back(std::move(fork));
  }

  void ReplacePin(const TrackedSequence& sequence) {
    if (pinned_)
      ValueOrDie(engine_.Call(PrefixCall{PrefixCall::Operation::kUnpin, "mean", pinned_->prefix},
                              MakeTenantContext(pinned_->tenant)));
    pinned_ = PinnedPrefix{sequence.tenant, {sequence.ids, sequence.salt}};
    ValueOrDie(engine_.Call(PrefixCall{PrefixCall::Operation::kPin, "mean", pinned_->prefix},
                            MakeTenantContext(sequence.tenant)));
  }

  // Rolls layers 0 and 1 back to the start of the last forward pass, whose pages may be cached. It
  // then writes wrong values to one of them, which must never be served from the prefix cache.
  void OverwriteLastPassAndRelease(SequenceIterator sequence) {
    const int64_t first_position = sequence->pass_begin;
    bool is_rolled_back = first_position < std::ssize(sequence->values);
    for (const int64_t layer : {0, 1}) {
      if (!is_rolled_back) break;
      const TruncateCall::Entry entry{.sequence = sequence->handle,
                                      .version = sequence->version,
                                      .length = first_position,
                                      .layer = layer};
      is_rolled_back = CallAsOwner(*sequence, TruncateCall{{entry}}).ok();
      if (is_rolled_back) ++sequence->version;
    }
    if (is_rolled_back)
      ValueOrDie(AppendToLayer(*sequence, DrawInteger(random_, 0, 1), first_position,
                               std::vector<float>(sequence->values.size() - first_position, 5000)));
    ReleaseSequence(sequence);
  }

  void ReleaseSequence(SequenceIterator sequence) {
    ValueOrDie(CallAsOwner(*sequence, ReleaseCall{{sequence->handle}}));
    live_sequences_.erase(sequence);
  }

  std::mt19937 random_;
  // The low cost splits a long step into micro-batches, between which it can be cancelled.
  Engine engine_{MakeSmallBackend({"cpu"}, 3 * kPoolBytes),
                 {.scheduler = {.micro_batch_cost = 1e5}}};
  int weight_versions_[2] = {};  // Indexed by tenant.
  std::vector<TrackedSequence> live_sequences_;
  std::optional<PinnedPrefix> pinned_;
};

TEST(Prefixes, RandomOperationsReuseOnlyMatchingPagesWithoutLeaks) {
  int64_t cancellation_count = 0;
  int64_t rejection_count = 0;
  for (int seed = 0; seed < GetSeedCount(12); ++seed) {
    SCOPED_TRACE(seed);
    RandomPrefixTester tester(seed);
    for (int operation = 0; operation < 2500; ++operation) {
      ASSERT_NO_FATAL_FAILURE(tester.RunRandomOperation());
      ASSERT_NO_FATAL_FAILURE(tester.CheckOutputs()) << "after operation " << operation;
    }
    const PrefixCacheInfo totals = tester.ReleaseAllAndCheckForLeaks();
    // Each seed must cover both cache hits and evictions.
    EXPECT_GT(totals.hit_tokens, 1000);
    EXPECT_GT(totals.evicted_bytes, 0);
    cancellation_count += tester.cancellation_count;
    rejection_count += tester.rejection_count;
  }
  EXPECT_GT(cancellation_count, 0);
  EXPECT_GT(rejection_count, 0);
}

TEST(Prefixes, HitCountsOnlyTokensSkippedByFirstStep) {
  ModelSpec spec = MakeMeanModel();
  spec.fingerprint = "weights";
  const MeanServer server(spec);
  const auto open_sequence = [&] {
    return ValueOrDie(server.model.OpenSequence({TokenIds(70, 1)}));
  };
  const auto count_hit_tokens = [&] {
    return ValueOrDie(server.client.GetInfo()).prefixes.hit_tokens;
  };
  Sequence publisher = open_sequence();
  ValueOrDie(RunPrefill(server.model, {&publisher}, MakeConsecutiveValues(0, 70)));

  Sequence unused = open_sequence();
  ASSERT_EQ(ValueOrDie(unused.Length(0)), 64);
  ValueOrDie(unused.Release());
  EXPECT_EQ(count_hit_tokens(), 0);

  Sequence truncated = open_sequence();
  ValueOrDie(truncated.Truncate(20));
  ValueOrDie(RunPrefill(server.model, {&truncated}, MakeConsecutiveValues(20, 50)));
  ValueOrDie(RunPrefill(server.model, {&truncated}, {70}));
  EXPECT_EQ(count_hit_tokens(), 20);

  Sequence source = open_sequence();
  Sequence fork = ValueOrDie(source.Fork());
  ValueOrDie(RunPrefill(server.model, {&source, &fork}, {64, 64}));
  const PrefixCacheInfo totals = ValueOrDie(server.client.GetInfo()).prefixes;
  EXPECT_EQ(totals.asked_tokens, 3 * 70);
  EXPECT_EQ(totals.hit_tokens, 20 + 64);
  EXPECT_EQ(totals.hit_bytes, (20 + 64) * kPoolBytes / kPoolTokens);
}

TEST(Prefixes, TokenIdsAreRejectedWithoutFingerprint) {
  const MeanServer server;
  const Prefix prefix{TokenIds(70, 1)};
  constexpr auto kExpectedCode = absl::StatusCode::kFailedPrecondition;
  EXPECT_TRUE(FailsWith(server.model.OpenSequence(prefix), kExpectedCode, "has no fingerprint"));
  EXPECT_TRUE(FailsWith(server.model.PinPrefix(prefix), kExpectedCode, "has no fingerprint"));
  EXPECT_TRUE(FailsWith(server.OpenSequence().ExtendTokens(prefix.ids), kExpectedCode,
                        "has no fingerprint"));
}

}  // namespace
}  // namespace attnd::test
