// The interface between the scheduler and the operations that it runs.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/plan/batch_splitter.h"

namespace attnd {

// One call's work. The scheduler's executor calls Start, AcquirePages, GroupByPrefix, AddToBatch
// and Finish in that order, and never concurrently with a method of another job, so they may use
// the engine's state without locks. After an error, a cancellation or a missed deadline, it skips
// to Finish.
class Job {
 public:
  struct Properties {
    // Jobs that share the handle of a sequence or a block pool run one at a time, in arrival order.
    std::vector<absl::string_view> sequences;
    // The memory that the job holds while it is queued, which counts toward the queue's limit.
    int64_t queued_bytes = 0;
    // A step and its retries have the same key. A failed step does not abort its own retries.
    std::optional<size_t> idempotency_key;
  };

  Job() = default;
  explicit Job(Properties properties) : properties_(std::move(properties)) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  // Validates the job against the engine's state, and allocates its pages. If this fails, it must
  // have changed nothing, and Finish is not called.
  virtual absl::Status Start() = 0;
  // Returns whether the job's pages are resident on the device. It is polled until it returns true,
  // and other jobs run in between.
  virtual absl::StatusOr<bool> AcquirePages() { return true; }
  // Groups the job's entries by shared prefix. It is called once, when AcquirePages has returned
  // true, if batch_work() is not null.
  virtual void GroupByPrefix(CascadeFinder& /*finder*/) {}
  // Adds the next micro-batch, which costs about `cost_budget`, to `batch`. It is called only if
  // batch_work() is not null, and repeatedly until no work remains.
  virtual void AddToBatch(double /*cost_budget*/, Batch& /*batch*/) {}
  // Applies the job's effects if `status` is OK, and rolls back Start otherwise. Releases the job's
  // pages in either case, and returns the call's final status.
  virtual absl::Status Finish(absl::Status status) { return status; }

  // The work that AddToBatch hands out, or null if the job runs no batches. Its entries and costs
  // are valid after GroupByPrefix.
  virtual const BatchSplitter* batch_work() const { return nullptr; }
  const Properties& properties() const { return properties_; }

 private:
  const Properties properties_;
};

}  // namespace attnd
