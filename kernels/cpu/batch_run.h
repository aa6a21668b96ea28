// Executes one batch on the CPU: plans it, appends K and V, runs the prefix and suffix stages, and
// merges partial results into the outputs.
#pragma once

#include <utility>
#include <vector>

#include "kernels/cpu/cpu_context.h"
#include "kernels/plan/plan_cache.h"
#include "kernels/plan/planner.h"

namespace attnd::cpu {

class BatchRun {
 public:
  // Buffers that successive runs reuse, to avoid allocating. Only one run may use them at a time.
  struct Workspace {
    std::vector<std::pair<const BatchEntry*, Range>> append_tasks;
    std::vector<bool> is_append_fused;  // One per entry; see ChooseFusedAppends.
    ScratchBuffer partials;
    std::vector<int64_t> completed_split_counts;  // One per suffix-stage tile.
    PlanCache<Plan> plans;
  };

  // The arguments must outlive this object.
  BatchRun(CpuContext& context, const Batch& batch, Workspace& workspace);

  // Blocks until the outputs are stored.
  void Run();

 private:
  double EstimateCost() const;
  void ChooseFusedAppends();
  void RunUnfusedAppends(bool should_wake_workers);
  void AppendTokens(const BatchEntry& entry, Range positions, Range heads) const;

  void RunPrefixItem(const WorkItem& item, WorkerState& worker) const;
  void RunSuffixItem(const WorkItem& item, WorkerState& worker);
  void FillQueryRows(const BatchEntry& entry, int64_t token, Range heads, QueryRow* rows) const;
  AttendTask MakeTask(const RowTile& tile, const WorkItem& item, const PartialResults& first_split,
                      const WorkerState& worker) const;
  void RunTask(AttendTask task, WorkerState& worker) const;
  PartialResults MergeSplits(const RowTile& tile, const PartialResults& first_split,
                             int64_t row) const;

  CpuContext& context_;
  Workspace& workspace_;
  const LayerSpec& layer_;
  const std::vector<BatchEntry>& entries_;
  Preemption* const preemption_;
  const Kernel& kernel_;
  const Plan& plan_;
  const PartialResults partials_;
};

}  // namespace attnd::cpu
