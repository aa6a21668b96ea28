// The client's side of the shared-memory transport.
#pragma once

#include <memory>
#include <vector>

#include "client/cpp/transport/call_batch.h"
#include "client/cpp/transport/shm_region.h"
#include "common/mutex.h"

namespace attnd {

// A channel has one shared region for tensors, and a pool of shared-memory connections for requests
// and replies. Each concurrent call uses its own connection. Thread-safe.
class ShmChannel {
 public:
  // Opens the channel that the server offered in its reply to OpenChannel. Fails if it offered
  // none, or if its Unix socket is unreachable, as it is from another machine.
  static absl::StatusOr<std::shared_ptr<ShmChannel>> Open(v1::OpenChannelResponse offer,
                                                          std::chrono::milliseconds timeout);
  ~ShmChannel();

  // Runs the remaining calls. If it cannot get a connection, or a call does not fit in shared
  // memory, it returns OK with `calls` unfinished, and the caller should send the rest over gRPC.
  // After UNAVAILABLE, the channel must not be used again.
  absl::Status RunCalls(CallBatch& calls) ABSL_LOCKS_EXCLUDED(mutex_);

  // Closes the connections that have been idle since before `cutoff`. It keeps one, because the
  // server closes a channel together with its last connection.
  void CloseIdleConnections(TimePoint cutoff) ABSL_LOCKS_EXCLUDED(mutex_);

  ShmRegion& region() const { return *region_; }

 private:
  struct PooledConnection;
  using ConnectionPtr = std::unique_ptr<PooledConnection>;

  ShmChannel(v1::OpenChannelResponse offer, std::chrono::milliseconds timeout);

  // The first call also maps the region, before the channel is shared between threads.
  absl::StatusOr<ConnectionPtr> CreateConnection();
  absl::StatusOr<ConnectionPtr> AcquireConnection() ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns false if the call does not fit in shared memory.
  absl::StatusOr<bool> RunNextCall(PooledConnection& connection, CallBatch& calls);
  void ReturnToPool(ConnectionPtr connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Reclaims the abandoned connections whose calls have ended. With `has_other_connection`, which
  // means that the channel stays open without them, it cancels the calls that are still running.
  void ReclaimAbandonedConnections(bool has_other_connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const v1::OpenChannelResponse offer_;
  const std::chrono::milliseconds timeout_;
  std::shared_ptr<ShmRegion> region_;

  Mutex mutex_;
  std::vector<ConnectionPtr> idle_connections_ ABSL_GUARDED_BY(mutex_);  // Ordered by `idle_since`.
  // These connections' calls timed out or were cancelled. The server may still write to their
  // staging blocks, so those cannot be freed yet.
  std::vector<ConnectionPtr> abandoned_connections_ ABSL_GUARDED_BY(mutex_);
  // Whether the server has closed an abandoned connection without being asked to.
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace attnd
