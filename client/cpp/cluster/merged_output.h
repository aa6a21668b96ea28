// Merges the partial attention results of a sequence's shards by their log-sum-exp (LSE), as in
// split-KV attention.
#pragma once

#include <span>
#include <vector>

#include "kernels/numerics/merge.h"
#include "proto/api/service.h"

namespace attnd {

// Accumulates a step's output in f32.
class MergedOutput {
 public:
  // `shape` is the output's [tokens, q_heads, v_dim].
  explicit MergedOutput(Shape shape);

  // Merges one shard's result for the step's tokens from `first_token` on. `partial` must be dense
  // f32, must have an LSE, and must have been computed without the sink.
  void MergePartial(int64_t first_token, const StepOutput& partial);
  // Adds the sinks, normalizes, and writes `output`. `sinks` is empty or has one logit for each
  // head. It may be called only once.
  void WriteOutput(std::span<const float> sinks, const StepOutput& output);

 private:
  // Returns a view of the accumulators that starts at the first head of `token`.
  PartialResults GetAccumulators(int64_t token) {
    return PartialResults{values_.data(), stats_.data(), shape_.dim}.SliceFromRow(token *
                                                                                  shape_.heads);
  }

  const Shape shape_;
  std::vector<float> values_;        // [tokens, q_heads, v_dim]
  std::vector<SoftmaxStats> stats_;  // [tokens, q_heads]
};

}  // namespace attnd
