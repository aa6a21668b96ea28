// Validation and analysis of a block pool's plan, and splitting of its steps into requests.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "proto/api/steps.h"

namespace attnd {

// Consecutive new tokens of one row that are in one block.
struct WrittenRun {
  int64_t row = 0;
  int64_t block = 0;
  Range positions;
};

// Checks the plan's lengths and counts against each other. It does not check the block IDs.
absl::Status CheckPlanShape(const BlockPlan& plan, int64_t block_tokens);

// The next two functions require a plan that has passed CheckPlanShape.

// Returns the slots that a step with K writes, in token order.
std::vector<WrittenRun> ListWrittenRuns(const BlockPlan& plan, int64_t block_tokens);
// Returns whether a block that the plan writes appears twice in its tables. If not, each row can
// write and then read without waiting for the others.
bool SharesWrittenBlocks(const BlockPlan& plan, int64_t block_tokens);

// Splits a step on a block pool into requests of about `chunk_bytes`, which must run in order. If
// rows depend on each other's writes, all of K and V are sent before any of Q. Only the first
// request carries step.pool->plan. `step` must have passed CheckStepShapes. If it does not match
// `plan`, it is returned whole, so that the server rejects it before any write.
std::vector<Step> SplitPoolStep(Step step, const BlockPlan& plan, int64_t block_tokens,
                                int64_t chunk_bytes);

}  // namespace attnd
