// The server side of the shared-memory transport. common/net/shm_connection.h has the protocol.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <set>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"
#include "common/net/shm_connection.h"
#include "server/transport/auth/auth_tokens.h"
#include "server/transport/handlers.h"
#include "server/transport/request_memory.h"
#include "server/transport/tenant_counter.h"

namespace attnd {

// Serves shared-memory clients until it is destroyed. Each client has a channel, which consists of
// one shared region for tensors and one or more connections. A channel lasts until its last
// connection closes. Each connection has its own thread. Thread-safe.
class ShmServer {
 public:
  struct Options {
    int64_t region_bytes;  // The size of each client's region.
    // Bounds the used parts of all regions. The server accesses, and so commits, only those parts.
    int64_t total_region_bytes;
    int spare_core_count;                 // Cores that the backend does not use.
    int64_t max_connection_count = 1024;  // Beyond it, clients fall back to gRPC.
  };

  // `socket_option` is "auto" for an abstract socket, an absolute path, or "off" to return null.
  static absl::StatusOr<std::unique_ptr<ShmServer>> Start(const std::string& socket_option,
                                                          Options options, Handlers& handlers,
                                                          RequestMemoryBudget& memory_budget);
  ~ShmServer();

  // Handles OpenChannel: returns the socket's name and the nonces for the handshake. The region is
  // not created until the client connects.
  void OfferChannel(Authenticator authenticator, v1::OpenChannelResponse& response)
      ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Channel;

  ShmServer(std::string socket_name, Options options, FileDescriptor listener, Handlers& handlers,
            RequestMemoryBudget& memory_budget);

  void AcceptConnections() ABSL_LOCKS_EXCLUDED(mutex_);
  // Performs the handshake, and then serves requests until the connection ends.
  absl::Status RunConnection(const FileDescriptor& socket);
  absl::Status ServeRequests(ShmConnection& connection, Channel& channel);
  // Returns the channel of `client_nonce`, and writes its server nonce to `handshake_reply`. For
  // the channel's first connection, it also creates the region and adds its descriptor to the
  // reply.
  absl::StatusOr<std::shared_ptr<Channel>> JoinChannel(const std::string& client_nonce,
                                                       Packet& handshake_reply)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns a prefix of the channel's region of at least `used_bytes`, and charges any growth to
  // the tenant. The prefix never shrinks. It lies in `mapping`, which the connection keeps between
  // calls and which is replaced if it is too short. OUT_OF_RANGE tells the client to use gRPC.
  absl::StatusOr<ShmRegionView> MapRegionPrefix(Channel& channel, int64_t used_bytes,
                                                std::shared_ptr<const HostMemory>& mapping)
      ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string socket_name_;
  const Options options_;
  const FileDescriptor listener_;
  Handlers& handlers_;
  RequestMemoryBudget& memory_budget_;
  TenantCounter region_usage_;  // In bytes.
  TenantCounter connection_usage_;
  std::atomic<int> busy_connection_count_ = 0;
  std::atomic<bool> is_stopping_ = false;

  Mutex mutex_;
  std::condition_variable connection_closed_;
  // The channels that have been offered and have had no connection yet, oldest first.
  std::deque<std::shared_ptr<Channel>> pending_channels_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::weak_ptr<Channel>> channels_by_client_nonce_
      ABSL_GUARDED_BY(mutex_);
  std::set<int> connection_fds_ ABSL_GUARDED_BY(mutex_);

  std::thread accept_thread_;
};

}  // namespace attnd
