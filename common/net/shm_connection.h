// Request and reply messages between two processes on one machine, through shared memory.
#pragma once

#include <atomic>
#include <chrono>
#include <string>

#include "common/net/unix_socket.h"
#include "google/protobuf/message_lite.h"

namespace attnd {

// One side of a shared-memory connection, which carries one call at a time. It consists of a shared
// message buffer, with one message slot for each direction, and a Unix socket. The socket wakes a
// sleeping receiver and reports a disconnection. Neither side trusts the buffer's contents.
//
// In the handshake, the client connects and sends the client nonce that it got from OpenChannel.
// The server replies with the server nonce and the message buffer's descriptor. On a client's first
// connection, the reply also has the descriptor of the shared region that holds its tensors.
//
// Only IsClosed is thread-safe.
class ShmConnection {
 public:
  enum class Side : uint8_t { kClient, kServer };

  static constexpr int64_t kMessageBufferBytes = 512 << 10;
  static constexpr size_t kMaxMessageBytes = kMessageBufferBytes / 2 - 128;

  // Holds the latest message in one direction. The client writes the first slot of the buffer, and
  // the server the second.
  struct MessageSlot {
    alignas(64) std::atomic<uint32_t> is_receiver_sleeping;
    // The remaining fields share a cache line with the start of the message.
    alignas(64) std::atomic<uint32_t> message_count;  // Incrementing it publishes a message.
    std::atomic<uint32_t> size;
    std::atomic<int32_t> sender_core;
    std::atomic<uint32_t> spin_duration_us;
    char bytes[kMaxMessageBytes];
  };

  // Maps `message_buffer`. `socket` must outlive the connection.
  static absl::StatusOr<ShmConnection> Open(Side side, const FileDescriptor& socket,
                                            const FileDescriptor& message_buffer);

  // Returns false, and sends nothing, if the message exceeds kMaxMessageBytes. The peer must have
  // received the previous message. `spin_duration` tells the peer how long to spin, before it
  // sleeps, when it next waits for a message.
  bool SendMessage(const google::protobuf::MessageLite& message,
                   std::chrono::microseconds spin_duration);

  // Waits for the peer's next message, spinning for at most `spin_duration` and then sleeping, and
  // copies it to `message`. Returns UNAVAILABLE if the peer has disconnected, or DEADLINE_EXCEEDED.
  absl::Status ReceiveMessage(std::chrono::microseconds spin_duration, Deadline deadline,
                              std::string& message);

  // The `spin_duration` that the peer sent with its last message.
  std::chrono::microseconds peer_spin_duration() const;

  // Returns whether the peer has closed the socket, or this side has shut it down for reading.
  bool IsClosed() const;

 private:
  ShmConnection(Side side, const FileDescriptor& socket, HostMemory message_buffer);

  bool HasMessage() const;
  // Returns whether a message arrived within `spin_duration`.
  bool SpinForMessage(std::chrono::microseconds spin_duration) const;

  const FileDescriptor* socket_;
  HostMemory message_buffer_;
  MessageSlot* outgoing_;
  MessageSlot* incoming_;
  uint32_t sent_count_ = 0;
  uint32_t received_count_ = 0;
};

}  // namespace attnd
