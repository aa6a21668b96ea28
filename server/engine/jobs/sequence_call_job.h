// The job for a SequenceCall, which dispatches it to the table function for its operation.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "server/engine/pools/block_pool_table.h"
#include "server/engine/state/pin_table.h"
#include "server/engine/state/sequence_table.h"
#include "server/scheduler/job.h"

namespace attnd {

// The operation runs in Finish, once any pages that it writes are resident on the device.
class SequenceCallJob final : public Job {
 public:
  // All arguments must outlive the job.
  SequenceCallJob(const SequenceCall& call, const std::string& tenant, SequenceTable& sequences,
                  PinTable& pins, BlockPoolTable& block_pools);

  absl::Status Start() override;
  absl::StatusOr<bool> AcquirePages() override { return request_.TryAcquire(); }
  absl::Status Finish(absl::Status status) override;

  // Moves out the call's reply. The job must have succeeded.
  std::vector<SequenceInfo> TakeResult() { return std::move(result_); }

 private:
  absl::Status RunOperation();
  // Renewals and releases also apply to the pin holders and block pools with those names.
  absl::Status RenewLeases(const RenewCall& call);
  absl::Status ReleaseHandles(const ReleaseCall& call);
  absl::Status StoreResult(SequenceTable::InfosOrError infos);

  const SequenceCall& call_;
  const std::string& tenant_;
  SequenceTable& sequences_;
  PinTable& pins_;
  BlockPoolTable& block_pools_;
  ResidencyRequest request_;
  std::vector<SequenceInfo> result_;
};

}  // namespace attnd
