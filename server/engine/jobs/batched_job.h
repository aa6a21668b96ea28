// The base class of jobs that append K and V, or compute attention, in batches on the backend.
#pragma once

#include "kernels/plan/batch_splitter.h"
#include "server/offload/offload_manager.h"
#include "server/scheduler/job.h"

namespace attnd {

// A subclass's Start adds its block tables to residency_request(). Once their pages are resident,
// BuildBatchEntries describes the work, and this class hands it out in micro-batches.
class BatchedJob : public Job {
 public:
  absl::StatusOr<bool> AcquirePages() final;
  void GroupByPrefix(CascadeFinder& finder) final { splitter_.GroupByPrefix(finder); }
  void AddToBatch(double cost_budget, Batch& batch) final {
    splitter_.TakeMicroBatch(cost_budget, batch);
  }
  const BatchSplitter* batch_work() const final { return &splitter_; }

 protected:
  // `layer` must outlive the job.
  BatchedJob(Properties properties, const LayerSpec& layer, OffloadManager& offload)
      : Job(std::move(properties)), offload_(offload), request_(offload), splitter_(layer) {}

  // Adds `entry` to splitter(), and has the backend report whether a row of its output is NaN.
  void AddCheckedEntry(BatchEntry entry) {
    entry.has_nan_row = &has_nan_row_;
    splitter_.AddEntry(entry);
  }
  // Fails if a finite query produced NaN, which means that its scores overflowed. Call it after the
  // last batch. It reads the output only if the backend reported a NaN row.
  absl::Status CheckScoreOverflow() const;

  const LayerSpec& layer() const { return splitter_.layer(); }
  OffloadManager& offload() const { return offload_; }
  ResidencyRequest& residency_request() { return request_; }
  BatchSplitter& splitter() { return splitter_; }

 private:
  // Adds the job's entries to splitter(). It is called once, when the page addresses are known.
  virtual absl::Status BuildBatchEntries() = 0;

  OffloadManager& offload_;
  ResidencyRequest request_;
  BatchSplitter splitter_;
  bool has_nan_row_ = false;
};

}  // namespace attnd
