// The accept loop for the gRPC ports. It replaces gRPC's own, which stops permanently after one
// EMFILE.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "common/net/unix_socket.h"

namespace attnd {

// Accepts connections on its own thread until it is destroyed. When few file descriptors are free,
// it closes new connections immediately, so that their calls fail promptly. It resumes when
// descriptors are free again.
class Acceptor {
 public:
  struct Port {
    int listen_fd;  // It must be non-blocking, and stay open for as long as the acceptor exists.
    // Takes ownership of the non-blocking `connection_fd`.
    std::function<void(int listen_fd, int connection_fd)> on_connection;
    bool can_use_reserved_descriptors = false;  // See IsReservedDescriptor.
  };

  // `ports` must not be empty. The acceptor's thread calls `on_state_change` when it starts to
  // reject connections, and when it resumes.
  Acceptor(std::vector<Port> ports, std::function<void(bool is_accepting)> on_state_change);
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor();

 private:
  void AcceptConnections(const std::stop_token& stop);
  // Returns false if accept failed for lack of descriptors or memory.
  bool AcceptConnection(const Port& port);
  void UpdateState(bool has_failed);

  const std::vector<Port> ports_;
  const std::function<void(bool)> on_state_change_;
  bool is_accepting_ = true;  // Only `thread_` uses it.
  std::jthread thread_;
};

}  // namespace attnd
