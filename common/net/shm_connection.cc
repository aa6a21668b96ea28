#include "common/net/shm_connection.h"

#include <poll.h>
#include <sched.h>

#include <algorithm>

#include "common/status.h"

namespace attnd {

absl::StatusOr<ShmConnection> ShmConnection::Open(Side side, const FileDescriptor& socket,
                                                  const FileDescriptor& message_buffer) {
  static_assert(2 * sizeof(MessageSlot) <= kMessageBufferBytes &&
                std::atomic<uint32_t>::is_always_lock_free);
  ATTND_ASSIGN_OR_RETURN(HostMemory mapping, MapSharedMemory(message_buffer));
  if (const size_t mapped_bytes = mapping.get_deleter().bytes;
      mapped_bytes != kMessageBufferBytes) {
    return absl::InternalError(absl::StrFormat("the message buffer has %d bytes; expected %d",
                                               mapped_bytes, kMessageBufferBytes));
  }
  return ShmConnection(side, socket, std::move(mapping));
}

ShmConnection::ShmConnection(Side side, const FileDescriptor& socket, HostMemory message_buffer)
    : socket_(&socket),
      message_buffer_(std::move(message_buffer)),
      outgoing_(reinterpret_cast<MessageSlot*>(message_buffer_.get()) +
                (side == Side::kClient ? 0 : 1)),
      incoming_(reinterpret_cast<MessageSlot*>(message_buffer_.get()) +
                (side == Side::kClient ? 1 : 0)) {}

bool ShmConnection::SendMessage(const google::protobuf::MessageLite& message,
                                std::chrono::microseconds spin_duration) {
  const size_t size = message.ByteSizeLong();
  if (size > kMaxMessageBytes) return false;
  message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(outgoing_->bytes));
  outgoing_->size.store(size, std::memory_order_relaxed);
  outgoing_->sender_core.store(sched_getcpu(), std::memory_order_relaxed);
  outgoing_->spin_duration_us.store(spin_duration.count(), std::memory_order_relaxed);
  // This store and the next load are sequentially consistent, as are those in ReceiveMessage. So
  // either the receiver sees the message, or the sender sees that the receiver is sleeping.
  outgoing_->message_count = ++sent_count_;
  // If the peer has disconnected, the next ReceiveMessage reports it.
  if (outgoing_->is_receiver_sleeping != 0) SendPacket(*socket_, {"!"}).IgnoreError();
  return true;
}

bool ShmConnection::HasMessage() const { return incoming_->message_count != received_count_; }

bool ShmConnection::SpinForMessage(std::chrono::microseconds spin_duration) const {
  // If the peer last ran on this core, spinning would keep it from running.
  if (incoming_->sender_core.load(std::memory_order_relaxed) == sched_getcpu()) return false;
  const auto deadline = std::chrono::steady_clock::now() + spin_duration;
  while (!HasMessage()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
  }
  return true;
}

absl::Status ShmConnection::ReceiveMessage(std::chrono::microseconds spin_duration,
                                           Deadline deadline, std::string& message) {
  if (!SpinForMessage(spin_duration)) {
    incoming_->is_receiver_sleeping = 1;
    while (!HasMessage()) {
      if (const auto wakeup = ReceivePacket(*socket_, deadline); !wakeup.ok() && !HasMessage())
        return wakeup.status();
    }
    incoming_->is_receiver_sleeping.store(0, std::memory_order_relaxed);
  }
  received_count_ = incoming_->message_count;
  message.assign(incoming_->bytes, std::min<size_t>(incoming_->size, kMaxMessageBytes));
  return absl::OkStatus();
}

std::chrono::microseconds ShmConnection::peer_spin_duration() const {
  return std::chrono::microseconds(incoming_->spin_duration_us);
}

bool ShmConnection::IsClosed() const {
  pollfd event{socket_->get(), POLLRDHUP};
  return poll(&event, 1, 0) > 0;
}

}  // namespace attnd
