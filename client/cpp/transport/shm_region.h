// The client's side of a shared-memory channel's region, which holds the tensors of its calls.
#pragma once

#include <sys/types.h>

#include <memory>

#include "common/interval_allocator.h"
#include "common/mutex.h"
#include "common/system_info.h"
#include "proto/codec/codec.h"

namespace attnd {

// It must be owned by a shared_ptr, and stays mapped as long as any block is allocated.
// Thread-safe.
class ShmRegion : public std::enable_shared_from_this<ShmRegion> {
 public:
  using Block = std::shared_ptr<std::byte>;

  explicit ShmRegion(HostMemory memory);

  int64_t size() const { return static_cast<int64_t>(memory_.get_deleter().bytes); }
  // Returns a block that is aligned to 64 bytes, or null if no free interval is large enough.
  Block Allocate(int64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns whether the server can read `tensor` in place: it lies inside the region, is aligned,
  // and has no negative stride.
  bool ContainsTensor(const BatchedTensorView& tensor) const;
  // Returns the size of the staging block for `call`, which holds the inputs that must be copied,
  // and the output. The server never writes directly to the caller's memory, because it may still
  // write after the call has timed out.
  int64_t GetStagingBytes(const OutgoingCall& call) const;
  // Copies those inputs to `staging`, and records each tensor's location in the request. Returns
  // where the server will write the output. `staging` must be a block of GetStagingBytes(call).
  StepOutput StageTensors(OutgoingCall& call, std::byte* staging) const;

 private:
  // Also raises the request's `region_reach`, the number of region bytes in use, to cover `tensor`.
  void EncodeLocation(const BatchedTensorView& tensor, v1::Place& location,
                      v1::StreamRequest& request) const;

  const HostMemory memory_;
  const pid_t creator_pid_;
  Mutex mutex_;
  IntervalAllocator allocator_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd
