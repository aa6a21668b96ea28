#include "server/engine/jobs/pool_step_job.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/status.h"

namespace attnd {
namespace {

// Returns an entry that has all of the step's input tensors, and no pages.
BatchEntry GetStepTensors(const Step& step) {
  return {.k = step.k.value_or(TensorView()),
          .v = step.v.value_or(TensorView()),
          .q = step.q.value_or(TensorView())};
}

}  // namespace

PoolStepJob::PoolStepJob(const Step& step, const PoolStep& pool_step, const ModelState& model,
                         const LayerSpec& layer, BlockPoolTable& table)
    : BatchedJob({.sequences = {pool_step.handle}, .queued_bytes = step.tensor_bytes()}, layer,
                 table.offload()),
      step_(step),
      pool_step_(pool_step),
      model_(model),
      table_(table),
      tokens_{pool_step.first_token.value_or(0),
              pool_step.first_token.value_or(0) + step.CountTensorTokens()} {}

absl::Status PoolStepJob::Start() {
  ATTND_ASSIGN_OR_RETURN(pool_, table_.FindPool(model_.tenant, pool_step_.handle));
  if (pool_->model.get() != &model_) {
    return InvalidArgumentError("the block pool belongs to model %s; expected a pool of model %s",
                                EscapeForMessage(pool_->model->spec.name),
                                EscapeForMessage(model_.spec.name));
  }
  ATTND_ASSIGN_OR_RETURN(std::shared_ptr<PoolPlan> plan, table_.GetPlan(*pool_, pool_step_));
  ATTND_RETURN_IF_ERROR(CheckAgainstPlan(*pool_, *plan));

  plan_ = std::move(plan);
  pool_->has_started_job = true;
  plan_->blocks->AddToRequest(residency_request());
  if (!step_.k || tokens_.size() == 0) return absl::OkStatus();
  for (const PoolPlan::Segment& write : plan_->writes) {
    if (tokens_.Intersect(write.tokens).size() > 0)
      plan_->blocks->MarkWritten(write.block_indices.begin, residency_request());
  }
  if (!calibrator().is_final()) RequestEarlyBlocks();
  return absl::OkStatus();
}

absl::Status PoolStepJob::CheckAgainstPlan(const BlockPoolState& pool, const PoolPlan& plan) const {
  const int64_t group = pool.layout.layers[step_.layer].group;
  if (group != plan.blocks->group_index()) {
    return InvalidArgumentError("layer %d is in group %d; expected a layer of the plan's group, %d",
                                step_.layer, group, plan.blocks->group_index());
  }
  if (!pool_step_.first_token && tokens_.end != plan.token_count) {
    return InvalidArgumentError("%s has %d tokens; expected %d, the sum of query_counts",
                                step_.q ? "q" : "k", tokens_.size(), plan.token_count);
  }
  if (tokens_.end > plan.token_count) {
    return InvalidArgumentError(
        "first_token is %d, with %d tokens; expected them to end by %d, the sum of query_counts",
        tokens_.begin, tokens_.size(), plan.token_count);
  }
  return step_.k ? plan.write_status : absl::OkStatus();
}

void PoolStepJob::RequestEarlyBlocks() {
  const BlockList& plan_blocks = *plan_->blocks;
  std::vector<int32_t> block_ids;
  for (const int64_t slot : calibrator().early_tokens() | std::views::keys) {
    const auto block = static_cast<int32_t>(slot / plan_blocks.group().block_tokens);
    if (block_ids.empty() || block_ids.back() != block) block_ids.push_back(block);
  }
  // With a host tier, these blocks must not make a step fail whose own blocks fit on the device.
  const int64_t resident_count =
      Min(pool_->block_count(), std::ssize(block_ids) + std::ssize(plan_blocks.block_ids()));
  if (!block_ids.empty() &&
      resident_count > offload().pool().device().GetMaxPageCount(pool_->layout.block_bytes)) {
    return calibrator().Finalize();
  }
  early_blocks_ =
      std::make_unique<BlockList>(*pool_, plan_blocks.group_index(), std::move(block_ids));
  for (int64_t index = 0; index < std::ssize(early_blocks_->block_ids()); ++index)
    early_blocks_->MarkWritten(index, residency_request());
}

std::vector<PoolKeyCalibrator::SlotRun> PoolStepJob::ListSlotRuns() const {
  const BlockList& blocks = *plan_->blocks;
  std::vector<PoolKeyCalibrator::SlotRun> runs;
  for (const PoolPlan::Segment& write : plan_->writes) {
    const PoolPlan::Segment part = write.Intersect(tokens_);
    if (part.tokens.size() == 0) continue;
    const int64_t block = blocks.block_ids()[part.block_indices.begin];
    runs.push_back({.tokens = {part.tokens.begin - tokens_.begin, part.tokens.end - tokens_.begin},
                    .first_slot = block * blocks.group().block_tokens + part.begin_position() -
                                  part.first_position,
                    .starts_context = part.begin_position() == 0});
  }
  return runs;
}

absl::Status PoolStepJob::RewriteEarlyTokens() {
  const PoolKeyCalibrator::TokensBySlot& early_tokens = calibrator().early_tokens();
  std::vector<float> values;
  for (const auto& token : early_tokens | std::views::values) values.append_range(token->values());
  const SampleLayout layout(layer());
  const int64_t block_tokens = early_blocks_->group().block_tokens;
  const auto are_adjacent = [&](int64_t slot, int64_t next_slot) {
    return next_slot == slot + 1 && next_slot % block_tokens != 0;
  };

  // The nth run of slots in each block goes in the nth batch, so that no batch writes a page twice.
  std::vector<Batch> batches;
  std::span<const float> remaining_values = values;
  int64_t block_index = 0;
  size_t batch_index = 0;
  for (const auto& slots : early_tokens | std::views::keys | std::views::chunk_by(are_adjacent)) {
    if (early_blocks_->block_ids()[block_index] != slots.front() / block_tokens) {
      ++block_index;
      batch_index = 0;
    }
    const int64_t token_count = std::ranges::distance(slots);
    const std::span<const float> run = remaining_values.first(token_count * layout.token_size());
    remaining_values = remaining_values.subspan(run.size());
    BatchEntry entry = early_blocks_->MakeBatchEntry(step_.layer, {block_index, block_index + 1});
    entry.length = slots.front() % block_tokens + token_count;
    entry.k = layout.ViewKeys(run);
    entry.v = layout.ViewValues(run);
    if (batch_index == batches.size()) batches.push_back({layer()});
    batches[batch_index++].entries.push_back(entry);
  }
  for (const Batch& batch : batches) {
    ATTND_RETURN_IF_ERROR(
        CallAndWait([&](auto done) { offload().backend().Submit(batch, std::move(done)); }));
  }
  return absl::OkStatus();
}

absl::Status PoolStepJob::BuildBatchEntries() {
  ATTND_RETURN_IF_ERROR(plan_->blocks->InitializeBlocks());
  // The rewrites run now, so that the slots match their transform even if the step is cancelled.
  const bool is_batch_invariant = offload().backend().info().cascade_options.is_batch_invariant;
  if (early_blocks_ &&
      calibrator().UpdateTransform(GetStepTensors(step_), ListSlotRuns(), is_batch_invariant)) {
    ATTND_RETURN_IF_ERROR(RewriteEarlyTokens());
  }

  // If no row uses a block that another writes, each row writes and attends in one entry.
  const bool has_separate_writes = step_.k && plan_->has_shared_writes;
  splitter().ReserveEntries(plan_->rows.size() + (has_separate_writes ? plan_->writes.size() : 0));
  if (has_separate_writes) {
    int64_t batch_index = 0;
    for (const PoolPlan::Segment& write : plan_->writes) {
      if (std::exchange(batch_index, write.batch_index) != write.batch_index) splitter().EndBatch();
      AddSegment(write, /*should_write=*/true, /*should_attend=*/false);
    }
    splitter().EndBatch();
    if (!step_.q) return absl::OkStatus();
  }
  for (const PoolPlan::Segment& row : plan_->rows)
    AddSegment(row, /*should_write=*/!has_separate_writes, /*should_attend=*/true);
  return absl::OkStatus();
}

void PoolStepJob::AddSegment(const PoolPlan::Segment& segment, bool should_write,
                             bool should_attend) {
  const PoolPlan::Segment part = segment.Intersect(tokens_);
  const int64_t count = part.tokens.size();
  if (count == 0) return;
  const int64_t first = part.tokens.begin - tokens_.begin;
  BatchEntry entry =
      plan_->blocks->MakeBatchEntry(step_.layer, part.block_indices, part.first_position);
  entry.length = part.end_position;
  if (should_write && step_.k) entry.k = step_.k->Tokens(first, count);
  if (should_write && step_.v) entry.v = step_.v->Tokens(first, count);
  if (should_attend && step_.q) {
    const StepOutput output = step_.output.SliceTokens(first, count);
    entry.q = step_.q->Tokens(first, count);
    entry.out = output.out;
    entry.lse = output.lse;
  }
  AddCheckedEntry(entry);
}

absl::Status PoolStepJob::Finish(absl::Status status) {
  if (status.ok() && early_blocks_)
    calibrator().CommitTokens(GetStepTensors(step_), ListSlotRuns());
  if (status.ok()) status = CheckScoreOverflow();
  BlockList& blocks = *plan_->blocks;
  blocks.device_table().SetNextLayerExpected(step_.layer != blocks.group().layers.back());
  residency_request().Release();
  // The job is destroyed on its caller's thread, which must not destroy these.
  early_blocks_.reset();
  plan_.reset();
  pool_->has_started_job = false;
  table_.RenewPool(model_.tenant, pool_step_.handle);
  return status;
}

}  // namespace attnd
