// The job queue, and the loop that runs jobs and batches on the backend.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "kernels/core/backend.h"
#include "proto/api/steps.h"
#include "server/scheduler/batch_policy.h"
#include "server/scheduler/call_context.h"
#include "server/scheduler/job.h"
#include "server/scheduler/queue_delay_estimator.h"
#include "server/scheduler/queued_job.h"

namespace attnd {

// Returns the ABORTED error of a step that was queued behind a failed step of the same sequence.
absl::Status MakeEarlierStepFailedError();

// Runs jobs on one backend. The scheduler has no thread of its own. A caller that finds the device
// idle becomes the executor: it runs all queued jobs until its own completes, and then passes the
// role to a waiting caller. A single step therefore costs no context switch, and under load steps
// are batched without a timer. Much shorter jobs preempt a long batch if the backend supports it.
class Scheduler {
 public:
  struct Options {
    // The limit on the memory that queued jobs hold.
    int64_t queue_bytes = int64_t{1} << 30;
    // Called by the executor after each batch.
    std::function<void(const Batch&)> on_batch;
    // The target cost of a batch. The default is the backend's.
    std::optional<double> micro_batch_cost;
    // The limit on a step's estimated delay in a long queue.
    std::chrono::milliseconds queue_time = std::chrono::seconds(5);
  };

  Scheduler(Backend& backend, Options options);

  // Queues `job` and blocks until it completes. It is thread-safe, but a job must not call it.
  absl::StatusOr<StepTimes> RunJob(Job& job, const CallContext& context)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Tells the executor that a job's pages may have become resident. It is thread-safe.
  void NotifyExecutor() ABSL_LOCKS_EXCLUDED(mutex_);

  int64_t queued_job_count() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Whether the executor is running jobs inside a preempted batch. Only the executor may call this.
  bool is_batch_preempted() const { return is_batch_preempted_; }

 private:
  class BatchPreemption;
  using Wakeups = std::vector<std::shared_ptr<std::condition_variable>>;

  // Advances every unblocked job, and runs one batch of jobs whose remaining cost is at most
  // `max_job_cost`. Returns whether any job completed or was chosen for the batch.
  bool RunRound(double max_job_cost) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the jobs that are not running and share no sequence with an earlier job. If a blocked
  // job has missed its deadline, returns only that job.
  QueuedJobs GetUnblockedJobs() ABSL_LOCKS_EXCLUDED(mutex_);
  // Takes a job through Start, AcquirePages and admission, as far as it can go without waiting.
  absl::Status AdvanceJob(QueuedJob& queued);
  void RunBatch(const QueuedJobs& batch_jobs) ABSL_LOCKS_EXCLUDED(mutex_);
  // Calls Job::Finish if the job has started, and completes the job.
  void FinishJob(QueuedJob& queued, absl::Status status) ABSL_LOCKS_EXCLUDED(mutex_);
  // Completes with an error each later step that depends on `failed`, directly or transitively.
  void AbortDependentSteps(const QueuedJob& failed, const absl::Status& status)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Removes a job from the queue, stores its status, and adds its thread to pending_wakeups_.
  void CompleteJob(QueuedJob& queued, absl::Status status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendPendingWakeups() ABSL_LOCKS_EXCLUDED(mutex_);

  Backend& backend_;
  const Options options_;

  mutable Mutex mutex_;
  QueuedJobs queue_ ABSL_GUARDED_BY(mutex_);  // All incomplete jobs, in arrival order.
  int64_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool has_executor_ ABSL_GUARDED_BY(mutex_) = false;
  // A woken thread often takes the notifier's core, where it would only block on the mutex. Wakeups
  // are therefore collected here, and sent after the mutex is released.
  Wakeups pending_wakeups_ ABSL_GUARDED_BY(mutex_);

  // Whether another round may make progress. It triggers preemption, and wakes an executor whose
  // jobs are all waiting for pages.
  std::atomic<bool> has_pending_work_ = false;
  std::condition_variable work_available_;

  // Only the executor uses the remaining members, except that waiting threads read batch_policy_
  // under mutex_ while there is no executor.
  BatchPolicy batch_policy_;
  QueueDelayEstimator delay_estimator_;
  CascadeFinder cascade_finder_{backend_.info().cascade_options};
  const QueuedJob* executor_job_ = nullptr;  // The job that the executor's thread is waiting for.
  bool is_batch_preempted_ = false;
  double preempted_cost_ = 0;  // The remaining cost of the jobs in the preempted batch.
  // The batches are members so that their entry vectors are reused.
  Batch batch_;
  Batch preempting_batch_;
};

}  // namespace attnd
