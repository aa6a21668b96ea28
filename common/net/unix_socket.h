// Unix domain sockets, and shared memory whose file descriptors can be sent over them.
#pragma once

#include <chrono>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/system_info.h"

namespace attnd {

using Deadline = std::chrono::steady_clock::time_point;

// Owns a file descriptor.
class FileDescriptor {
 public:
  explicit FileDescriptor(int fd = -1) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return fd_; }
  // Transfers ownership of the descriptor to the caller.
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_;
};

// Creates a memfd and seals its size, so that one process cannot cause SIGBUS in another by
// truncating it.
absl::StatusOr<FileDescriptor> CreateSharedMemory(int64_t bytes);
// Maps the first `max_bytes` of `memory`, or all of it if it is smaller.
absl::StatusOr<HostMemory> MapSharedMemory(const FileDescriptor& memory,
                                           int64_t max_bytes = INT64_MAX);

// `name` is a path, or "@" and an abstract name. `type` is a socket type such as SOCK_SEQPACKET.
// Both functions return non-blocking sockets.
absl::StatusOr<FileDescriptor> ConnectUnixSocket(const std::string& name, int type);
absl::StatusOr<FileDescriptor> ListenOnUnixSocket(const std::string& name, int type);

// Waits until `socket` has data or its peer has closed it. Otherwise returns DEADLINE_EXCEEDED.
absl::Status WaitUntilReadable(const FileDescriptor& socket, Deadline deadline);

// One SOCK_SEQPACKET message: at most 64 bytes of text and at most two file descriptors.
struct Packet {
  std::string text;
  std::vector<FileDescriptor> descriptors;
};

// Both functions return UNAVAILABLE if the peer has closed the socket.
absl::Status SendPacket(const FileDescriptor& socket, Packet packet);
absl::StatusOr<Packet> ReceivePacket(const FileDescriptor& socket, Deadline deadline);

}  // namespace attnd
