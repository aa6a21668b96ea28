#include "server/engine/input_checks.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/core/batch.h"
#include "proto/api/entry_error.h"
#include "proto/api/step_validation.h"
#include "server/cache/kv_magnitude.h"
#include "server/engine/state/sequence_table.h"

namespace attnd {
namespace {

// A row, or a block that a plan writes, takes a few records while the plan is validated.
constexpr int64_t kPlanBytesPerValue = 128;

absl::Status CheckTokenKvValues(const Step& step, const LayerSpec& layer, int64_t first_token,
                                int64_t token_count) {
  const auto find_max_magnitude = [&](const std::optional<TensorView>& tensor) {
    return tensor ? ComputeMaxMagnitude(tensor->Tokens(first_token, token_count)) : 0;
  };
  ATTND_RETURN_IF_ERROR(CheckKvMagnitude("k", find_max_magnitude(step.k), layer.k_type,
                                         /*is_read_as_v=*/layer.v_from_k));
  return CheckKvMagnitude("v", find_max_magnitude(step.v), layer.v_type, /*is_read_as_v=*/true);
}

}  // namespace

absl::StatusOr<Shape> CheckStepFields(const Step& step, const ModelSpec& model) {
  ATTND_RETURN_IF_ERROR(CheckLayerIndex(step.layer, model.layers.size()));
  ATTND_RETURN_IF_ERROR(
      CheckRange("request_id's length", std::ssize(step.request_id), 0, kMaxRequestIdBytes));
  ATTND_ASSIGN_OR_RETURN(const Shape output_shape, CheckStepShapes(step, model.layers[step.layer]));
  ATTND_RETURN_IF_ERROR(CheckDistinctSequences(step.entries));
  return output_shape;
}

absl::Status CheckStepKvValues(const Step& step, const LayerSpec& layer) {
  if (step.pool) return CheckTokenKvValues(step, layer, 0, step.CountTensorTokens());
  EntryErrorList errors;
  int64_t first_token = 0;
  for (int64_t index = 0; index < std::ssize(step.entries); ++index) {
    const int64_t token_count = step.entries[index].tokens;
    const absl::Status status = CheckTokenKvValues(step, layer, first_token, token_count);
    if (!status.ok()) errors.Add({index, Reason::kBadValue}, std::string(status.message()));
    first_token += token_count;
  }
  return errors.ToStatus();
}

// A step allocates Q and K joined with their rope parts, and a key range for each query that does
// not use the default attention pattern. A step on a block pool may also bring a plan.
int64_t EstimateWorkingBytes(const Step& step) {
  int64_t bytes = (step.q && step.q_rope ? step.q->bytes() + step.q_rope->bytes() : 0) +
                  (step.k && step.k_rope ? step.k->bytes() + step.k_rope->bytes() : 0);
  for (const StepEntry& entry : step.entries) {
    if (step.q && !entry.layout.is_default())
      bytes += entry.tokens * int64_t{sizeof(QueryKeyRange)};
  }
  if (step.pool && step.pool->plan) {
    const BlockPlan& plan = *step.pool->plan;
    bytes += (std::ssize(plan.context_lengths) + Min(std::ssize(plan.block_ids), kMaxPlanPages)) *
             kPlanBytesPerValue;
  }
  return bytes;
}

// A stateless call allocates three batch entries per row, a key range per query, and two bits per
// mask element.
int64_t EstimateWorkingBytes(const AttentionArgs& args) {
  const int64_t bytes =
      args.q.batch_size * (3 * int64_t{sizeof(BatchEntry)} +
                           args.q.first.shape.tokens * int64_t{sizeof(QueryKeyRange)});
  if (!args.mask) return bytes;
  const auto [query_count, head_count, key_count] = args.mask->first.shape;
  return bytes + args.mask->batch_size * query_count * head_count * CeilDiv(key_count, kMaskBlock) *
                     int64_t{sizeof(MaskWord)};
}

// `layer_count` expands a short pattern of layers. The model, its description and the reply hold
// four copies of the expanded list.
int64_t EstimateWorkingBytes(const ModelCall& call) {
  int64_t bytes = 0;
  for (const ModelSpec& spec : call.models) {
    const int64_t layer_count = std::clamp<int64_t>(spec.layer_count.value_or(0), 0, kMaxLayers);
    int64_t max_value_count = 0;
    for (const Layer& layer : spec.layers) {
      max_value_count =
          Max(max_value_count, std::ssize(layer.alibi_slopes) + std::ssize(layer.sinks));
    }
    bytes += 4 * layer_count * (int64_t{sizeof(Layer)} + max_value_count * int64_t{sizeof(float)});
  }
  return bytes;
}

}  // namespace attnd
