// The scheduler's record of one job in its queue.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <vector>

#include "server/scheduler/call_context.h"
#include "server/scheduler/job.h"

namespace attnd {

// A QueuedJob is on the stack of the thread that waits for it. It may be destroyed as soon as
// `is_complete` is set and the scheduler's mutex is released.
struct QueuedJob {
  Job& job;
  const CallContext& context;
  // The waiting thread is notified after the mutex is released, so this may outlive the QueuedJob.
  const std::shared_ptr<std::condition_variable> wakeup =
      std::make_shared<std::condition_variable>();

  // The scheduler's mutex guards these two fields until the job is complete.
  bool is_complete = false;
  absl::Status status;

  // Once the job is queued, only the executor uses the remaining fields.
  bool should_poll_cancellation = false;  // Set once the job has waited or has run a batch.
  bool has_started = false;
  bool has_pages = false;
  bool is_running = false;  // Whether it is in a submitted batch, which may be preempted.
  std::chrono::steady_clock::time_point wait_start_time;  // Its arrival, or its last batch's end.
  std::chrono::steady_clock::duration kernel_time{0};

  bool is_batched() const { return job.batch_work() != nullptr; }
  // The next two accessors require is_batched().
  double remaining_cost() const { return job.batch_work()->remaining_cost(); }
  const LayerSpec& layer() const { return job.batch_work()->layer(); }

  bool IsCancelled() const {
    return should_poll_cancellation && context.is_cancelled && context.is_cancelled();
  }
};

using QueuedJobs = std::vector<QueuedJob*>;

}  // namespace attnd
