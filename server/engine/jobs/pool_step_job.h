// The job for one step on a block pool: one layer's writes and attention for the rows of a plan.
#pragma once

#include <memory>
#include <vector>

#include "proto/api/service.h"
#include "server/engine/jobs/batched_job.h"
#include "server/engine/pools/block_pool_table.h"

namespace attnd {

// A step that is rejected changes nothing. One that is cancelled part-way may have written some of
// its slots, and can be repeated.
class PoolStepJob final : public BatchedJob {
 public:
  // `step` must have passed CheckStepShapes, `pool_step` is its `pool`, and `layer` is its layer
  // with the step's sinks. All arguments must outlive the job.
  PoolStepJob(const Step& step, const PoolStep& pool_step, const ModelState& model,
              const LayerSpec& layer, BlockPoolTable& table);

  absl::Status Start() override;
  absl::Status Finish(absl::Status status) override;

 private:
  absl::Status CheckAgainstPlan(const BlockPoolState& pool, const PoolPlan& plan) const;
  absl::Status BuildBatchEntries() override;
  // Adds the part of `segment` that is in the step's tensors, with K and V, Q, or both.
  void AddSegment(const PoolPlan::Segment& segment, bool should_write, bool should_attend);

  // The next four are for a layer whose key transform is still provisional.
  PoolKeyCalibrator& calibrator() const { return pool_->calibrators[step_.layer]; }
  // Requests the blocks that hold the layer's early tokens, in case the transform changes.
  void RequestEarlyBlocks();
  std::vector<PoolKeyCalibrator::SlotRun> ListSlotRuns() const;
  absl::Status RewriteEarlyTokens();

  const Step& step_;
  const PoolStep& pool_step_;
  const ModelState& model_;
  BlockPoolTable& table_;
  const Range tokens_;  // The plan's tokens that the step's tensors hold.
  BlockPoolState* pool_ = nullptr;
  std::shared_ptr<PoolPlan> plan_;
  std::unique_ptr<BlockList> early_blocks_;  // Null unless the step calibrates its layer.
};

}  // namespace attnd
