#include "server/scheduler/admission.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_format.h"
#include "proto/api/entry_error.h"

namespace attnd {
namespace {

// `max_queue_time` applies only behind at least this many jobs, so that a few slow jobs are not
// mistaken for overload. One client has at most half as many steps in flight.
constexpr int64_t kLongQueueJobCount = 128;

absl::Status MakeQueueFullError(const Job& job, const std::string& message) {
  return EntryErrorList::FailAllEntries(Max(1, std::ssize(job.properties().sequences)),
                                        Reason::kQueueFull, message);
}

}  // namespace

absl::Status CheckQueueBytes(const QueuedJob& queued, int64_t queued_bytes,
                             int64_t max_queued_bytes) {
  const int64_t job_bytes = queued.job.properties().queued_bytes;
  if (job_bytes == 0 || queued_bytes == 0 || queued_bytes + job_bytes <= max_queued_bytes ||
      queued.context.is_continuation) {
    return absl::OkStatus();
  }
  return MakeQueueFullError(queued.job,
                            absl::StrFormat("the queue is full: it holds %d of %d bytes; try again",
                                            queued_bytes, max_queued_bytes));
}

absl::Status CheckQueueDelay(const QueuedJob& queued, const QueueDelayEstimator& estimator,
                             std::chrono::milliseconds max_queue_time) {
  using Seconds = QueueDelayEstimator::Seconds;
  const auto [job_count, delay] = estimator.EstimateDelay(queued.remaining_cost());
  if (job_count == 0 || queued.context.is_continuation) return absl::OkStatus();
  // The other half of the time is a margin for what the estimate omits, such as later arrivals.
  Seconds max_delay = (queued.context.deadline - std::chrono::steady_clock::now()) / 2;
  if (job_count >= kLongQueueJobCount) max_delay = std::min<Seconds>(max_delay, max_queue_time);
  if (delay <= std::max(max_delay, Seconds(0))) return absl::OkStatus();
  return MakeQueueFullError(
      queued.job, absl::StrFormat("the queue is full: the step would wait %.3f s behind %d other "
                                  "steps, and the limit is %.3f s; try again",
                                  delay.count(), job_count, max_delay.count()));
}

}  // namespace attnd
