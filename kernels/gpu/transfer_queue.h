// Copies of cache pages between the host and a GPU.
#pragma once

#include <memory>
#include <span>

#include "common/mutex.h"
#include "kernels/core/backend.h"
#include "kernels/gpu/staging_ring.h"

namespace attnd::gpu {

// Copies between the page pool and host memory. It has its own staging ring, so that batches can
// run during a copy. Thread-safe.
class TransferQueue {
 public:
  // `chunk_bytes` is the maximum size of one submission. `device` must outlive the queue.
  static absl::StatusOr<std::unique_ptr<TransferQueue>> Create(Device& device, int64_t chunk_bytes);

  enum class Direction : uint8_t { kToHost, kToDevice };

  // Performs `copies` in order, and blocks until they have finished.
  absl::Status CopyAndWait(const PageStore& pages, std::span<const HostCopy> copies,
                           Direction direction) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  TransferQueue(StagingRing ring, int64_t chunk_bytes)
      : chunk_bytes_(chunk_bytes), ring_(std::move(ring)) {}

  absl::Status SubmitChunks(const PageStore& pages, std::span<const HostCopy> copies,
                            Direction direction) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t chunk_bytes_;
  Mutex mutex_;
  StagingRing ring_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd::gpu
