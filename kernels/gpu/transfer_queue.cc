#include "kernels/gpu/transfer_queue.h"

#include <cstring>

#include "common/status.h"

namespace attnd::gpu {

absl::StatusOr<std::unique_ptr<TransferQueue>> TransferQueue::Create(Device& device,
                                                                     int64_t chunk_bytes) {
  ATTND_ASSIGN_OR_RETURN(StagingRing ring,
                         StagingRing::Create(device, chunk_bytes, /*scratch_bytes=*/64));
  return std::unique_ptr<TransferQueue>(new TransferQueue(std::move(ring), chunk_bytes));
}

absl::Status TransferQueue::CopyAndWait(const PageStore& pages, std::span<const HostCopy> copies,
                                        Direction direction) {
  const MutexLock lock(mutex_);
  return ring_.RunAndDrain([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return SubmitChunks(pages, copies, direction);
  });
}

// Packs up to chunk_bytes_ into each submission. A copy is split at chunk and extent boundaries.
absl::Status TransferQueue::SubmitChunks(const PageStore& pages, std::span<const HostCopy> copies,
                                         Direction direction) {
  int64_t copied_bytes = 0;  // The progress within copies[0].
  while (!copies.empty()) {
    ATTND_ASSIGN_OR_RETURN(StagingRing::Slot* const slot, ring_.AcquireSlot());
    for (int64_t staged_bytes = 0; staged_bytes < chunk_bytes_ && !copies.empty();) {
      const auto [buffer, offset] = pages.Locate(copies[0].address + copied_bytes);
      const std::span<std::byte> remaining = copies[0].host.subspan(copied_bytes);
      const int64_t bytes =
          Min(std::ssize(remaining), Min(chunk_bytes_ - staged_bytes, buffer.bytes - offset));
      if (direction == Direction::kToDevice) {
        std::memcpy(slot->upload->mapped + staged_bytes, remaining.data(), bytes);
        // A later copy may overwrite an earlier one.
        if (staged_bytes > 0) slot->commands->InsertBarrier();
        slot->commands->CopyBuffer(*slot->upload, staged_bytes, buffer, offset, bytes);
      } else {
        slot->commands->CopyBuffer(buffer, offset, *slot->download, staged_bytes, bytes);
        slot->readbacks.push_back(
            {slot->download->mapped + staged_bytes,
             MutableTensorView::Dense(remaining.data(), DataType::kBool, {1, 1, bytes})});
      }
      staged_bytes += bytes;
      copied_bytes += bytes;
      if (bytes < std::ssize(remaining)) continue;
      copies = copies.subspan(1);
      copied_bytes = 0;
    }
    ATTND_RETURN_IF_ERROR(StagingRing::Submit(*slot));
  }
  return absl::OkStatus();
}

}  // namespace attnd::gpu
