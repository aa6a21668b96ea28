// The policy that decides which runnable jobs form the next batch.
#pragma once

#include "server/scheduler/queued_job.h"

namespace attnd {

// A job is short if this many such jobs fit in one micro-batch, and long otherwise.
inline constexpr double kShortJobsPerMicroBatch = 8;

// Short jobs, such as decode steps, go first and in arrival order. Long jobs, such as prefills, get
// every other batch, and run round-robin, one micro-batch at a time. Jobs of one class and layer
// are merged while they fit in a micro-batch, so that the pages that they share are read once.
class BatchPolicy {
 public:
  explicit BatchPolicy(double micro_batch_cost) : micro_batch_cost_(micro_batch_cost) {}

  // Returns at least one of `runnable_jobs`, which must be non-empty and in arrival order.
  // `executor_job` is the job that the calling thread is waiting for.
  QueuedJobs ChooseBatch(const QueuedJobs& runnable_jobs, const QueuedJob* executor_job);

  // Whether the last batch passed over a long job, which should therefore run next.
  bool is_long_job_due() const { return is_long_job_due_; }
  double micro_batch_cost() const { return micro_batch_cost_; }
  double max_short_job_cost() const { return micro_batch_cost_ / kShortJobsPerMicroBatch; }

 private:
  const double micro_batch_cost_;
  bool is_long_job_due_ = false;
};

}  // namespace attnd
