#include "kernels/gpu/staging_ring.h"

#include "common/status.h"

namespace attnd::gpu {

absl::StatusOr<StagingRing> StagingRing::Create(Device& device, int64_t staging_bytes,
                                                int64_t scratch_bytes) {
  StagingRing ring(device);
  for (Slot& slot : ring.slots_) {
    ATTND_ASSIGN_OR_RETURN(slot.upload,
                           device.AllocateBuffer(staging_bytes, Buffer::Usage::kUpload));
    ATTND_ASSIGN_OR_RETURN(slot.download,
                           device.AllocateBuffer(staging_bytes, Buffer::Usage::kDownload));
    ATTND_ASSIGN_OR_RETURN(slot.commands, device.CreateCommandBuffer());
  }
  ATTND_ASSIGN_OR_RETURN(ring.scratch_,
                         device.AllocateBuffer(scratch_bytes, Buffer::Usage::kDevice));
  return ring;
}

absl::StatusOr<StagingRing::Slot*> StagingRing::AcquireSlot() {
  Slot& slot = slots_[next_slot_index_++ % slots_.size()];
  ATTND_RETURN_IF_ERROR(RetireSlot(slot));
  ATTND_RETURN_IF_ERROR(slot.commands->Begin());
  return &slot;
}

absl::StatusOr<bool> StagingRing::GrowBuffer(std::unique_ptr<Buffer>& buffer, int64_t bytes,
                                             Buffer::Usage usage) {
  if (bytes <= buffer->bytes) return false;
  ATTND_RETURN_IF_ERROR(Drain());
  // Grow by an extra 50%, so that a growing context does not reallocate at every step.
  const int64_t padded_bytes = Min(bytes + bytes / 2, device_->max_buffer_bytes());
  ATTND_ASSIGN_OR_RETURN(buffer, device_->AllocateBuffer(Max(bytes, padded_bytes), usage));
  return true;
}

absl::Status StagingRing::WriteDescriptors(Slot& slot, const PageStore& pages,
                                           absl::FunctionRef<void(DescriptorWriter&)> write) {
  for (bool has_grown = true; has_grown;) {
    slot.readbacks.clear();
    DescriptorWriter writer(pages, *slot.upload, *slot.download, *scratch_);
    write(writer);
    ATTND_ASSIGN_OR_RETURN(
        const bool upload_grew,
        GrowBuffer(slot.upload, writer.upload.used_bytes(), Buffer::Usage::kUpload));
    ATTND_ASSIGN_OR_RETURN(
        const bool download_grew,
        GrowBuffer(slot.download, writer.download.used_bytes(), Buffer::Usage::kDownload));
    ATTND_ASSIGN_OR_RETURN(
        const bool scratch_grew,
        GrowBuffer(scratch_, writer.scratch.used_bytes(), Buffer::Usage::kDevice));
    has_grown = upload_grew || download_grew || scratch_grew;
  }
  return absl::OkStatus();
}

absl::Status StagingRing::Submit(Slot& slot) {
  ATTND_RETURN_IF_ERROR(slot.commands->Submit());
  slot.is_in_flight = true;
  return absl::OkStatus();
}

absl::Status StagingRing::SubmitAndRestart(Slot& slot) {
  ATTND_RETURN_IF_ERROR(Submit(slot));
  ATTND_RETURN_IF_ERROR(WaitForSlot(slot));
  return slot.commands->Begin();
}

absl::Status StagingRing::WaitForSlot(Slot& slot) {
  slot.is_in_flight = false;
  ATTND_ASSIGN_OR_RETURN(const CommandBuffer::Timings timings, slot.commands->Wait());
  timings_.before_timestamp += timings.before_timestamp;
  timings_.after_timestamp += timings.after_timestamp;
  return absl::OkStatus();
}

absl::Status StagingRing::RetireSlot(Slot& slot) {
  const bool was_submitted = slot.is_in_flight;
  absl::Status status = was_submitted ? WaitForSlot(slot) : absl::OkStatus();
  for (const auto& [source, destination] : slot.readbacks) {
    if (was_submitted && status.ok())
      CopyTensor(TensorView::Dense(source, destination.type, destination.shape), destination);
  }
  slot.readbacks.clear();
  return status;
}

absl::Status StagingRing::RunAndDrain(absl::FunctionRef<absl::Status()> submit) {
  const absl::Status status = submit();
  const absl::Status drain_status = Drain();
  return drain_status.ok() ? status : drain_status;
}

absl::Status StagingRing::Drain() {
  absl::Status status;
  for (size_t i = 0; i < slots_.size(); ++i)
    status.Update(RetireSlot(slots_[(next_slot_index_ + i) % slots_.size()]));
  return status;
}

}  // namespace attnd::gpu
