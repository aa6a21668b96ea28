// The gRPC channel to one server, with its credentials.
#pragma once

#include <memory>
#include <string>

#include "attnd/client.h"
#include "google/protobuf/message_lite.h"

namespace attnd {

class GrpcStream;

// A call that finds the channel disconnected resolves the address and connects again. The class is
// abstract so that its users need no gRPC headers. Thread-safe.
class Endpoint {
 public:
  // The time that a server has to answer a connection attempt or a keepalive ping.
  static constexpr std::chrono::milliseconds kUnresponsiveTimeout{5000};

  // Validates `options` and reads the TLS files. The connection is made at the first call. Fails in
  // a process that was forked after the first endpoint was opened.
  static absl::StatusOr<std::unique_ptr<Endpoint>> Open(const std::string& address,
                                                        const ConnectOptions& options);
  virtual ~Endpoint() = default;

  // Makes a unary RPC, without retries. `method` is the name of a method of AttentionService, or a
  // full path that starts with "/".
  virtual absl::Status CallUnary(const std::string& method,
                                 const google::protobuf::MessageLite& request,
                                 google::protobuf::MessageLite& response) = 0;
  virtual std::unique_ptr<GrpcStream> OpenStream() = 0;
  // Makes the next call use a new connection, unless the current one was just created. gRPC fails a
  // broken connection's calls before it reports the state change, so an immediate retry could
  // otherwise use the same connection.
  virtual void DiscardConnection() = 0;
  // gRPC reads its sockets only while a thread waits for an event. So while no call is running,
  // this must be called about once a second, or pings go unanswered and the connection is closed.
  virtual void PollSockets() = 0;

  // Adds the server's address to an UNAVAILABLE error. Any other status is returned unchanged.
  virtual absl::Status AddAddressToError(const absl::Status& status) const = 0;
};

}  // namespace attnd
