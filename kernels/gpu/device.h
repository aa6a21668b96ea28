// The interface to a GPU's memory and command queue, independent of the driver API.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/gpu/descriptors.h"

namespace attnd::gpu {

// An opaque handle to a compiled kernel. Each backend derives its own type from this one.
struct Pipeline {};

// An allocation that kernels can address.
class Buffer {
 public:
  enum class Usage : uint8_t {
    kDevice,    // Device memory that is not mapped.
    kUpload,    // Mapped for writing only. It is device memory if the host can write to that.
    kDownload,  // Mapped, cached host memory.
  };

  virtual ~Buffer() = default;

  int64_t bytes = 0;
  descriptor::Address address = 0;
  std::byte* mapped = nullptr;  // Null for Usage::kDevice.
};

// Records and runs one submission at a time: call Begin, record commands, then call Submit and
// Wait. A submission starts after all earlier submissions to the device have finished.
class CommandBuffer {
 public:
  // A submission's device time, split at the call to WriteTimestamp.
  struct Timings {
    std::chrono::nanoseconds before_timestamp{0};
    std::chrono::nanoseconds after_timestamp{0};
  };

  virtual ~CommandBuffer() = default;

  virtual absl::Status Begin() = 0;
  // Runs a grid of grid_x × grid_y workgroups. `pipeline` must belong to the same device.
  virtual void Dispatch(const Pipeline& pipeline, descriptor::DispatchArgs args, uint32_t grid_x,
                        uint32_t grid_y) = 0;
  virtual void CopyBuffer(const Buffer& source, int64_t source_offset, const Buffer& destination,
                          int64_t destination_offset, int64_t bytes) = 0;
  // Makes later commands wait for earlier ones. Commands may otherwise run concurrently.
  virtual void InsertBarrier() = 0;
  // May be called at most once per submission. The default timestamp is at the end.
  virtual void WriteTimestamp() = 0;
  virtual absl::Status Submit() = 0;
  // Blocks until the submission ends. Succeeds only if the device executed it.
  virtual absl::StatusOr<Timings> Wait() = 0;
};

// A thread-safe device, which must outlive the objects that it creates. Calls on it and on those
// objects return RESOURCE_EXHAUSTED when memory runs out, and DATA_LOSS for other driver failures.
class Device {
 public:
  virtual ~Device() = default;

  virtual const std::string& name() const = 0;
  virtual int64_t memory_bytes() const = 0;
  virtual int64_t max_buffer_bytes() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Buffer>> AllocateBuffer(int64_t bytes,
                                                                 Buffer::Usage usage) = 0;
  virtual absl::StatusOr<std::unique_ptr<CommandBuffer>> CreateCommandBuffer() = 0;
};

}  // namespace attnd::gpu
