#include "client/cpp/transport/shm_channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/ascii.h"
#include "common/net/shm_connection.h"
#include "common/random_id.h"
#include "common/status.h"

namespace attnd {
namespace {

using Clock = std::chrono::steady_clock;

// Each connection keeps a staging block of this size, so that a decode step allocates nothing.
constexpr int64_t kReusableStagingBytes = 256 << 10;

}  // namespace

struct ShmChannel::PooledConnection {
  std::unique_ptr<FileDescriptor> socket;
  ShmConnection shm;
  ShmRegion::Block reusable_staging;  // It is null if the region was full.
  ShmRegion::Block active_staging;    // It holds the tensors of the call that is in flight.
  std::string reply_buffer;
  TimePoint idle_since;
  bool is_cancelled = false;
};

ShmChannel::ShmChannel(v1::OpenChannelResponse offer, std::chrono::milliseconds timeout)
    : offer_(std::move(offer)), timeout_(timeout) {}

ShmChannel::~ShmChannel() = default;

absl::StatusOr<std::shared_ptr<ShmChannel>> ShmChannel::Open(v1::OpenChannelResponse offer,
                                                             std::chrono::milliseconds timeout) {
  // The client nonce (`ticket`) is written to a local socket that the server names. Checking its
  // format prevents a remote server from sending arbitrary bytes to a socket on this machine.
  if (offer.ticket().size() != kRandomIdLength ||
      !std::ranges::all_of(offer.ticket(), absl::ascii_isxdigit)) {
    return absl::UnimplementedError("the server offers no shared memory");
  }
  std::shared_ptr<ShmChannel> channel(new ShmChannel(std::move(offer), timeout));
  ATTND_ASSIGN_OR_RETURN(ConnectionPtr connection, channel->CreateConnection());
  const MutexLock lock(channel->mutex_);
  channel->idle_connections_.push_back(std::move(connection));
  return channel;
}

absl::StatusOr<ShmChannel::ConnectionPtr> ShmChannel::CreateConnection() {
  auto socket = std::make_unique<FileDescriptor>();
  ATTND_ASSIGN_OR_RETURN(*socket, ConnectUnixSocket(offer_.socket(), SOCK_SEQPACKET));
  ATTND_RETURN_IF_ERROR(SendPacket(*socket, {offer_.ticket()}));
  ATTND_RETURN_IF_ERROR(WaitForReply(
      [&](TimePoint deadline) { return WaitUntilReadable(*socket, deadline).ok(); }, timeout_));
  // The handshake reply has the server nonce (`proof`) and the file descriptor of the message
  // buffer. The channel's first reply also has the file descriptor of the region.
  ATTND_ASSIGN_OR_RETURN(const Packet handshake_reply, ReceivePacket(*socket, Clock::now()));
  if (handshake_reply.text != offer_.proof() ||
      handshake_reply.descriptors.size() != (region_ == nullptr ? 2 : 1)) {
    return absl::PermissionDeniedError(
        "the shared-memory handshake reply does not match the server's offer");
  }
  if (region_ == nullptr) {
    ATTND_ASSIGN_OR_RETURN(HostMemory memory, MapSharedMemory(handshake_reply.descriptors[1]));
    region_ = std::make_shared<ShmRegion>(std::move(memory));
  }
  ATTND_ASSIGN_OR_RETURN(
      ShmConnection shm,
      ShmConnection::Open(ShmConnection::Side::kClient, *socket, handshake_reply.descriptors[0]));
  return std::make_unique<PooledConnection>(PooledConnection{
      std::move(socket), std::move(shm), region_->Allocate(kReusableStagingBytes)});
}

absl::StatusOr<ShmChannel::ConnectionPtr> ShmChannel::AcquireConnection() {
  MutexLock lock(mutex_);
  if (idle_connections_.empty()) {
    lock.Unlock();
    return CreateConnection();
  }
  ConnectionPtr connection = std::move(idle_connections_.back());
  idle_connections_.pop_back();
  return connection;
}

absl::Status ShmChannel::RunCalls(CallBatch& calls) {
  absl::StatusOr<ConnectionPtr> connection = AcquireConnection();
  MutexLock lock(mutex_);
  ReclaimAbandonedConnections(/*has_other_connection=*/connection.ok());
  if (is_closed_) return absl::UnavailableError("the shared-memory channel has closed");
  lock.Unlock();
  if (!connection.ok())
    return IsTimeoutOrCancellation(connection.status()) ? connection.status() : absl::OkStatus();

  absl::Status cancellation_status;
  absl::StatusOr<bool> has_run = true;
  while (has_run.value_or(false) && !calls.is_finished()) {
    cancellation_status = CancellationScope::CheckCancellation();
    if (!cancellation_status.ok()) break;
    has_run = RunNextCall(**connection, calls);
  }

  lock.Lock();
  if (has_run.ok()) {
    ReturnToPool(*std::move(connection));
  } else if (IsTimeoutOrCancellation(has_run.status())) {
    abandoned_connections_.push_back(*std::move(connection));
  }
  return has_run.ok() ? cancellation_status : has_run.status();
}

absl::StatusOr<bool> ShmChannel::RunNextCall(PooledConnection& connection, CallBatch& calls) {
  CallArena arena;
  OutgoingCall call{arena.CreateMessage<v1::StreamRequest>()};
  calls.encode_call(calls.success_count, call);
  call.request.set_timeout_us(std::chrono::microseconds(timeout_).count());
  const int64_t staging_bytes = region_->GetStagingBytes(call);
  connection.active_staging = staging_bytes <= kReusableStagingBytes && connection.reusable_staging
                                  ? connection.reusable_staging
                                  : region_->Allocate(staging_bytes);
  if (connection.active_staging == nullptr) return false;
  const StepOutput staged_output = region_->StageTensors(call, connection.active_staging.get());
  const bool is_sent = connection.shm.SendMessage(call.request, {});
  if (is_sent) {
    absl::Status status;
    // Only the first poll spins.
    std::chrono::microseconds spin_duration = connection.shm.peer_spin_duration();
    const auto receive_reply = [&](TimePoint deadline) {
      status = connection.shm.ReceiveMessage(std::exchange(spin_duration, {}), deadline,
                                             connection.reply_buffer);
      return !absl::IsDeadlineExceeded(status);
    };
    ATTND_RETURN_IF_ERROR(WaitForReply(receive_reply, timeout_));
    ATTND_RETURN_IF_ERROR(status);
  }
  // The server no longer uses the staging block, so it can be freed when this function returns.
  const ShmRegion::Block staging = std::move(connection.active_staging);
  if (!is_sent) return false;

  auto& response = arena.CreateMessage<v1::StreamResponse>();
  if (!response.ParseFromString(connection.reply_buffer)) return MalformedReplyError();
  // OUT_OF_RANGE means that the server's shared-memory budget is used up, or that the reply does
  // not fit in the message buffer.
  if (response.error().code() == static_cast<int>(absl::StatusCode::kOutOfRange)) return false;
  if (response.has_step()) {
    if (staged_output.out.bytes() > 0) CopyTensor(staged_output.out, call.output.out);
    if (staged_output.lse_bytes() > 0)
      std::memcpy(call.output.lse, staged_output.lse, staged_output.lse_bytes());
  }
  calls.RecordReply(response);
  return true;
}

void ShmChannel::ReturnToPool(ConnectionPtr connection) {
  connection->active_staging.reset();
  connection->idle_since = Clock::now();
  idle_connections_.push_back(std::move(connection));
}

void ShmChannel::ReclaimAbandonedConnections(bool has_other_connection) {
  for (ConnectionPtr& connection : std::exchange(abandoned_connections_, {})) {
    const absl::Status status =
        connection->shm.ReceiveMessage({}, Clock::now(), connection->reply_buffer);
    if (absl::IsDeadlineExceeded(status)) {
      // After this shutdown, the server cancels the call, and closes the connection once it has
      // stopped writing to the staging block.
      if (has_other_connection && !std::exchange(connection->is_cancelled, true))
        shutdown(connection->socket->get(), SHUT_WR);
      abandoned_connections_.push_back(std::move(connection));
    } else if (!connection->is_cancelled) {
      is_closed_ |= !status.ok();
      if (status.ok()) ReturnToPool(std::move(connection));
    }
  }
}

void ShmChannel::CloseIdleConnections(TimePoint cutoff) {
  const MutexLock lock(mutex_);
  ReclaimAbandonedConnections(/*has_other_connection=*/!idle_connections_.empty());
  if (idle_connections_.empty()) return;
  const auto first_kept = std::find_if(
      idle_connections_.begin(), idle_connections_.end() - 1,
      [&](const ConnectionPtr& connection) { return connection->idle_since >= cutoff; });
  idle_connections_.erase(idle_connections_.begin(), first_kept);
}

}  // namespace attnd
