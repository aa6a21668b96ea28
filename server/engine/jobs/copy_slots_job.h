// The job that copies tokens between slots of a block pool.
#pragma once

#include <memory>
#include <string>

#include "server/engine/pools/block_pool_table.h"
#include "server/scheduler/job.h"

namespace attnd {

// The copies run in Finish, once their blocks are resident on the device.
class CopySlotsJob final : public Job {
 public:
  // All arguments must outlive the job.
  CopySlotsJob(const CopySlotsCall& call, const std::string& tenant, BlockPoolTable& table)
      : Job({.sequences = {call.pool}}),
        call_(call),
        tenant_(tenant),
        table_(table),
        request_(table.offload()) {}

  absl::Status Start() override;
  absl::StatusOr<bool> AcquirePages() override { return request_.TryAcquire(); }
  absl::Status Finish(absl::Status status) override;

 private:
  absl::Status CopyAllSlots();
  // Copies the slots at `indices` of the call, which have one source page and one destination page.
  absl::Status CopyRun(Range indices);
  // Returns the index in blocks_ of the block that holds `slot`.
  int64_t FindBlockIndex(int64_t slot) const;
  PageAddress GetPageAddress(int64_t slot) const;

  const CopySlotsCall& call_;
  const std::string& tenant_;
  BlockPoolTable& table_;
  ResidencyRequest request_;
  BlockPoolState* pool_ = nullptr;
  std::unique_ptr<BlockList> blocks_;  // The call's distinct blocks, in increasing order.
};

}  // namespace attnd
