// Unit tests for the limits of the transport and of the process, and for address parsing.
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>

#include "common/cgroup.h"
#include "common/flags/byte_size.h"
#include "common/log_limiter.h"
#include "common/net/address.h"
#include "common/random_id.h"
#include "server/memory_plan.h"
#include "server/transport/grpc/call_slots.h"
#include "server/transport/request_memory.h"
#include "tests/support/matchers.h"

namespace attnd::test {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;
constexpr int64_t kGibibyte = int64_t{1} << 30;

class CallSlotsTest : public testing::Test {
 protected:
  static constexpr int64_t kCapacity = 16;

  // Returns how many of `count` new calls were admitted.
  int OpenCalls(const std::string& tenant, int call_count) {
    int admitted_count = 0;
    for (int call_index = 0; call_index < call_count; ++call_index) {
      calls_.emplace_back(slots_,
                          [this, index = calls_.size()] { evicted_indices_.push_back(index); });
      admitted_count += calls_.back().Acquire(tenant, kCapacity, now_).ok() ? 1 : 0;
    }
    return admitted_count;
  }

  CallSlots::Clock::time_point now_ = CallSlots::Clock::now();
  CallSlots slots_;
  std::deque<CallSlots::Slot> calls_;
  std::vector<size_t> evicted_indices_;  // Indices into `calls_`.
};

TEST_F(CallSlotsTest, TenantGetsThreeQuartersOfRemainingSlots) {
  EXPECT_EQ(OpenCalls("a", 20), 12);
  EXPECT_EQ(OpenCalls("b", 20), 3);
  EXPECT_EQ(OpenCalls("c", 20), 1);
  calls_.clear();
  EXPECT_EQ(OpenCalls("", 20), kCapacity);
}

TEST_F(CallSlotsTest, EvictsLongestIdleCallAndSkipsBusyCalls) {
  ASSERT_EQ(OpenCalls("", kCapacity), kCapacity);
  for (const int index : {9, 5, 2}) calls_[index].MarkIdle(now_);
  EXPECT_TRUE(calls_[9].MarkBusy());
  EXPECT_EQ(OpenCalls("", 1), 0);
  now_ += CallSlots::kMinIdleTime;
  EXPECT_EQ(OpenCalls("", 3), 2);
  EXPECT_THAT(evicted_indices_, testing::ElementsAre(5, 2));
  EXPECT_FALSE(calls_[5].MarkBusy());
}

TEST_F(CallSlotsTest, EvictsAcrossTenantsOnlyFromHeavierTenant) {
  ASSERT_EQ(OpenCalls("heavy", 12), 12);
  ASSERT_EQ(OpenCalls("light", 3), 3);
  calls_[12].MarkIdle(now_);
  now_ += CallSlots::kMinIdleTime;
  EXPECT_EQ(OpenCalls("heavy", 1), 0);
  EXPECT_TRUE(calls_[12].MarkBusy());
  calls_[0].MarkIdle(now_ - CallSlots::kMinIdleTime);
  EXPECT_EQ(OpenCalls("light", 1), 1);
  EXPECT_THAT(evicted_indices_, testing::ElementsAre(0));
}

TEST(RequestMemoryBudget, RejectsCallAboveSingleCallLimit) {
  RequestMemoryBudget budget(kMebibyte, 8 * kMebibyte);
  RequestMemoryBudget::Reservation reservation(budget, /*is_continuation=*/false);
  ValueOrDie(reservation.Add(8 * kMebibyte));
  EXPECT_TRUE(
      FailsWith(reservation.Add(1), absl::StatusCode::kResourceExhausted, "limit for one call"));
}

TEST(PlanMemory, KeepsDefaultsWhenTheyFit) {
  const MemoryPlan plan =
      ValueOrDie(PlanMemory({.available_bytes = 16 * kGibibyte, .cache_bytes = 8 * kGibibyte}));
  EXPECT_EQ(plan.limits.queue_bytes, kGibibyte);
  EXPECT_EQ(plan.limits.total_region_bytes, 2 * kGibibyte);
  // The terms are the cache, calls, gRPC's buffers, shared regions, shared-memory connections, the
  // program and the cache's metadata.
  EXPECT_EQ(plan.total_bytes, (8192 + 1536 + 1280 + 2048 + 1024 + 512 + 128) * kMebibyte);
}

TEST(PlanMemory, LowersOnlyAutomaticLimits) {
  MemoryPlanInput input{.available_bytes = 12 * kGibibyte, .cache_bytes = 8 * kGibibyte};
  EXPECT_EQ(ValueOrDie(PlanMemory(input)).limits.queue_bytes, kGibibyte / 2);
  input.requested.queue_bytes = kGibibyte;
  const MemoryPlan plan = ValueOrDie(PlanMemory(input));
  EXPECT_EQ(plan.limits.queue_bytes, kGibibyte);
  EXPECT_EQ(plan.limits.total_region_bytes, kGibibyte / 2);
  EXPECT_LE(plan.total_bytes, input.available_bytes);
  input.requested.total_region_bytes = kGibibyte;
  EXPECT_TRUE(FailsWith(PlanMemory(input), absl::StatusCode::kInvalidArgument, "only 12288MiB"));
}

TEST(PlanMemory, RejectsCacheThatLeavesNoCallMemory) {
  MemoryPlanInput input{.available_bytes = kGibibyte, .cache_bytes = 900 * kMebibyte};
  EXPECT_TRUE(
      FailsWith(PlanMemory(input), absl::StatusCode::kInvalidArgument, "900MiB for --cache"));
  input.is_cache_on_host = false;
  ValueOrDie(PlanMemory(input));
}

TEST(PlanMemory, AutomaticHostTierLeavesCallMemory) {
  for (const int64_t available_bytes : {kGibibyte, 2 * kGibibyte, 64 * kGibibyte}) {
    const MemoryPlan plan =
        ValueOrDie(PlanMemory({.available_bytes = available_bytes,
                               .cache_bytes = 256 * kMebibyte,
                               .is_cache_on_host = false,
                               .requested = {.host_tier_bytes = std::nullopt}}));
    EXPECT_GT(plan.host_tier_bytes, 256 * kMebibyte);
    EXPECT_LE(plan.host_tier_bytes, kGibibyte);
    EXPECT_LE(plan.total_bytes, available_bytes);
  }
}

// Returns the memory and core limits of a fake cgroup. `memberships` is the text of
// /proc/self/cgroup, and `files` maps paths under /sys/fs/cgroup to their text.
std::pair<int64_t, int64_t> ReadFakeCgroup(const std::string& memberships,
                                           const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::path(testing::TempDir()) / ("attnd-" + GenerateRandomId());
  const auto write_file = [&](const std::string& path, const std::string& text) {
    create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << '\n';
  };
  write_file("proc/self/cgroup", memberships);
  for (const auto& [path, text] : files) write_file("sys/fs/cgroup/" + path, text);
  const CgroupLimits limits = ReadCgroupLimits(root);
  remove_all(root);
  return {limits.memory_bytes, limits.core_count};
}

TEST(ReadCgroupLimits, ReturnsLowestLimitInV1AndV2) {
  using testing::Pair;
  EXPECT_THAT(ReadFakeCgroup("0::/", {}), Pair(INT64_MAX, INT64_MAX));
  EXPECT_THAT(ReadFakeCgroup("0::/a/b", {{"a/memory.max", "1000"},
                                         {"a/cpu.max", "max 100000"},
                                         {"a/b/memory.max", "max"},
                                         {"a/b/cpu.max", "250000 100000"}}),
              Pair(1000, 2));
  EXPECT_THAT(ReadFakeCgroup("4:memory:/a/b\n3:cpuset:/\n2:cpu,cpuacct:/a\n0::/",
                             {{"memory/a/memory.limit_in_bytes", "2000"},
                              {"memory/a/b/memory.limit_in_bytes", "9223372036854771712"},
                              {"cpu/cpu.cfs_quota_us", "-1"},
                              {"cpu/cpu.cfs_period_us", "100000"},
                              {"cpu/a/cpu.cfs_quota_us", "300000"},
                              {"cpu/a/cpu.cfs_period_us", "100000"}}),
              Pair(2000, 3));
}

TEST(ReadCgroupLimits, FindsLimitsWhenOnlySubtreeIsMounted) {
  EXPECT_EQ(ReadFakeCgroup("4:memory:/docker/id/a", {{"memory/memory.limit_in_bytes", "4000"},
                                                     {"memory/a/memory.limit_in_bytes", "3000"}})
                .first,
            3000);
  EXPECT_EQ(ReadFakeCgroup("4:memory:/pod/id",
                           {{"memory/memory.limit_in_bytes", "4000"},
                            {"memory/memory.stat", "rss 1\nhierarchical_memory_limit 500"}})
                .first,
            500);
}

TEST(Address, ParsesAndFormatsHostPort) {
  const HostPort ipv6 = ValueOrDie(ParseHostPort("listen", "[::1]:7411"));
  EXPECT_EQ(ipv6.host, "::1");
  EXPECT_EQ(ipv6.port, 7411);
  EXPECT_EQ(FormatHostPort(ipv6), "[::1]:7411");
  EXPECT_EQ(FormatHostPort(ValueOrDie(ParseHostPort("listen", "localhost:0"))), "localhost:0");
  EXPECT_EQ(ReplacePort("[::1]:0", 80), "[::1]:80");
  EXPECT_EQ(ReplacePort("unix:/a", 80), "unix:/a");
  for (const char* address : {"", "7411", "host:", "host:-1", "host:65536", "[::1]"}) {
    EXPECT_TRUE(FailsWith(ParseHostPort("listen", address), absl::StatusCode::kInvalidArgument,
                          "expected HOST:PORT"))
        << address;
  }
}

TEST(Address, OnlyLoopbackAndUnixAddressesAreLocal) {
  for (const char* address : {"unix:/a", "localhost", "localhost:1", "127.3.2.1:1", "[::1]:1"})
    EXPECT_TRUE(IsLocalAddress(address)) << address;
  for (const char* address : {"0.0.0.0:1", "[::]:1", "::1:1", "127.0.0.1.example:1"})
    EXPECT_FALSE(IsLocalAddress(address)) << address;
}

TEST(ByteSize, ParsesKubernetesUnits) {
  const std::pair<const char*, int64_t> cases[] = {{"512Mi", 512 * kMebibyte},
                                                   {"512MiB", 512 * kMebibyte},
                                                   {"1.5 gi", 1536 * kMebibyte},
                                                   {"2Ki", 2048},
                                                   {"2G", 2'000'000'000},
                                                   {"3kB", 3000},
                                                   {"7B", 7},
                                                   {"1e3", 1000}};
  std::string error;
  ByteSize size;
  for (const auto& [text, bytes] : cases) {
    EXPECT_TRUE(AbslParseFlag(text, &size, &error)) << text;
    EXPECT_EQ(size.bytes, bytes) << text;
  }
  for (const char* text : {"", "B", "Mi", "5iB", "-1Gi", "1BB", "nan"})
    EXPECT_FALSE(AbslParseFlag(text, &size, &error)) << text;
}

TEST(LogLimiter, AdmitsBurstThenCountsDroppedEntries) {
  LogLimiter limiter(2, std::chrono::seconds(1));
  const auto start = LogLimiter::Clock::now();
  for (int entry = 0; entry < 5; ++entry) EXPECT_EQ(limiter.Admit(start).has_value(), entry < 2);
  EXPECT_EQ(limiter.Admit(start + std::chrono::seconds(1)), " (3 similar entries were dropped)");
  EXPECT_EQ(limiter.Admit(start + std::chrono::seconds(1)), std::nullopt);
}

}  // namespace
}  // namespace attnd::test
