// Checks that the server accepts every seed. A rejected seed would silently keep the fuzzers from
// reaching the code behind request validation.
#include "tests/fuzz/seeds.h"

#include "gmock/gmock.h"
#include "tests/fuzz/script_runner.h"

namespace attnd::fuzz {
namespace {

class SeedsTest : public testing::TestWithParam<Transport> {};

INSTANTIATE_TEST_SUITE_P(Each, SeedsTest, testing::Values(Transport::kGrpc, Transport::kShm));

TEST_P(SeedsTest, EveryCallSucceeds) {
  ScriptRunner runner(GetParam());
  for (const auto& [name, script] : BuildSeeds(GetParam())) {
    EXPECT_EQ(ParseScript(SerializeScript(script)), script) << name;
    const std::vector<absl::Status> statuses = runner.RunScript(script);
    EXPECT_THAT(statuses, testing::Not(testing::IsEmpty())) << name;
    EXPECT_THAT(statuses, testing::Each(absl::OkStatus())) << name;
  }
}

}  // namespace
}  // namespace attnd::fuzz
