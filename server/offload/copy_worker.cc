#include "server/offload/copy_worker.h"

#include <chrono>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"

namespace attnd {
namespace {

// Progress is reported after about this many bytes, which take a few milliseconds to copy.
constexpr int64_t kTransferBatchBytes = 32 << 20;

}  // namespace

CopyWorker::CopyWorker(Backend& backend, HostMemory host_pool, std::function<void()> on_progress)
    : backend_(backend),
      host_pool_(std::move(host_pool)),
      on_progress_(std::move(on_progress)),
      thread_([this](const std::stop_token& stop) { RunWorkerLoop(stop); }) {}

void CopyWorker::EnqueueTransfer(const PageTransfer& transfer) {
  const MutexLock lock(mutex_);
  queue_.push_back(transfer);
  if (queue_.size() == 1) transfer_enqueued_.notify_one();
}

absl::StatusOr<int64_t> CopyWorker::GetCompletedTransferCount() const {
  const MutexLock lock(mutex_);
  if (!status_.ok()) return status_;
  return completed_count_;
}

Traffic CopyWorker::GetTransferStats(PageTransfer::Kind kind) const {
  const MutexLock lock(mutex_);
  return stats_by_kind_[std::to_underlying(kind)];
}

void CopyWorker::RunWorkerLoop(const std::stop_token& stop) {
  const auto has_transfers = [&]()
                                 ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !queue_.empty(); };
  MutexLock lock(mutex_);
  while (transfer_enqueued_.wait(lock, stop, has_transfers) && !stop.stop_requested()) {
    // Consecutive transfers of one kind go to the backend in one call.
    const PageTransfer::Kind kind = queue_.front().kind;
    std::vector<PageCopy> copies;
    int64_t bytes = 0;
    while (!queue_.empty() && queue_.front().kind == kind && bytes < kTransferBatchBytes) {
      bytes += copies.emplace_back(queue_.front().copy).bytes;
      queue_.pop_front();
    }
    lock.Unlock();
    const auto start_time = std::chrono::steady_clock::now();
    const absl::Status status = RunTransfers(kind, copies);
    lock.Lock();
    stats_by_kind_[std::to_underlying(kind)].Add(bytes,
                                                 std::chrono::steady_clock::now() - start_time);
    completed_count_ += std::ssize(copies);
    if (!status.ok()) {
      status_.Update(absl::DataLossError(
          absl::StrCat("pages were lost between the device and the host: ", status.message())));
    }
    lock.Unlock();
    on_progress_();
    lock.Lock();
  }
}

absl::Status CopyWorker::RunTransfers(PageTransfer::Kind kind,
                                      const std::vector<PageCopy>& copies) {
  std::vector<HostCopy> host_copies;
  for (const auto& [source, destination, bytes] : copies) {
    const auto size = static_cast<size_t>(bytes);
    if (kind == PageTransfer::Kind::kWithinHost) {
      std::memmove(host_pool_.get() + destination, host_pool_.get() + source, size);
    } else if (kind == PageTransfer::Kind::kToHost) {
      host_copies.push_back({source, {host_pool_.get() + destination, size}});
    } else {
      host_copies.push_back({destination, {host_pool_.get() + source, size}});
    }
  }
  return kind == PageTransfer::Kind::kToHost ? backend_.Download(host_copies)
                                             : backend_.Upload(host_copies);
}

}  // namespace attnd
