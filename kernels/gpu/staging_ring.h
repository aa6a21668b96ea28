// Double-buffered staging of the data that passes between the host and a GPU.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/gpu/descriptor_writer.h"

namespace attnd::gpu {

// A ring of two staging slots. While the device runs one slot's submission, the host reads the
// previous results from the other slot and writes the next inputs to it. Not thread-safe.
class StagingRing {
 public:
  // The buffers and commands of one submission.
  struct Slot {
    std::unique_ptr<Buffer> upload;
    std::unique_ptr<Buffer> download;
    std::unique_ptr<CommandBuffer> commands;
    std::vector<Readback> readbacks;
    bool is_in_flight = false;
  };

  // The sizes are initial ones, since WriteDescriptors grows the buffers. `device` must outlive the
  // ring.
  static absl::StatusOr<StagingRing> Create(Device& device, int64_t staging_bytes,
                                            int64_t scratch_bytes);

  // Waits for the next slot's previous submission, copies out its readbacks, and returns the slot
  // with its command buffer ready for recording.
  absl::StatusOr<Slot*> AcquireSlot();
  // Calls `write` with a writer for the slot's buffers. If a buffer was too small, grows it and
  // calls `write` again.
  absl::Status WriteDescriptors(Slot& slot, const PageStore& pages,
                                absl::FunctionRef<void(DescriptorWriter&)> write);
  // Submits the slot's recorded commands without waiting.
  static absl::Status Submit(Slot& slot);
  // Submits the slot's commands, waits for them, and starts recording again. The contents of the
  // slot's buffers and its pending readbacks are preserved.
  absl::Status SubmitAndRestart(Slot& slot);
  // Calls `submit`, waits for every submission that it started, and copies out the readbacks of
  // those that succeeded.
  absl::Status RunAndDrain(absl::FunctionRef<absl::Status()> submit);

  // The total device time of all completed submissions.
  const CommandBuffer::Timings& timings() const { return timings_; }

 private:
  explicit StagingRing(Device& device) : device_(&device) {}

  // Retires every slot, oldest first.
  absl::Status Drain();
  absl::Status WaitForSlot(Slot& slot);
  // Waits for the slot if it is in flight, and copies out its readbacks if it succeeded.
  absl::Status RetireSlot(Slot& slot);
  // Replaces `buffer` if it is smaller than `bytes`, and returns whether it did.
  absl::StatusOr<bool> GrowBuffer(std::unique_ptr<Buffer>& buffer, int64_t bytes,
                                  Buffer::Usage usage);

  Device* device_;
  std::array<Slot, 2> slots_;
  size_t next_slot_index_ = 0;
  // The slots share this buffer, because submissions do not overlap on the device.
  std::unique_ptr<Buffer> scratch_;
  CommandBuffer::Timings timings_;
};

}  // namespace attnd::gpu
