// Uses a block pool through the Service interface, without the client library.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "proto/api/block_plan.h"
#include "tests/support/mean_model.h"

namespace attnd::test {

struct PoolRow {
  std::vector<int32_t> block_ids;
  int32_t context_length;
  int32_t query_count;
};

class RawBlockPool {
 public:
  // `service` must outlive this object, which does not release the pool.
  RawBlockPool(Service& service, int64_t block_count,
               BlockPoolLayout layout = {"mean", {{.block_tokens = kPageTokens}}})
      : service_(service),
        layout_(std::move(layout)),
        info_(ValueOrDie(service.RunBlockPoolCall(ReserveBlockPoolCall{layout_, block_count}))) {}

  // Returns a step's pool field, with a new plan ID.
  PoolStep MakePlan(const std::vector<PoolRow>& rows, int64_t group = 0) {
    BlockPlan plan{.group = group};
    for (const PoolRow& row : rows) {
      plan.context_lengths.push_back(row.context_length);
      plan.query_counts.push_back(row.query_count);
      plan.block_ids.append_range(row.block_ids);
    }
    return {info_.handle, ++plan_count_, std::make_shared<const BlockPlan>(std::move(plan))};
  }

  // Runs `step` on `pool_step`, in requests of about `chunk_bytes`, which requires its plan.
  absl::Status RunStep(Step step, const PoolStep& pool_step,
                       int64_t chunk_bytes = INT64_MAX) const {
    step.model = layout_.model;
    step.pool = pool_step;
    if (chunk_bytes == INT64_MAX) return service_.RunSteps({&step, 1}).status;
    const BlockPlan& plan = *pool_step.plan;
    return service_
        .RunSteps(SplitPoolStep(step, plan, layout_.groups[plan.group].block_tokens, chunk_bytes))
        .status;
  }

  // The next two are for the model of mean_model.h, and return each token's output.
  absl::StatusOr<std::vector<float>> WriteAndAttend(const PoolStep& pool_step,
                                                    const std::vector<float>& values,
                                                    int64_t layer = 0) const {
    MeanTensors tensors(values);
    if (absl::Status status = RunStep(tensors.ToStep({}, layer), pool_step); !status.ok())
      return status;
    return GetRowValues(tensors.out);
  }
  absl::StatusOr<std::vector<float>> Attend(const PoolStep& pool_step, int64_t token_count = 1,
                                            int64_t layer = 0) const {
    MeanTensors tensors{std::vector<float>(token_count)};
    Step step = tensors.ToStep({}, layer);
    step.k = step.v = std::nullopt;
    if (absl::Status status = RunStep(step, pool_step); !status.ok()) return status;
    return GetRowValues(tensors.out);
  }

  // Fills one block of page_tokens slots with `value`, in layer 0 of the mean model.
  void FillBlock(int32_t block, float value) {
    ValueOrDie(WriteAndAttend(MakePlan({{{block}, kPageTokens, kPageTokens}}),
                              std::vector(kPageTokens, value)));
  }
  // Returns the mean of the values in such a block.
  float ReadBlockMean(int32_t block) {
    return ValueOrDie(Attend(MakePlan({{{block}, kPageTokens, 1}})))[0];
  }

  absl::Status CopySlots(std::vector<int64_t> source_slots, std::vector<int64_t> destination_slots,
                         int64_t group = 0) const {
    return service_
        .RunBlockPoolCall(CopySlotsCall{info_.handle, group, std::move(source_slots),
                                        std::move(destination_slots)})
        .status();
  }
  void Release() const { ValueOrDie(service_.RunSequenceCall(ReleaseCall{{info_.handle}})); }

  const BlockPoolInfo& info() const { return info_; }

 private:
  Service& service_;
  const BlockPoolLayout layout_;
  const BlockPoolInfo info_;
  uint64_t plan_count_ = 0;
};

}  // namespace attnd::test
