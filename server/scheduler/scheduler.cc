#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/status.h"
#include "server/scheduler/admission.h"

namespace attnd {
namespace {

using std::chrono::steady_clock;
using SequenceSet = absl::flat_hash_set<absl::string_view>;

// Residency requests also wait on timers, which do not signal `work_available_`, so an idle
// executor polls at this interval.
constexpr std::chrono::milliseconds kIdlePollInterval(1);

bool UsesAnySequence(const Job& job, const SequenceSet& sequences) {
  return std::ranges::any_of(job.properties().sequences,
                             [&](absl::string_view handle) { return sequences.contains(handle); });
}

void InsertSequences(const Job& job, SequenceSet& sequences) {
  sequences.insert(job.properties().sequences.begin(), job.properties().sequences.end());
}

void SendWakeups(std::span<const std::shared_ptr<std::condition_variable>> wakeups) {
  for (const auto& wakeup : wakeups) wakeup->notify_one();
}

absl::Status MakeCancelledError() {
  return absl::CancelledError("the call was cancelled before it finished");
}

}  // namespace

absl::Status MakeEarlierStepFailedError() {
  return absl::AbortedError(
      "an earlier step of the same sequence or block pool failed, so this one did not run");
}

// Runs shorter jobs in the middle of one batch. After each preemption, the batch runs for at least
// as long as the preemption took, so it keeps at least half of the device's time.
class Scheduler::BatchPreemption final : public Preemption {
 public:
  BatchPreemption(Scheduler& scheduler, double max_job_cost)
      : scheduler_(scheduler), max_job_cost_(max_job_cost) {}

  bool IsRequested() const override {
    return scheduler_.has_pending_work_ && steady_clock::now() >= next_allowed_time_;
  }

  void RunPendingWork() override {
    const steady_clock::time_point start_time = steady_clock::now();
    scheduler_.is_batch_preempted_ = true;
    // The jobs that ran may have unblocked others.
    if (scheduler_.RunRound(max_job_cost_)) scheduler_.has_pending_work_ = true;
    scheduler_.SendPendingWakeups();
    scheduler_.is_batch_preempted_ = false;
    const steady_clock::duration duration = steady_clock::now() - start_time;
    total_duration_ += duration;
    next_allowed_time_ = start_time + 2 * duration;
  }

  steady_clock::duration total_duration() const { return total_duration_; }

 private:
  Scheduler& scheduler_;
  const double max_job_cost_;
  steady_clock::time_point next_allowed_time_;
  steady_clock::duration total_duration_{0};
};

Scheduler::Scheduler(Backend& backend, Options options)
    : backend_(backend),
      options_(std::move(options)),
      batch_policy_(options_.micro_batch_cost.value_or(backend.info().micro_batch_cost)),
      delay_estimator_(batch_policy_.max_short_job_cost(), batch_policy_.micro_batch_cost()) {}

absl::StatusOr<StepTimes> Scheduler::RunJob(Job& job, const CallContext& context) {
  const steady_clock::time_point arrival_time = steady_clock::now();
  QueuedJob queued{job, context};
  MutexLock lock(mutex_);
  ATTND_RETURN_IF_ERROR(CheckQueueBytes(queued, queued_bytes_, options_.queue_bytes));
  queued.should_poll_cancellation = !queue_.empty();
  queued.wait_start_time = arrival_time;
  queue_.push_back(&queued);
  queued_bytes_ += job.properties().queued_bytes;
  has_pending_work_ = true;
  work_available_.notify_one();

  // An executor runs its own short job before a long one. When a long job is due, only the oldest
  // caller may become the executor, since a stream of new short jobs would otherwise starve it.
  queued.wakeup->wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return queued.is_complete ||
           (!has_executor_ && (!batch_policy_.is_long_job_due() || queue_.front() == &queued));
  });
  if (!queued.is_complete) {
    has_executor_ = true;
    executor_job_ = &queued;
    while (!queued.is_complete) {
      const Wakeups wakeups = std::exchange(pending_wakeups_, {});
      lock.Unlock();
      SendWakeups(wakeups);
      const bool has_progressed = RunRound(INFINITY);
      lock.Lock();
      if (!has_progressed)
        work_available_.wait_for(lock, kIdlePollInterval, [&] { return has_pending_work_.load(); });
    }
    has_executor_ = false;
    // The next executor is woken first, so that the device is idle as briefly as possible.
    Wakeups wakeups = std::exchange(pending_wakeups_, {});
    if (!queue_.empty()) wakeups.insert(wakeups.begin(), queue_.front()->wakeup);
    lock.Unlock();
    SendWakeups(wakeups);
  }
  if (!queued.status.ok()) return queued.status;
  return StepTimes{steady_clock::now() - arrival_time - queued.kernel_time, queued.kernel_time};
}

void Scheduler::NotifyExecutor() {
  const MutexLock lock(mutex_);
  has_pending_work_ = true;
  work_available_.notify_one();
}

int64_t Scheduler::queued_job_count() const {
  const MutexLock lock(mutex_);
  return std::ssize(queue_);
}

bool Scheduler::RunRound(double max_job_cost) {
  bool has_completed_job = false;
  QueuedJobs runnable_jobs;
  delay_estimator_.ClearJobs();
  if (is_batch_preempted_) delay_estimator_.AddJob(preempted_cost_);
  for (QueuedJob* queued : GetUnblockedJobs()) {
    absl::Status status = AdvanceJob(*queued);
    if (status.ok() && !queued->has_pages) continue;
    if (!status.ok() || !queued->is_batched()) {
      FinishJob(*queued, std::move(status));
      has_completed_job = true;
    } else {
      delay_estimator_.AddJob(queued->remaining_cost());
      if (queued->remaining_cost() <= max_job_cost) runnable_jobs.push_back(queued);
    }
  }
  if (runnable_jobs.empty()) return has_completed_job;

  QueuedJobs batch_jobs = batch_policy_.ChooseBatch(runnable_jobs, executor_job_);
  if (batch_jobs.size() < runnable_jobs.size()) has_pending_work_ = true;
  // Polling for cancellation may take a system call, so only the chosen jobs are polled.
  std::erase_if(batch_jobs, [&](QueuedJob* queued) {
    if (!queued->IsCancelled()) return false;
    FinishJob(*queued, MakeCancelledError());
    return true;
  });
  SendPendingWakeups();
  if (!batch_jobs.empty()) RunBatch(batch_jobs);
  return true;
}

QueuedJobs Scheduler::GetUnblockedJobs() {
  const MutexLock lock(mutex_);
  has_pending_work_ = false;
  if (queue_.size() == 1) return queue_[0]->is_running ? QueuedJobs() : queue_;
  const steady_clock::time_point now = steady_clock::now();
  QueuedJobs unblocked_jobs;
  SequenceSet busy_sequences;
  for (QueuedJob* queued : queue_) {
    if (!UsesAnySequence(queued->job, busy_sequences)) {
      if (!queued->is_running) unblocked_jobs.push_back(queued);
    } else if (now > queued->context.deadline) {
      // Failing one job can abort and destroy others in the list, so this one is returned alone.
      return {queued};
    }
    InsertSequences(queued->job, busy_sequences);
  }
  return unblocked_jobs;
}

absl::Status Scheduler::AdvanceJob(QueuedJob& queued) {
  if (steady_clock::now() > queued.context.deadline)
    return absl::DeadlineExceededError("the deadline passed before the call finished");
  if (!queued.has_pages && queued.IsCancelled()) return MakeCancelledError();
  if (queued.is_batched()) ATTND_RETURN_IF_ERROR(backend_.health());
  if (queued.has_pages) return absl::OkStatus();
  if (!queued.has_started) ATTND_RETURN_IF_ERROR(queued.job.Start());
  queued.has_started = true;
  ATTND_ASSIGN_OR_RETURN(queued.has_pages, queued.job.AcquirePages());
  if (!queued.has_pages) {
    queued.should_poll_cancellation = true;
    return absl::OkStatus();
  }
  if (!queued.is_batched()) return absl::OkStatus();
  queued.job.GroupByPrefix(cascade_finder_);
  return CheckQueueDelay(queued, delay_estimator_, options_.queue_time);
}

void Scheduler::RunBatch(const QueuedJobs& batch_jobs) {
  const double micro_batch_cost = batch_policy_.micro_batch_cost();
  Batch& batch = is_batch_preempted_ ? preempting_batch_ : batch_;
  batch.layer = batch_jobs[0]->layer();
  batch.entries.clear();
  double min_job_cost = INFINITY;
  double batch_cost = 0;
  for (QueuedJob* queued : batch_jobs) {
    const double job_cost = queued->remaining_cost();
    min_job_cost = std::min(min_job_cost, job_cost);
    queued->job.AddToBatch(micro_batch_cost, batch);
    batch_cost += job_cost - queued->remaining_cost();
    queued->is_running = queued->should_poll_cancellation = true;
  }
  if (!is_batch_preempted_) preempted_cost_ = batch_cost + batch_jobs[0]->remaining_cost();
  // Only a batch of long jobs is preempted, only by much shorter jobs, and only one level deep.
  BatchPreemption preemption(*this,
                             std::min(micro_batch_cost, min_job_cost / kShortJobsPerMicroBatch));
  const bool is_preemptible =
      !is_batch_preempted_ && min_job_cost > batch_policy_.max_short_job_cost();
  batch.preemption = is_preemptible ? &preemption : nullptr;

  const std::optional<DeviceTimes> times_before = backend_.device_times();
  const steady_clock::time_point submit_time = steady_clock::now();
  const absl::Status status =
      CallAndWait([&](auto done) { backend_.Submit(batch, std::move(done)); });
  const steady_clock::time_point end_time = steady_clock::now();
  steady_clock::duration kernel_time = end_time - submit_time - preemption.total_duration();
  delay_estimator_.RecordBatch(batch_cost, kernel_time);
  const std::optional<DeviceTimes> times_after = backend_.device_times();
  if (times_before && times_after)
    kernel_time = std::min(kernel_time, times_after->total - times_before->total);
  if (options_.on_batch) options_.on_batch(batch);
  for (QueuedJob* queued : batch_jobs) {
    queued->is_running = false;
    queued->wait_start_time = end_time;
    queued->kernel_time += kernel_time;
    if (!status.ok() || queued->job.batch_work()->is_exhausted()) FinishJob(*queued, status);
  }
}

void Scheduler::FinishJob(QueuedJob& queued, absl::Status status) {
  if (queued.has_started) status = queued.job.Finish(std::move(status));
  const MutexLock lock(mutex_);
  if (queued.is_batched() && !status.ok()) AbortDependentSteps(queued, status);
  CompleteJob(queued, std::move(status));
}

void Scheduler::AbortDependentSteps(const QueuedJob& failed, const absl::Status& status) {
  const std::optional<size_t>& failed_key = failed.job.properties().idempotency_key;
  SequenceSet failed_sequences;
  InsertSequences(failed.job, failed_sequences);
  // The loop runs over a copy, because CompleteJob erases from queue_.
  for (QueuedJob* later : QueuedJobs(std::ranges::find(queue_, &failed) + 1, queue_.end())) {
    const bool is_retry = failed_key && later->job.properties().idempotency_key == failed_key;
    // A tenant must not be able to abort another tenant's steps by sending their handles.
    const bool is_other_tenant = later->context.tenant != failed.context.tenant;
    if (is_retry || is_other_tenant || !later->is_batched() ||
        !UsesAnySequence(later->job, failed_sequences)) {
      continue;
    }
    InsertSequences(later->job, failed_sequences);
    CompleteJob(*later, absl::IsDataLoss(status) ? status : MakeEarlierStepFailedError());
  }
}

void Scheduler::CompleteJob(QueuedJob& queued, absl::Status status) {
  queue_.erase(std::ranges::find(queue_, &queued));
  queued_bytes_ -= queued.job.properties().queued_bytes;
  queued.status = std::move(status);
  queued.is_complete = true;
  if (&queued != executor_job_) pending_wakeups_.push_back(queued.wakeup);
}

void Scheduler::SendPendingWakeups() {
  MutexLock lock(mutex_);
  const Wakeups wakeups = std::exchange(pending_wakeups_, {});
  lock.Unlock();
  SendWakeups(wakeups);
}

}  // namespace attnd
