#include "server/transport/shm/shm_server.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>

#include "absl/cleanup/cleanup.h"
#include "common/random_id.h"
#include "common/status.h"
#include "proto/codec/request_parser.h"
#include "server/transport/listen_socket.h"
#include "server/transport/process_limits.h"
#include "server/transport/stream_session.h"

namespace attnd {
namespace {

using std::chrono::microseconds;

// Beyond this count, the oldest offer is dropped. Clients on other machines never connect.
constexpr size_t kMaxPendingChannelCount = 1024;
// A region's usage is rounded up to a multiple of this.
constexpr int64_t kUsageGranularityBytes = 1 << 20;
constexpr std::chrono::seconds kHandshakeTimeout{2};
// This is about the cost of a sleep and a wake-up. A longer spin would take a core from a frontend.
constexpr microseconds kShortSpinDuration{30};
// A client spins for this long if a core is spare. A wake-up adds little to a longer step.
constexpr microseconds kLongSpinDuration{1000};

absl::StatusOr<FileDescriptor> ListenOnSocketFile(const std::string& path) {
  if (!path.starts_with('/'))
    return InvalidArgumentError("shared_memory is %s; expected auto, off or an absolute path",
                                EscapeForMessage(path));
  ATTND_ASSIGN_OR_RETURN(FileDescriptor listener, ListenOnPath(path, SOCK_SEQPACKET));
  // Frontends may run as other users. The client nonce authenticates them, not the file mode.
  if (chmod(path.c_str(), 0666) == 0) return listener;
  return absl::ErrnoToStatus(errno, "socket " + EscapeForMessage(path));
}

}  // namespace

struct ShmServer::Channel {
  ~Channel() { server.region_usage_.Subtract(tenant, charged_bytes); }

  ShmServer& server;
  Authenticator authenticator;
  std::string server_nonce;
  // The members below are written with the server's mutex held. `tenant` and `region_file` are
  // written only by the first connection's handshake, so they can be read without the mutex.
  std::string tenant;
  FileDescriptor region_file{-1};
  // It covers `charged_bytes`. Mapping whole regions would take 1 GiB of address space per client.
  std::shared_ptr<const HostMemory> mapping;
  std::atomic<int64_t> charged_bytes = 0;  // The usage that is charged to the tenant.
};

absl::StatusOr<std::unique_ptr<ShmServer>> ShmServer::Start(const std::string& socket_option,
                                                            Options options, Handlers& handlers,
                                                            RequestMemoryBudget& memory_budget) {
  if (socket_option == "off") return nullptr;
  ATTND_RETURN_IF_ERROR(
      CheckRange("shared_memory_size", options.region_bytes, 1 << 20, int64_t{64} << 30));
  options.total_region_bytes = Max(options.total_region_bytes, options.region_bytes);
  const bool is_abstract = socket_option == "auto";
  const std::string socket_name = is_abstract ? "@attnd-" + GenerateRandomId() : socket_option;
  ATTND_ASSIGN_OR_RETURN(FileDescriptor listener,
                         is_abstract ? ListenOnUnixSocket(socket_name, SOCK_SEQPACKET)
                                     : ListenOnSocketFile(socket_name));
  return std::unique_ptr<ShmServer>(
      new ShmServer(socket_name, options, std::move(listener), handlers, memory_budget));
}

ShmServer::ShmServer(std::string socket_name, Options options, FileDescriptor listener,
                     Handlers& handlers, RequestMemoryBudget& memory_budget)
    : socket_name_(std::move(socket_name)),
      options_(options),
      listener_(std::move(listener)),
      handlers_(handlers),
      memory_budget_(memory_budget),
      accept_thread_(&ShmServer::AcceptConnections, this) {}

ShmServer::~ShmServer() {
  if (socket_name_.starts_with('/')) unlink(socket_name_.c_str());
  is_stopping_ = true;
  shutdown(listener_.get(), SHUT_RDWR);
  accept_thread_.join();
  MutexLock lock(mutex_);
  // The write side stays open until each thread exits, because a client interprets a closed socket
  // to mean that the server no longer accesses its region.
  for (const int fd : connection_fds_) shutdown(fd, SHUT_RD);
  connection_closed_.wait(
      lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return connection_fds_.empty(); });
}

void ShmServer::OfferChannel(Authenticator authenticator, v1::OpenChannelResponse& response) {
  response.set_socket(socket_name_);
  response.set_ticket(GenerateRandomId());
  response.set_proof(GenerateRandomId());
  const MutexLock lock(mutex_);
  if (pending_channels_.size() == kMaxPendingChannelCount) pending_channels_.pop_front();
  // Entries of closed channels are removed in bulk, once they are at least half of the map.
  if (channels_by_client_nonce_.size() >
      2 * (options_.max_connection_count + kMaxPendingChannelCount)) {
    absl::erase_if(channels_by_client_nonce_,
                   [](const auto& entry) { return entry.second.expired(); });
  }
  channels_by_client_nonce_[response.ticket()] = pending_channels_.emplace_back(
      new Channel{*this, std::move(authenticator), response.proof()});
}

void ShmServer::AcceptConnections() {
  while (WaitUntilReadable(listener_, Deadline::max()).ok() && !is_stopping_) {
    FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    const int fd = socket.get();
    if (fd < 0) {
      // No descriptor is free. The listener stays readable, so retrying at once would busy-loop.
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      continue;
    }
    const MutexLock lock(mutex_);
    if (std::ssize(connection_fds_) == options_.max_connection_count ||
        IsReservedDescriptor(socket) || !HasAddressSpaceForThread()) {
      continue;
    }
    try {
      std::thread([this, socket = std::move(socket)] {
        pthread_setname_np(pthread_self(), "attnd-shm");
        RunConnection(socket).IgnoreError();
        const MutexLock exit_lock(mutex_);
        connection_fds_.erase(socket.get());
        connection_closed_.notify_all();
      }).detach();
      connection_fds_.insert(fd);
    } catch (const std::system_error&) {
      continue;  // No thread could be started. The socket is closed, so the client uses gRPC.
    }
  }
}

absl::StatusOr<std::shared_ptr<ShmServer::Channel>> ShmServer::JoinChannel(
    const std::string& client_nonce, Packet& handshake_reply) {
  const MutexLock lock(mutex_);
  const auto entry = channels_by_client_nonce_.find(client_nonce);
  std::shared_ptr<Channel> channel =
      entry == channels_by_client_nonce_.end() ? nullptr : entry->second.lock();
  if (channel == nullptr) return absl::UnauthenticatedError("the client nonce is unknown");
  handshake_reply.text = channel->server_nonce;
  CallContext context;
  ATTND_RETURN_IF_ERROR(Authenticator(channel->authenticator).Authenticate(context));
  const bool is_first_connection = std::erase(pending_channels_, channel) > 0;
  if (!is_first_connection) return channel;
  channel->tenant = context.tenant;
  ATTND_ASSIGN_OR_RETURN(channel->region_file, CreateSharedMemory(options_.region_bytes));
  const FileDescriptor& duplicate = handshake_reply.descriptors.emplace_back(
      fcntl(channel->region_file.get(), F_DUPFD_CLOEXEC, 0));
  if (duplicate.get() < 0)
    return absl::ErrnoToStatus(errno, "cannot duplicate the shared region's descriptor");
  return channel;
}

absl::StatusOr<ShmRegionView> ShmServer::MapRegionPrefix(
    Channel& channel, int64_t used_bytes, std::shared_ptr<const HostMemory>& mapping) {
  const auto get_mapped_bytes = [](const std::shared_ptr<const HostMemory>& memory) {
    return memory == nullptr ? 0 : static_cast<int64_t>(memory->get_deleter().bytes);
  };
  used_bytes = std::clamp<int64_t>(used_bytes, 1, options_.region_bytes);
  if (used_bytes > Min(channel.charged_bytes, get_mapped_bytes(mapping))) {
    const MutexLock lock(mutex_);
    const int64_t new_bytes =
        Max(channel.charged_bytes,
            Min(RoundUp(used_bytes, kUsageGranularityBytes), options_.region_bytes));
    const int64_t added_bytes = new_bytes - channel.charged_bytes;
    if (added_bytes > 0 &&
        !region_usage_.TryAdd(channel.tenant, added_bytes, options_.total_region_bytes)) {
      return absl::OutOfRangeError(absl::StrFormat(
          "the call needs %d more bytes of shared memory, and this tenant uses %d of the server's "
          "%d; use gRPC",
          added_bytes, region_usage_.GetUsage(channel.tenant), options_.total_region_bytes));
    }
    if (new_bytes > get_mapped_bytes(channel.mapping)) {
      // Other connections may still use the region's older mappings. Rounding up to a power of two
      // bounds their total size.
      const int64_t mapped_bytes =
          Min(static_cast<int64_t>(std::bit_ceil<uint64_t>(new_bytes)), options_.region_bytes);
      const absl::Status status = CheckAddressSpace(mapped_bytes);
      absl::StatusOr<HostMemory> new_mapping =
          status.ok() ? MapSharedMemory(channel.region_file, mapped_bytes) : status;
      if (!new_mapping.ok()) {
        region_usage_.Subtract(channel.tenant, added_bytes);
        return absl::OutOfRangeError(absl::StrCat(new_mapping.status().message(), "; use gRPC"));
      }
      channel.mapping = std::make_shared<const HostMemory>(*std::move(new_mapping));
    }
    channel.charged_bytes = new_bytes;
    mapping = channel.mapping;
  }
  return ShmRegionView(mapping->get(), Min(channel.charged_bytes, get_mapped_bytes(mapping)));
}

absl::Status ShmServer::RunConnection(const FileDescriptor& socket) {
  ATTND_ASSIGN_OR_RETURN(const Packet handshake_request,
                         ReceivePacket(socket, Clock::now() + kHandshakeTimeout));
  Packet handshake_reply;
  ATTND_ASSIGN_OR_RETURN(handshake_reply.descriptors.emplace_back(),
                         CreateSharedMemory(ShmConnection::kMessageBufferBytes));
  ATTND_ASSIGN_OR_RETURN(
      ShmConnection connection,
      ShmConnection::Open(ShmConnection::Side::kServer, socket, handshake_reply.descriptors[0]));
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<Channel> channel,
                         JoinChannel(handshake_request.text, handshake_reply));
  if (!connection_usage_.TryAdd(channel->tenant, 1, options_.max_connection_count))
    return absl::ResourceExhaustedError(
        "the tenant has reached its limit of shared-memory connections");
  const absl::Cleanup release_connection = [&] { connection_usage_.Subtract(channel->tenant, 1); };
  ATTND_RETURN_IF_ERROR(SendPacket(socket, std::move(handshake_reply)));
  return ServeRequests(connection, *channel);
}

absl::Status ShmServer::ServeRequests(ShmConnection& connection, Channel& channel) {
  std::optional<RequestMemoryBudget::Reservation> reservation;  // Set while a call runs.
  const auto reserve_memory = [&reservation](int64_t size) { return reservation->Add(size); };
  StreamSession session(handlers_, channel.authenticator,
                        {.is_cancelled = [&connection] { return connection.IsClosed(); },
                         .reserve_memory = reserve_memory});
  std::shared_ptr<const HostMemory> mapping;
  // Each request is copied out of shared memory, so the client cannot change it after validation.
  std::string request_bytes;
  const auto parse_request = [&](v1::StreamRequest& request) -> absl::Status {
    ATTND_RETURN_IF_ERROR(ParseRequest(request_bytes, request, reserve_memory));
    ATTND_ASSIGN_OR_RETURN(
        const ShmRegionView region,
        MapRegionPrefix(channel, request.has_region_reach() ? request.region_reach() : INT64_MAX,
                        mapping));
    session.set_region(region);
    return absl::OkStatus();
  };
  bool is_only_busy_connection = true;
  const auto send_reply = [&](v1::StreamResponse& response, Payload&) {
    // A call is cancelled only when its connection is closing, and then it needs no reply.
    if (response.error().code() == static_cast<int>(absl::StatusCode::kCancelled)) return;
    const int other_busy_count = busy_connection_count_ - 1;
    is_only_busy_connection = other_busy_count == 0;
    microseconds client_spin_duration =
        is_only_busy_connection ? kShortSpinDuration : microseconds(0);
    if (other_busy_count < options_.spare_core_count) client_spin_duration = kLongSpinDuration;
    if (connection.SendMessage(response, client_spin_duration)) return;
    response.Clear();
    Encode(absl::OutOfRangeError("the reply is too large for a shared-memory connection; use gRPC"),
           *response.mutable_error());
    connection.SendMessage(response, client_spin_duration);
  };
  // The destructor's socket shutdown is not enough to end this loop, because ReceiveMessage does
  // not read the socket while requests keep arriving.
  while (!is_stopping_) {
    ATTND_RETURN_IF_ERROR(
        connection.ReceiveMessage(is_only_busy_connection ? kShortSpinDuration : microseconds(0),
                                  Deadline::max(), request_bytes));
    ++busy_connection_count_;
    reservation.emplace(memory_budget_, session.IsStepInProgress());
    const absl::Status status = session.ServeRequest(parse_request, send_reply);
    reservation.reset();
    --busy_connection_count_;
    if (status.ok()) continue;
    // The auth token has been revoked.
    v1::StreamResponse error_response;
    handlers_.ReportFailure(status, *error_response.mutable_error(), {.tenant = channel.tenant});
    connection.SendMessage(error_response, {});
    return status;
  }
  return absl::OkStatus();
}

}  // namespace attnd
