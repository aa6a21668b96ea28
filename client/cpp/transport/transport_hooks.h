// The operations that the client library needs from a transport, besides those of Service.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "proto/api/steps.h"

namespace attnd {

// The chunk size for inputs that need no transfer. It only keeps one step from filling the engine's
// queue.
inline constexpr int64_t kMaxZeroCopyChunkBytes = 64 << 20;

// A Service that is a transport also derives from this class. For any other Service, such as an
// engine in the same process, the client library uses these default implementations. Thread-safe.
class TransportHooks {
 public:
  virtual ~TransportHooks() = default;

  // Returns the size, counting input and output tensors, above which `step` is split into chunks.
  virtual int64_t GetChunkBytes(const Step& /*step*/) { return INT64_MAX; }

  // Reports that the client no longer renews the sequence's lease, and will not release it.
  virtual void StopLeaseRenewal(const std::string& /*handle*/) {}

  // Returns whether a call that has timed out or was cancelled may still run after it has returned.
  virtual bool CanRunAbandonedCalls() { return false; }

  // Returns whether calls now use memory that is shared with a server in another process.
  virtual bool SharesMemory() { return false; }
  // Allocates from that memory, aligned to 64 bytes. Returns null if there is not enough.
  virtual std::shared_ptr<std::byte> AllocateShared(int64_t /*bytes*/) { return nullptr; }
};

}  // namespace attnd
