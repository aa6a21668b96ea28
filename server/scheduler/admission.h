// Admission control: the checks that reject a job with QUEUE_FULL when the server is overloaded.
// Neither check rejects a later chunk of a step whose first chunk was admitted.
#pragma once

#include <chrono>
#include <cstdint>

#include "absl/status/status.h"
#include "server/scheduler/queue_delay_estimator.h"
#include "server/scheduler/queued_job.h"

namespace attnd {

// Rejects an arriving job if it would take the queue from `queued_bytes` past `max_queued_bytes`.
// An empty queue admits a job of any size, so that a retry can always succeed.
absl::Status CheckQueueBytes(const QueuedJob& queued, int64_t queued_bytes,
                             int64_t max_queued_bytes);

// Rejects a batched job whose estimated delay exceeds half of the time to its deadline, or exceeds
// `max_queue_time` in a long queue. The job must have its pages, since its cost is unknown before.
absl::Status CheckQueueDelay(const QueuedJob& queued, const QueueDelayEstimator& estimator,
                             std::chrono::milliseconds max_queue_time);

}  // namespace attnd
