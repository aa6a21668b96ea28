// Tests a cluster client over in-process engines: placement, sharding, draining and server
// failures.
#include <future>
#include <map>
#include <thread>

#include "client/cpp/cancellation.h"
#include "tests/support/differential_tester.h"
#include "tests/support/mean_model.h"
#include "tests/support/wrapped_backend.h"
#include "tests/support/wrapped_engine.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;
using testing::UnorderedElementsAre;

// Three engines, with the addresses "a", "b" and "c". If the pool is larger than the default, their
// page sizes differ: 16, 32 and 64 tokens.
struct TestCluster {
  explicit TestCluster(int64_t pool_bytes = kPoolBytes) {
    int64_t page_tokens = 8;
    for (const char* name : {"a", "b", "c"}) {
      const int64_t server_page_tokens = pool_bytes > kPoolBytes ? page_tokens *= 2 : kPageTokens;
      auto backend = BackendChoice{"cpu"}.CreateBackend(
          {.pool_bytes = pool_bytes, .page_tokens = server_page_tokens, .thread_count = 1});
      FillWithNan(*backend, 0, pool_bytes);
      engines[name] = std::make_shared<WrappedEngine>(std::move(backend));
      engines[name]->chunk_bytes = 20 << 10;
    }
  }

  Client Connect(int64_t split = 0) const {
    return ValueOrDie(Client::OverAll(
        {[] { return std::vector<std::string>{"a", "b", "c"}; },
         [engines = engines](const std::string& name, bool) { return engines.at(name); }},
        split));
  }
  ServerInfo GetServerInfo(const std::string& name) const {
    return ValueOrDie(engines.at(name)->engine.GetInfo());
  }

  std::map<std::string, std::shared_ptr<WrappedEngine>> engines;
};

Client ConnectSingleServer() {
  return ValueOrDie(
      Client::Over(std::make_shared<Engine>(MakeSmallBackend({"cpu"}, 8 << 20), EngineOptions())));
}

TEST(ClusterTest, RandomCallsMatchSingleServer) {
  for (int seed = 0; seed < GetSeedCount(30) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const TestCluster cluster(8 << 20);
    const Client client = cluster.Connect(DrawChoice(random, {0, 16, 25, 64, 100}));
    const auto drain = [&](const Sequence& sequence) {
      const std::string address = ValueOrDie(client.ServersOf(sequence)).back();
      ValueOrDie(client.Drain(address));
      EXPECT_EQ(cluster.GetServerInfo(address).sequences, 0);
      ValueOrDie(client.Undrain(address));
    };
    DifferentialTester(client, ConnectSingleServer(), DifferentialTester::MakeRandomModel(random),
                       random, {.perturb_sequence = drain})
        .RunRandomCalls(120);
    EXPECT_EQ(ValueOrDie(client.GetInfo()).sequences, 0);
    EXPECT_EQ(ValueOrDie(client.GetInfo()).used_pages, 0);
  }
}

TEST(ClusterTest, LongSequenceIsShardedAndOversizedAppendIsRolledBack) {
  const TestCluster cluster;
  const Client client = cluster.Connect(128);
  const Model model = ValueOrDie(client.CreateModel(MakeMeanModel()));
  EXPECT_EQ(ValueOrDie(model.FreeTokens()), 3 * kPoolTokens);
  Sequence sequence = ValueOrDie(model.OpenSequence());
  EXPECT_THAT(
      std::vector{
          ValueOrDie(RunPrefill(model, {&sequence}, MakeConsecutiveValues(0, 1400))).back()},
      ElementsNear({699.5}, 1e-5));
  EXPECT_EQ(ValueOrDie(client.ServersOf(sequence)).size(), 11);

  const int64_t used_pages_before = ValueOrDie(client.GetInfo()).used_pages;
  const auto oversized_append = RunPrefill(model, {&sequence}, MakeConsecutiveValues(0, 200));
  EXPECT_THAT(GetErrorReasons(oversized_append.status()), testing::Each(Reason::kCacheFull));
  EXPECT_TRUE(FailsWith(oversized_append, kResourceExhausted));
  EXPECT_EQ(ValueOrDie(client.GetInfo()).used_pages, used_pages_before);
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&sequence}, {1400})), ElementsNear({700}, 1e-5));
}

TEST(ClusterTest, ReserveAllocatesAcrossServers) {
  const TestCluster cluster;
  const Client client = cluster.Connect(256);
  const Model model = ValueOrDie(client.CreateModel(MakeMeanModel()));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  EXPECT_TRUE(FailsWith(sequence.Reserve(3 * kPoolTokens + 1), kResourceExhausted));
  EXPECT_EQ(ValueOrDie(model.FreeTokens()), 3 * kPoolTokens);
  ValueOrDie(sequence.Reserve(3 * kPoolTokens));
  EXPECT_EQ(ValueOrDie(model.FreeTokens()), 0);
  EXPECT_THAT(std::vector{ValueOrDie(RunPrefill(model, {&sequence},
                                                MakeConsecutiveValues(0, 3 * kPoolTokens)))
                              .back()},
              ElementsNear({767.5}, 1e-5));
}

TEST(ClusterTest, PlacementPrefersCachedPrefixUntilServerIsOverloaded) {
  const TestCluster cluster;
  const Client client = cluster.Connect();
  ModelSpec spec = MakeMeanModel();
  spec.fingerprint = "weights";
  const Model model = ValueOrDie(client.CreateModel(spec));
  const auto get_server_address = [&](const Sequence& sequence) {
    return ValueOrDie(client.ServersOf(sequence)).at(0);
  };
  std::vector<Sequence> sequences;
  sequences.reserve(40);
  for (int index = 0; index < 3; ++index)
    sequences.push_back(ValueOrDie(model.OpenSequence({std::vector<uint32_t>(33, index)})));
  EXPECT_THAT((std::vector{get_server_address(sequences[0]), get_server_address(sequences[1]),
                           get_server_address(sequences[2])}),
              UnorderedElementsAre("a", "b", "c"));

  ValueOrDie(RunPrefill(model, {&sequences[1]}, MakeConsecutiveValues(0, 32)));
  const Prefix prefix{std::vector<uint32_t>(33, 1)};
  EXPECT_EQ(ValueOrDie(model.MatchPrefix(prefix)), 32);
  sequences.push_back(ValueOrDie(model.OpenSequence(prefix)));
  EXPECT_EQ(get_server_address(sequences.back()), get_server_address(sequences[1]));
  EXPECT_EQ(ValueOrDie(sequences.back().Length(0)), 32);
  for (int index = 0; index < 30; ++index)
    sequences.push_back(ValueOrDie(model.OpenSequence(prefix)));
  for (const char* name : {"a", "b", "c"})
    EXPECT_GT(cluster.GetServerInfo(name).sequences, 3) << name;
}

TEST(ClusterTest, ServerLossFailsOnlySequencesWithShardsOnIt) {
  const TestCluster cluster;
  const Client client = cluster.Connect(64);
  const Model model = ValueOrDie(client.CreateModel(MakeMeanModel()));
  Sequence unsharded = ValueOrDie(model.OpenSequence());
  ValueOrDie(RunPrefill(model, {&unsharded}, {1, 2}));
  Sequence sharded = ValueOrDie(model.OpenSequence());
  ValueOrDie(RunPrefill(model, {&sharded}, MakeConsecutiveValues(0, 190)));
  const std::string lost_address = ValueOrDie(client.ServersOf(sharded))[0];
  ASSERT_NE(lost_address, ValueOrDie(client.ServersOf(unsharded))[0]);

  cluster.engines.at(lost_address)->is_down = true;
  const auto during_outage = RunPrefill(model, {&unsharded, &sharded}, {1000, 1000});
  EXPECT_TRUE(FailsWith(during_outage, kUnavailable, "retry"));
  EXPECT_THAT(FaultsOf(during_outage.status()), ElementsAre(Fault{1, Reason::kServerLost}));

  // The server comes back without its sequences.
  Engine& engine = cluster.engines.at(lost_address)->engine;
  for (const SequenceSummary& summary : ValueOrDie(engine.ListSequences({}, {})))
    ValueOrDie(engine.RemoveSequences({summary.id}, {}));
  cluster.engines.at(lost_address)->is_down = false;
  const auto after_loss = RunPrefill(model, {&unsharded, &sharded}, {1000, 1000});
  EXPECT_TRUE(FailsWith(after_loss, kDataLoss, "prefill again"));
  EXPECT_THAT(FaultsOf(after_loss.status()), ElementsAre(Fault{1, Reason::kServerLost}));
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&unsharded}, {3})), ElementsNear({2}));
  EXPECT_EQ(ValueOrDie(client.GetInfo()).sequences, 1);

  Sequence replacement = ValueOrDie(model.OpenSequence());
  EXPECT_THAT(
      std::vector{
          ValueOrDie(RunPrefill(model, {&replacement}, MakeConsecutiveValues(0, 191))).back()},
      ElementsNear({95}));
  EXPECT_TRUE(FailsWith(RunPrefill(model, {&sharded}, {1}), kDataLoss, "prefill again"));
  EXPECT_TRUE(FailsWith(sharded.Fork(), kDataLoss, "prefill again"));
  EXPECT_TRUE(FailsWith(sharded.Truncate(1), kDataLoss, "prefill again"));
}

TEST(ClusterTest, OutageLongerThanLeaseIsDataLossButReleasesNothing) {
  TestCluster cluster;
  for (auto& [name, server] : cluster.engines) {
    server = std::make_shared<WrappedEngine>(
        MakeSmallBackend(), EngineOptions{.lease = std::chrono::milliseconds(20),
                                          .now = [] { return Clock::time_point(); }});
  }
  const Client client = cluster.Connect(16);
  const Model model = ValueOrDie(client.CreateModel(MakeMeanModel()));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  ValueOrDie(RunPrefill(model, {&sequence}, MakeConsecutiveValues(0, 40)));
  WrappedEngine& server = *cluster.engines.at(ValueOrDie(client.ServersOf(sequence))[1]);
  // The second outage is timed from its own start.
  for (const int length : {40, 41}) {
    server.is_down = true;
    EXPECT_TRUE(FailsWith(RunPrefill(model, {&sequence}, {1000}), kUnavailable));
    std::this_thread::sleep_for(std::chrono::milliseconds(25));
    EXPECT_TRUE(FailsWith(RunPrefill(model, {&sequence}, {1000}), kDataLoss, "prefill again"));
    server.is_down = false;
    EXPECT_THAT(ValueOrDie(RunPrefill(model, {&sequence}, MakeConsecutiveValues(length, 1))),
                ElementsNear({static_cast<float>(length) / 2}));
  }
}

TEST(ClusterTest, StatelessCallsSkipDrainedAndUnresponsiveServers) {
  struct CountingServer final : WrappedEngine {
    CountingServer() : WrappedEngine(MakeSmallBackend()) {}
    absl::StatusOr<ServerInfo> GetInfo() override {
      if (is_unresponsive) return absl::DeadlineExceededError("no reply");
      return WrappedEngine::GetInfo();
    }
    absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override {
      ++call_count;
      if (!is_unresponsive) return WrappedEngine::RunAttention(args);
      return WaitCancellably([](TimePoint deadline) {
        std::this_thread::sleep_until(deadline);
        return false;
      });
    }
    std::atomic<bool> is_unresponsive = false;
    int call_count = 0;
  };
  const auto drained = std::make_shared<CountingServer>();
  const auto unresponsive = std::make_shared<CountingServer>();
  TestCluster cluster;
  cluster.engines["a"] = drained;
  cluster.engines["b"] = unresponsive;
  const Client client = cluster.Connect();
  const auto run_calls = [&] {
    for (int call = 0; call < 6; ++call) {
      MeanTensors tensors({7});
      ValueOrDie(client.Attention(
          {{tensors.zeros}, {tensors.zeros}, {tensors.v}, {tensors.out.mutable_view()}}));
      EXPECT_THAT(GetRowValues(tensors.out), ElementsNear({7}));
    }
  };
  ValueOrDie(client.Drain("a"));
  unresponsive->is_unresponsive = true;
  run_calls();
  EXPECT_EQ(drained->call_count, 0);
  EXPECT_EQ(unresponsive->call_count, 1);

  unresponsive->is_unresponsive = false;
  while (ValueOrDie(client.Servers()).size() < 3)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  run_calls();
  EXPECT_EQ(unresponsive->call_count, 4);
}

TEST(ClusterTest, ShardedSequenceFreesPagesOutsideWindow) {
  constexpr int64_t kWindow = 40;
  constexpr int64_t kPassTokens = 10;
  // The second size leaves a partly filled page at the end of each shard.
  for (const int64_t split : {32, 50}) {
    const TestCluster cluster;
    const Client client = cluster.Connect(split);
    const Model model = ValueOrDie(client.CreateModel(MakeMeanModel({MakeMeanLayer(kWindow)})));
    Sequence sequence = ValueOrDie(model.OpenSequence());
    const auto run_forward_pass = [&](Sequence& target, int64_t first_token) {
      const float mean =
          ValueOrDie(RunPrefill(model, {&target}, MakeConsecutiveValues(first_token, kPassTokens)))
              .back();
      const int64_t end = first_token + kPassTokens;
      EXPECT_NEAR(mean, static_cast<double>(Max(0, end - kWindow) + end - 1) / 2, 0.05);
    };
    // The three servers could not hold this many tokens without freeing pages.
    constexpr int64_t kLength = 2000;
    for (int64_t position = 0; position < kLength; position += kPassTokens) {
      run_forward_pass(sequence, position);
      ASSERT_LE(ValueOrDie(client.GetInfo()).used_pages, 12) << "at position " << position;
    }
    const int64_t min_length = ValueOrDie(sequence.MinTruncate());
    ASSERT_LE(min_length, kLength - kPassTokens);
    Sequence fork = ValueOrDie(sequence.Fork());
    for (const int64_t length : {int64_t{0}, split + 1, min_length - 1}) {
      EXPECT_THAT(GetErrorReasons(fork.Truncate(length)), ElementsAre(Reason::kRecycled)) << length;
    }
    ValueOrDie(fork.Truncate(min_length));
    run_forward_pass(fork, min_length);
    ValueOrDie(client.Drain(ValueOrDie(client.ServersOf(sequence))[0]));
    run_forward_pass(sequence, kLength);
  }
}

TEST(ClusterTest, LostReplyFromReachableServerKeepsSequence) {
  const TestCluster cluster;
  const Model model = ValueOrDie(cluster.Connect(16).CreateModel(MakeMeanModel()));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  ValueOrDie(RunPrefill(model, {&sequence}, MakeConsecutiveValues(0, 10)));
  for (const auto& [name, server] : cluster.engines) {
    server->should_drop_replies = true;
    EXPECT_TRUE(
        FailsWith(RunPrefill(model, {&sequence}, MakeConsecutiveValues(1000, 38)), kUnavailable));
    server->should_drop_replies = false;
  }
  EXPECT_THAT(
      std::vector{ValueOrDie(RunPrefill(model, {&sequence}, MakeConsecutiveValues(10, 31))).back()},
      ElementsNear({20}));
}

TEST(ClusterTest, ExtendTokensWithLostReplyRegistersIdsOnce) {
  struct LossyServer final : WrappedEngine {
    LossyServer() : WrappedEngine(MakeSmallBackend()) {}
    absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
      auto result = WrappedEngine::RunSequenceCall(call);
      return should_drop_replies ? absl::UnavailableError("the reply was lost") : result;
    }
  };
  TestCluster cluster;
  for (auto& [name, server] : cluster.engines) server = std::make_shared<LossyServer>();
  ModelSpec spec = MakeMeanModel();
  spec.fingerprint = "weights";
  const Model model = ValueOrDie(cluster.Connect().CreateModel(spec));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  for (const auto& [name, server] : cluster.engines) server->should_drop_replies = true;
  EXPECT_TRUE(FailsWith(sequence.ExtendTokens({7, 7}), kUnavailable));
  for (const auto& [name, server] : cluster.engines) server->should_drop_replies = false;
  EXPECT_EQ(ValueOrDie(sequence.NamedTokens()), 2);
  // The same IDs at the next position are a new call, and not a retry.
  ValueOrDie(sequence.ExtendTokens({7, 7}));
  EXPECT_EQ(ValueOrDie(sequence.NamedTokens()), 4);
}

TEST(ClusterTest, ModelIsCreatedOnServerThatJoinsLater) {
  const TestCluster cluster;
  for (const char* name : {"b", "c"}) cluster.engines.at(name)->is_down = true;
  const Client client = cluster.Connect();
  const Model model = ValueOrDie(client.CreateModel(MakeMeanModel()));
  EXPECT_THAT(ValueOrDie(client.Servers()), ElementsAre("a"));
  cluster.engines.at("a")->is_down = true;
  EXPECT_TRUE(FailsWith(model.OpenSequence(), kUnavailable, "no server can be used"));
  cluster.engines.at("b")->is_down = false;
  Sequence sequence = ValueOrDie(model.OpenSequence());
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&sequence}, {1, 3})), ElementsNear({1, 2}));
}

TEST(ClusterTest, PlacementSkipsServerWithLostDevice) {
  struct LostDeviceBackend final : WrappedBackend {
    LostDeviceBackend() : WrappedBackend(MakeSmallBackend({"cpu"}, 4 * kPoolBytes)) {}
    absl::Status health() const override { return absl::DataLossError("the device is lost"); }
  };
  TestCluster cluster;
  cluster.engines["a"] = std::make_shared<WrappedEngine>(std::make_unique<LostDeviceBackend>());
  const Client client = cluster.Connect(16);
  const Model model = ValueOrDie(client.CreateModel(MakeMeanModel()));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  ValueOrDie(RunPrefill(model, {&sequence}, MakeConsecutiveValues(0, 32)));
  EXPECT_THAT(ValueOrDie(client.ServersOf(sequence)), UnorderedElementsAre("b", "c"));
}

TEST(ClusterTest, UnlistedServerKeepsSequencesButGetsNoNewOnes) {
  const TestCluster cluster;
  std::atomic<const char*> listed_address = "a";
  const Client client = ValueOrDie(
      Client::OverAll({[&] { return std::vector<std::string>{listed_address.load()}; },
                       [&](const std::string& name, bool) { return cluster.engines.at(name); }}));
  const Model model = ValueOrDie(client.CreateModel(MakeMeanModel()));
  Sequence old_sequence = ValueOrDie(model.OpenSequence());
  listed_address = "b";
  while (ValueOrDie(client.Servers())[0] != "b")
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_THAT(ValueOrDie(client.ServersOf(ValueOrDie(model.OpenSequence()))), ElementsAre("b"));
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&old_sequence}, {1, 3})), ElementsNear({1, 2}));
  ValueOrDie(client.Drain("a"));
  EXPECT_THAT(ValueOrDie(client.ServersOf(old_sequence)), ElementsAre("b"));
}

TEST(ClusterTest, AdoptAndCopyRequireUnshardedSequence) {
  const TestCluster cluster;
  const Model unsharded_model = ValueOrDie(cluster.Connect().CreateModel(MakeMeanModel()));
  const Model sharding_model = ValueOrDie(cluster.Connect(16).CreateModel(MakeMeanModel()));
  std::string handle;
  {
    Sequence unsharded = ValueOrDie(unsharded_model.OpenSequence());
    ValueOrDie(RunPrefill(unsharded_model, {&unsharded}, {1, 2}));
    handle = unsharded.Detach();
  }
  Sequence adopted = ValueOrDie(sharding_model.Adopt(handle));
  EXPECT_THAT(
      std::vector{
          ValueOrDie(RunPrefill(sharding_model, {&adopted}, MakeConsecutiveValues(3, 38))).back()},
      ElementsNear({20.5}));
  Sequence readopted = ValueOrDie(unsharded_model.Adopt(handle));
  EXPECT_EQ(ValueOrDie(readopted.Length(0)), 40);

  Sequence sharded = ValueOrDie(sharding_model.OpenSequence());
  ValueOrDie(RunPrefill(sharding_model, {&sharded}, MakeConsecutiveValues(0, 40)));
  EXPECT_TRUE(FailsWith(unsharded_model.Adopt(sharded.handle()), kNotFound));
  EXPECT_TRUE(FailsWith(unsharded_model.CopySequence(sharded), kFailedPrecondition, "3 shards"));
}

TEST(ClusterTest, DrainWaitsForForwardPass) {
  const TestCluster cluster;
  const Client client = cluster.Connect();
  const Model model =
      ValueOrDie(client.CreateModel(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer()})));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  const std::string address = ValueOrDie(client.ServersOf(sequence))[0];
  ValueOrDie(RunPrefill(model, {&sequence}, {1, 2}, 0));
  EXPECT_TRUE(FailsWith(client.Drain(address, std::chrono::milliseconds(5)), kFailedPrecondition,
                        "middle of a forward pass"));
  auto drain_result = std::async([&] { return client.Drain(address); });
  ValueOrDie(RunPrefill(model, {&sequence}, {5, 6}, 1));
  ValueOrDie(drain_result.get());
  cluster.engines.at(address)->is_down = true;
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&sequence}, {3}, 0)), ElementsNear({2}));
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&sequence}, {7}, 1)), ElementsNear({6}));
  EXPECT_TRUE(FailsWith(client.Drain("d"), kNotFound, "not the address"));
  EXPECT_TRUE(FailsWith(ConnectSingleServer().Drain("a"), kFailedPrecondition, "one server"));
}

TEST(ClusterTest, SpanAcrossShardBoundaryInLaterLayerIsRejected) {
  const TestCluster cluster;
  const Model model = ValueOrDie(
      cluster.Connect(16).CreateModel(MakeMeanModel({MakeMeanLayer(), MakeMeanLayer()})));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  ValueOrDie(RunPrefill(model, {&sequence}, MakeConsecutiveValues(0, 30)));
  MeanTensors tensors(MakeConsecutiveValues(0, 30));
  EXPECT_TRUE(FailsWith(model.Run({Phase::kPrefill,
                                   1,
                                   {&sequence},
                                   {},
                                   tensors.zeros,
                                   tensors.zeros,
                                   tensors.v,
                                   {tensors.out.mutable_view()},
                                   {{.spans = {{10, 20}}}}}),
                        kInvalidArgument, "crosses a shard boundary"));
  EXPECT_EQ(ValueOrDie(sequence.Length(1)), 0);
}

}  // namespace
}  // namespace attnd::test
