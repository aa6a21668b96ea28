#include "client/cpp/cluster/merged_output.h"

#include <cmath>

namespace attnd {

MergedOutput::MergedOutput(Shape shape)
    : shape_(shape),
      values_(shape.size()),
      stats_(shape.tokens * shape.heads, kEmptySoftmaxStats) {}

void MergedOutput::MergePartial(int64_t first_token, const StepOutput& partial) {
  // A partial output is already normalized, so it merges like one key whose logit is its LSE.
  std::vector<SoftmaxStats> stats(partial.out.shape.tokens * shape_.heads);
  for (size_t row = 0; row < stats.size(); ++row)
    stats[row] =
        partial.lse[row] == -INFINITY ? kEmptySoftmaxStats : MakeSinkStats(partial.lse[row]);
  MergeRows(GetAccumulators(first_token),
            {reinterpret_cast<float*>(partial.out.data), stats.data(), shape_.dim},
            std::ssize(stats));
}

void MergedOutput::WriteOutput(std::span<const float> sinks, const StepOutput& output) {
  for (int64_t token = 0; token < shape_.tokens; ++token) {
    for (int64_t head = 0; head < shape_.heads; ++head) {
      const PartialResults row = GetAccumulators(token).SliceFromRow(head);
      FinalizeRow(row, sinks.empty() ? kEmptySoftmaxStats : MakeSinkStats(sinks[head]),
                  row.stats->sum != 0);
      StoreValues(row.values, shape_.dim, output.out.type, output.out.At(token, head));
      if (output.lse != nullptr) output.lse[token * shape_.heads + head] = row.stats->ComputeLse();
    }
  }
}

}  // namespace attnd
