#include "server/engine/jobs/batched_job.h"

#include <cmath>

#include "common/status.h"

namespace attnd {

absl::StatusOr<bool> BatchedJob::AcquirePages() {
  ATTND_ASSIGN_OR_RETURN(const bool is_resident, request_.TryAcquire());
  if (!is_resident) return false;
  ATTND_RETURN_IF_ERROR(BuildBatchEntries());
  return true;
}

absl::Status BatchedJob::CheckScoreOverflow() const {
  if (!has_nan_row_) return absl::OkStatus();
  int64_t first_token = 0;
  for (const BatchEntry& entry : splitter_.entries()) {
    for (int64_t token = 0; token < entry.q.shape.tokens; ++token) {
      for (int64_t head = 0; head < entry.q.shape.heads; ++head) {
        if (!IsNanRow(entry.out, token, head)) continue;
        const float max_magnitude = ComputeMaxMagnitude(
            TensorView::Dense(entry.q.At(token, head), entry.q.type, {1, 1, entry.q.shape.dim}));
        if (!std::isfinite(max_magnitude)) continue;
        return InvalidArgumentError(
            "the scores of q's token %d, head %d overflow f32; that query's largest magnitude is "
            "%g",
            first_token + token, head, max_magnitude);
      }
    }
    first_token += entry.q.shape.tokens;
  }
  return absl::OkStatus();
}

}  // namespace attnd
