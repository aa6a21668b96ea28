// The network front end of the server, which connects all transports to one engine.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/net/credentials.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/transport/auth/auth_tokens.h"
#include "server/transport/transport_limits.h"

namespace attnd {

// Serves attnd.v1, health checks, reflection and shared memory until it is destroyed.
class GrpcServer {
 public:
  struct Options {
    std::string address;
    // Allows a non-loopback `address` without both TLS and auth tokens.
    bool allow_insecure = false;
    TlsFiles tls;                                // If `ca` is set, clients need certificates.
    const AuthTokenFile* auth_tokens = nullptr;  // Null disables authentication.
    std::string health_address;                  // An optional second port, without TLS.
    std::string shm_socket = "auto";             // "auto", "off", or an absolute path.
    TransportLimits limits;
    // Called once, on the thread of the first call that finds the device lost.
    std::function<void()> on_lost_device;
  };

  // `engine`, `metrics` and `options.auth_tokens` must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const Options& options, Engine& engine,
                                                           Metrics& metrics);
  virtual ~GrpcServer() = default;

  // Sets the health status to NOT_SERVING and rejects new calls. Returns whether the running calls
  // finished within `timeout`.
  virtual bool Drain(std::chrono::milliseconds timeout) = 0;

  // These contain the ports that were bound, which differ if port 0 was requested.
  virtual const std::string& address() const = 0;
  virtual const std::string& health_address() const = 0;
};

}  // namespace attnd
