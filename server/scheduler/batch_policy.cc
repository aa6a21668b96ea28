#include "server/scheduler/batch_policy.h"

#include <algorithm>

namespace attnd {

QueuedJobs BatchPolicy::ChooseBatch(const QueuedJobs& runnable_jobs,
                                    const QueuedJob* executor_job) {
  QueuedJobs short_jobs;
  QueuedJobs long_jobs;
  for (QueuedJob* queued : runnable_jobs)
    (queued->remaining_cost() > max_short_job_cost() ? long_jobs : short_jobs).push_back(queued);
  // If the executor's own job is short, it runs first, so that a long job's micro-batch does not
  // delay that thread's reply. The next executor then runs the long job.
  const bool should_run_long_jobs =
      !long_jobs.empty() &&
      (short_jobs.empty() ||
       (is_long_job_due_ && !std::ranges::contains(short_jobs, executor_job)));
  is_long_job_due_ = !long_jobs.empty() && !should_run_long_jobs;
  std::ranges::sort(long_jobs, {}, &QueuedJob::wait_start_time);

  QueuedJobs batch_jobs;
  double batch_cost = 0;
  for (QueuedJob* queued : should_run_long_jobs ? long_jobs : short_jobs) {
    const double cost = queued->remaining_cost();
    if (!batch_jobs.empty() &&
        (batch_cost + cost > micro_batch_cost_ || queued->layer() != batch_jobs[0]->layer())) {
      continue;
    }
    batch_jobs.push_back(queued);
    batch_cost += cost;
  }
  return batch_jobs;
}

}  // namespace attnd
