// The thread that transfers pages between the device and the host tier.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "common/mutex.h"
#include "common/system_info.h"
#include "proto/api/service.h"
#include "server/offload/residency.h"

namespace attnd {

// Owns the host pool's memory, and runs transfers in FIFO order on its own thread, so that the
// executor can meanwhile run the steps of other sequences. It is thread-safe.
class CopyWorker {
 public:
  // `on_progress` is called on the worker thread after some transfers have completed.
  CopyWorker(Backend& backend, HostMemory host_pool, std::function<void()> on_progress);

  void EnqueueTransfer(const PageTransfer& transfer) ABSL_LOCKS_EXCLUDED(mutex_);
  // Once a transfer has failed, this always returns DATA_LOSS.
  absl::StatusOr<int64_t> GetCompletedTransferCount() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the total bytes and time of the completed transfers of one kind.
  Traffic GetTransferStats(PageTransfer::Kind kind) const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void RunWorkerLoop(const std::stop_token& stop) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status RunTransfers(PageTransfer::Kind kind, const std::vector<PageCopy>& copies);

  Backend& backend_;
  const HostMemory host_pool_;
  const std::function<void()> on_progress_;

  mutable Mutex mutex_;
  std::condition_variable_any transfer_enqueued_;
  std::deque<PageTransfer> queue_ ABSL_GUARDED_BY(mutex_);
  int64_t completed_count_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Traffic stats_by_kind_[3] ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;  // Declared last, so that it stops before the other members are destroyed.
};

}  // namespace attnd
