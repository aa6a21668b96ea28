#include "tests/fuzz/corrupting_shm_client.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "proto/codec/request_parser.h"
#include "tests/fuzz/check_invariant.h"
#include "tests/fuzz/messages.h"

namespace attnd::fuzz {
namespace {

constexpr int64_t kGuardBytes = int64_t{1} << 32;
constexpr size_t kHeaderWordCount = 5;

// XORs the slot's header with the start of `xor_mask`, and removes the bytes that it used.
void CorruptHeader(absl::string_view& xor_mask, ShmConnection::MessageSlot& slot) {
  uint32_t mask_words[kHeaderWordCount] = {};
  xor_mask.remove_prefix(xor_mask.copy(reinterpret_cast<char*>(mask_words), sizeof mask_words));
  slot.size ^= mask_words[0];
  slot.message_count ^= mask_words[1];
  slot.is_receiver_sleeping ^= mask_words[2];
  slot.sender_core ^= static_cast<int32_t>(mask_words[3]);
  slot.spin_duration_us ^= mask_words[4];
}

}  // namespace

GuardedRegion::GuardedRegion()
    : memory_(MapHostMemory(2 * kGuardBytes).value()),
      initial_contents_(GenerateFiniteFloatBytes(kBytes)) {
  // If a page is larger than the region, only the region's end is adjacent to a guard page.
  const int64_t accessible_bytes = RoundUp(kBytes, sysconf(_SC_PAGESIZE));
  std::byte* const end = memory_.get() + kGuardBytes;
  CheckInvariant(
      mprotect(memory_.get(), 2 * kGuardBytes, PROT_NONE) == 0 &&
          mprotect(end - accessible_bytes, accessible_bytes, PROT_READ | PROT_WRITE) == 0,
      "mprotect succeeds");
  region_ = {end - kBytes, end};
  for (int high_byte = 0; high_byte < 256; ++high_byte)
    initial_contents_.replace(kSpecialValuesOffset + 2 * high_byte, 2,
                              {'\x80', static_cast<char>(high_byte)});
}

void GuardedRegion::Reset() { std::memcpy(region_.data(), initial_contents_.data(), kBytes); }

CorruptingShmClient::CorruptingShmClient() {
  int sockets[2];
  CheckInvariant(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, sockets) == 0,
                 "socketpair succeeds");
  client_socket_ = FileDescriptor(sockets[0]);
  server_socket_ = FileDescriptor(sockets[1]);
  const FileDescriptor message_buffer =
      CreateSharedMemory(ShmConnection::kMessageBufferBytes).value();
  message_buffer_ = MapSharedMemory(message_buffer).value();
  client_ = std::make_unique<ShmConnection>(
      ShmConnection::Open(ShmConnection::Side::kClient, client_socket_, message_buffer).value());
  server_ = std::make_unique<ShmConnection>(
      ShmConnection::Open(ShmConnection::Side::kServer, server_socket_, message_buffer).value());
}

std::optional<std::string> CorruptingShmClient::Exchange(StreamSession& session,
                                                         absl::string_view request) {
  const std::string full_mask = std::exchange(xor_mask_, {});
  absl::string_view xor_mask = full_mask;
  auto* const slots = reinterpret_cast<ShmConnection::MessageSlot*>(message_buffer_.get());
  slots[0].size = request.copy(slots[0].bytes, ShmConnection::kMaxMessageBytes);
  slots[0].message_count = ++sent_count_;
  CorruptHeader(xor_mask, slots[0]);

  // The deadline is in the past, so neither side blocks if the corruption has hidden a message.
  std::string bytes;
  if (!server_->ReceiveMessage({}, Deadline(), bytes).ok()) return std::nullopt;
  bool is_reply_sent = false;
  const absl::Status status =
      session.ServeRequest([&](v1::StreamRequest& parsed) { return ParseRequest(bytes, parsed); },
                           [&](v1::StreamResponse& response, Payload&) {
                             is_reply_sent = server_->SendMessage(response, {});
                           });
  CheckInvariant(status.ok(), "only an invalid auth token ends a session", status.message());

  const bool is_reply_corrupted = !xor_mask.empty();
  CorruptHeader(xor_mask, slots[1]);
  const bool is_reply_received = client_->ReceiveMessage({}, Deadline(), bytes).ok();
  if (!is_reply_sent || !is_reply_received || is_reply_corrupted) return std::nullopt;
  return bytes;
}

}  // namespace attnd::fuzz
