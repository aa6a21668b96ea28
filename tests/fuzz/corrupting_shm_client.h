// A misbehaving shared-memory client for the fuzzer.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/net/shm_connection.h"
#include "server/transport/stream_session.h"

namespace attnd::fuzz {

// A shared-memory region surrounded by guard pages, so that an out-of-bounds access crashes.
class GuardedRegion {
 public:
  static constexpr int64_t kBytes = 8 << 10;
  // The region holds small finite values, except for 256 16-bit values at this offset. Those cover
  // the whole range of magnitudes and include NaN and infinity.
  static constexpr int64_t kSpecialValuesOffset = 2 << 10;

  GuardedRegion();

  // Restores the initial contents.
  void Reset();
  ShmRegionView region() const { return region_; }

 private:
  HostMemory memory_;
  ShmRegionView region_;
  std::string initial_contents_;
};

// Runs both sides of a shared-memory connection on one thread. The client side writes arbitrary
// bytes into the message buffer.
class CorruptingShmClient {
 public:
  CorruptingShmClient();

  // The next Exchange XORs `xor_mask` into the request's slot header, and then into the reply's.
  void SetHeaderCorruption(std::string xor_mask) { xor_mask_ = std::move(xor_mask); }
  // Returns the reply, or nullopt if the corruption hid a message or changed the reply's header.
  std::optional<std::string> Exchange(StreamSession& session, absl::string_view request);

 private:
  FileDescriptor client_socket_;
  FileDescriptor server_socket_;
  HostMemory message_buffer_;
  std::unique_ptr<ShmConnection> client_;
  std::unique_ptr<ShmConnection> server_;
  std::string xor_mask_;
  uint32_t sent_count_ = 0;
};

}  // namespace attnd::fuzz
