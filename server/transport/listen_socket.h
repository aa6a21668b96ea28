// Opens the TCP and Unix sockets on which the server listens.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/net/unix_socket.h"

namespace attnd {

// Accepts HOST:PORT and unix:PATH. Unless `allow_non_loopback` is set, the host must be a loopback
// address. `flag_name` identifies the address in the error.
absl::Status ValidateListenAddress(const char* flag_name, const std::string& address,
                                   bool allow_non_loopback);

// The non-blocking sockets that listen on one address. A host name may resolve to several.
class ListenSocket {
 public:
  // `address` is HOST:PORT or unix:PATH.
  static absl::StatusOr<std::unique_ptr<ListenSocket>> Open(const std::string& address);
  ListenSocket(const ListenSocket&) = delete;
  ListenSocket& operator=(const ListenSocket&) = delete;
  // Removes a Unix socket's file.
  ~ListenSocket();

  const std::vector<FileDescriptor>& descriptors() const { return descriptors_; }
  // The address with the port that was bound, which differs if port 0 was requested.
  const std::string& address() const { return address_; }

 private:
  explicit ListenSocket(std::string address) : address_(std::move(address)) {}

  absl::Status BindTcp();

  std::string address_;
  std::string unix_socket_path_;  // Empty for TCP.
  std::vector<FileDescriptor> descriptors_;
};

// Listens on a Unix socket at `path`, replacing a stale socket file. Fails if another
// process is listening there.
absl::StatusOr<FileDescriptor> ListenOnPath(const std::string& path, int type);

}  // namespace attnd
