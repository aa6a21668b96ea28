// Implements BlockPool and BatchPlan, and the functions of Model that create pools.
#include <algorithm>
#include <atomic>
#include <span>
#include <utility>

#include "attnd/client.h"
#include "client/cpp/client_block_pool.h"
#include "common/random_id.h"
#include "common/status.h"
#include "proto/api/block_plan.h"
#include "proto/api/step_validation.h"

namespace attnd {
namespace {

// Checks the lengths in `batch`, and copies the part of each block table that its row uses.
absl::StatusOr<BlockPlan> BuildBlockPlan(const BatchTables& batch, int64_t block_tokens) {
  const int64_t row_count = std::ssize(batch.context_lengths);
  ATTND_RETURN_IF_ERROR(CheckRange("the number of rows", row_count, 1, kMaxStepEntries));
  if (std::ssize(batch.block_tables) % row_count != 0) {
    return InvalidArgumentError("block_tables has %d values; expected %d rows of equal length",
                                batch.block_tables.size(), row_count);
  }
  const int64_t column_count = std::ssize(batch.block_tables) / row_count;
  BlockPlan plan{.group = batch.group};
  plan.context_lengths.assign_range(batch.context_lengths);
  plan.query_counts.assign_range(batch.query_counts);
  for (int64_t row = 0; row < row_count; ++row) {
    const int64_t context_length = plan.context_lengths[row];
    if (context_length < 0 || context_length > column_count * block_tokens) {
      return InvalidArgumentError(
          "context_lengths[%d] is %d; expected 0 to %d, as block_tables has %d blocks of %d tokens "
          "in each row",
          row, context_length, column_count * block_tokens, column_count, block_tokens);
    }
    plan.block_ids.append_range(
        batch.block_tables.subspan(row * column_count, CeilDiv(context_length, block_tokens)));
  }
  ATTND_RETURN_IF_ERROR(CheckPlanShape(plan, block_tokens));
  return plan;
}

// Runs the request chunks of one step. If the server has evicted their plan, this resends the
// unanswered chunks with its tables.
StepsResult RunPoolChunks(Service& service, std::span<Step> chunks,
                          const std::shared_ptr<const BlockPlan>& plan) {
  StepsResult result = service.RunSteps(chunks);
  if (result.status.ok()) return result;
  const std::vector<Fault> entry_errors = FaultsOf(result.status);
  if (entry_errors.empty() || entry_errors[0].reason != Reason::kUnknownPlan) return result;
  chunks = chunks.subspan(result.success_count);
  for (Step& chunk : chunks) {
    if (chunk.pool) chunk.pool->plan = plan;
  }
  StepsResult retry_result = service.RunSteps(chunks);
  retry_result.times.queue += result.times.queue;
  retry_result.times.kernel += result.times.kernel;
  return retry_result;
}

}  // namespace

struct BatchPlan::State {
  std::shared_ptr<ClientBlockPool> pool;
  std::shared_ptr<const BlockPlan> plan;
  uint64_t plan_id = 0;
  int64_t token_count = 0;
  Phase phase = Phase::kDecode;
  // Once a step has succeeded, the server has the tables, and later steps send only `plan_id`.
  std::atomic<bool> is_on_server = false;
};

absl::StatusOr<StepTimes> BatchPlan::RunLayer(const LayerArgs& args) const {
  ClientBlockPool& pool = *state_->pool;
  ATTND_ASSIGN_OR_RETURN(Service* const service, pool.GetReadyService());
  ATTND_RETURN_IF_ERROR(CheckLayerIndex(args.layer, pool.spec->layers.size()));
  Step step{.phase = state_->phase,
            .model = pool.spec->name,
            .layer = args.layer,
            .q = args.q,
            .k = args.k,
            .v = args.v,
            .output = args.output,
            .q_rope = args.q_rope,
            .k_rope = args.k_rope,
            .sinks = args.sinks};
  if ((step.q || step.k) && step.CountTensorTokens() != state_->token_count) {
    return InvalidArgumentError("%s has %d tokens; expected %d, the sum of query_counts",
                                step.q ? "q" : "k", step.CountTensorTokens(), state_->token_count);
  }
  step.pool = PoolStep{.handle = pool.info.handle,
                       .plan_id = state_->plan_id,
                       .plan = state_->is_on_server ? nullptr : state_->plan};
  ATTND_ASSIGN_OR_RETURN(const Shape out_shape,
                         CheckStepShapes(step, pool.spec->layers[args.layer]));
  if (step.q) ATTND_RETURN_IF_ERROR(CheckTensor("out", step.output.out, out_shape));

  StepsResult result;
  if (const int64_t chunk_bytes = pool.session->transport_hooks().GetChunkBytes(step);
      step.tensor_bytes() <= chunk_bytes) {
    result = RunPoolChunks(*service, {&step, 1}, state_->plan);
  } else {
    // A common request ID exempts the later chunks from admission control.
    step.request_id = GenerateRandomId();
    std::vector<Step> chunks = SplitPoolStep(
        std::move(step), *state_->plan, pool.groups[state_->plan->group].block_tokens, chunk_bytes);
    result = RunPoolChunks(*service, chunks, state_->plan);
  }
  if (!result.status.ok()) return pool.HandleCallError(result.status, args.k.has_value());
  state_->is_on_server = true;
  return result.times;
}

int64_t BlockPool::block_count() const { return state_->info.block_count; }

int64_t BlockPool::block_bytes() const { return state_->info.block_bytes; }

absl::StatusOr<BatchPlan> BlockPool::PlanBatch(const BatchTables& batch) const {
  ATTND_RETURN_IF_ERROR(CheckRange("group", batch.group, 0, std::ssize(state_->groups) - 1));
  ATTND_ASSIGN_OR_RETURN(BlockPlan plan,
                         BuildBlockPlan(batch, state_->groups[batch.group].block_tokens));
  auto plan_state = std::make_shared<BatchPlan::State>();
  plan_state->pool = state_;
  plan_state->plan_id = state_->GeneratePlanId();
  plan_state->token_count = std::ranges::fold_left(plan.query_counts, int64_t{0}, std::plus());
  if (std::ranges::max(plan.query_counts) > 1) plan_state->phase = Phase::kPrefill;
  plan_state->plan = std::make_shared<const BlockPlan>(std::move(plan));
  return BatchPlan(std::move(plan_state));
}

absl::Status BlockPool::CopySlots(std::vector<int64_t> source_slots,
                                  std::vector<int64_t> destination_slots, int64_t group) const {
  ATTND_ASSIGN_OR_RETURN(Service* const service, state_->GetReadyService());
  const absl::StatusOr<BlockPoolInfo> result = service->RunBlockPoolCall(CopySlotsCall{
      state_->info.handle, group, std::move(source_slots), std::move(destination_slots)});
  return state_->HandleCallError(result.status(), /*writes_slots=*/true);
}

absl::Status BlockPool::Release() const {
  ReleaseInBackground();
  return state_->session->GetReadyService().status();
}

void BlockPool::ReleaseInBackground() const { state_->ReleaseInBackground(); }

absl::StatusOr<BlockPoolInfo> Model::RunBlockPoolCall(const BlockPoolCall& call) const {
  ATTND_RETURN_IF_ERROR(EnsureExists().status());
  ATTND_ASSIGN_OR_RETURN(Service* const service, session_->GetReadyService());
  return service->RunBlockPoolCall(call);
}

absl::StatusOr<int64_t> Model::GetMaxBlockCount(std::vector<BlockGroup> groups) const {
  ATTND_ASSIGN_OR_RETURN(const BlockPoolInfo info,
                         RunBlockPoolCall(GetMaxBlockCountCall{{spec_->name, std::move(groups)}}));
  return info.block_count;
}

absl::StatusOr<BlockPool> Model::ReserveBlockPool(int64_t block_count,
                                                  std::vector<BlockGroup> groups) const {
  const ReserveBlockPoolCall call{{spec_->name, groups}, block_count, GenerateRandomId()};
  ATTND_ASSIGN_OR_RETURN(BlockPoolInfo info, RunBlockPoolCall(call));
  return BlockPool(
      std::make_shared<ClientBlockPool>(session_, spec_, std::move(groups), std::move(info)));
}

}  // namespace attnd
