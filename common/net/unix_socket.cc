#include "common/net/unix_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "common/status.h"

namespace attnd {
namespace {

constexpr size_t kMaxDescriptorCount = 2;

// Creates a socket and calls `connect_or_bind` on it.
absl::StatusOr<FileDescriptor> OpenUnixSocket(const std::string& name, int type,
                                              decltype(connect) connect_or_bind) {
  sockaddr_un address{.sun_family = AF_UNIX};
  ATTND_RETURN_IF_ERROR(CheckRange("the length of the socket path", std::ssize(name), 1,
                                   sizeof address.sun_path - 1));
  name.copy(address.sun_path, name.size());
  if (name[0] == '@') address.sun_path[0] = 0;
  FileDescriptor new_socket(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (new_socket.get() >= 0 &&
      connect_or_bind(new_socket.get(), reinterpret_cast<sockaddr*>(&address),
                      offsetof(sockaddr_un, sun_path) + name.size()) == 0) {
    return new_socket;
  }
  return absl::ErrnoToStatus(errno, "socket " + EscapeForMessage(name));
}

// The msghdr for sendmsg and recvmsg, and the buffers that it points to.
struct SocketMessage {
  SocketMessage(char* text, size_t size) : body{text, size} {}

  iovec body;
  alignas(cmsghdr) char control_buffer[CMSG_SPACE(kMaxDescriptorCount * sizeof(int))] = {};
  msghdr header{.msg_iov = &body,
                .msg_iovlen = 1,
                .msg_control = control_buffer,
                .msg_controllen = sizeof control_buffer};
};

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<FileDescriptor> CreateSharedMemory(int64_t bytes) {
  FileDescriptor memory(memfd_create("attnd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (memory.get() < 0 || ftruncate(memory.get(), bytes) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create shared memory");
  }
  return memory;
}

absl::StatusOr<HostMemory> MapSharedMemory(const FileDescriptor& memory, int64_t max_bytes) {
  struct stat file_status{};
  if (fstat(memory.get(), &file_status) != 0)
    return absl::ErrnoToStatus(errno, "cannot map shared memory");
  const auto bytes = static_cast<size_t>(std::min<int64_t>(file_status.st_size, max_bytes));
  void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map shared memory");
  return HostMemory(static_cast<std::byte*>(start), MunmapDeleter{bytes});
}

absl::StatusOr<FileDescriptor> ConnectUnixSocket(const std::string& name, int type) {
  return OpenUnixSocket(name, type, connect);
}

absl::StatusOr<FileDescriptor> ListenOnUnixSocket(const std::string& name, int type) {
  ATTND_ASSIGN_OR_RETURN(FileDescriptor socket, OpenUnixSocket(name, type, bind));
  if (listen(socket.get(), SOMAXCONN) == 0) return socket;
  return absl::ErrnoToStatus(errno, "socket " + EscapeForMessage(name));
}

absl::Status WaitUntilReadable(const FileDescriptor& socket, Deadline deadline) {
  pollfd event{socket.get(), POLLIN};
  while (true) {
    const auto remaining_time =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    const int timeout_ms =
        deadline == Deadline::max()
            ? -1
            : static_cast<int>(std::clamp<int64_t>(remaining_time.count(), 0, INT32_MAX));
    if (poll(&event, 1, timeout_ms) > 0) return absl::OkStatus();
    if (timeout_ms == 0) return absl::DeadlineExceededError("timed out waiting for the peer");
  }
}

absl::Status SendPacket(const FileDescriptor& socket, Packet packet) {
  SocketMessage message(packet.text.data(), packet.text.size());
  const size_t descriptor_count = std::min(packet.descriptors.size(), kMaxDescriptorCount);
  cmsghdr* const control_header = CMSG_FIRSTHDR(&message.header);
  *control_header = {.cmsg_len = CMSG_LEN(descriptor_count * sizeof(int)),
                     .cmsg_level = SOL_SOCKET,
                     .cmsg_type = SCM_RIGHTS};
  for (size_t index = 0; index < descriptor_count; ++index) {
    const int fd = packet.descriptors[index].get();
    std::memcpy(CMSG_DATA(control_header) + index * sizeof fd, &fd, sizeof fd);
  }
  message.header.msg_controllen =
      descriptor_count > 0 ? CMSG_SPACE(descriptor_count * sizeof(int)) : 0;
  if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) >= 0) return absl::OkStatus();
  return absl::UnavailableError("the shared-memory channel has closed");
}

absl::StatusOr<Packet> ReceivePacket(const FileDescriptor& socket, Deadline deadline) {
  ATTND_RETURN_IF_ERROR(WaitUntilReadable(socket, deadline));
  char text[64];
  SocketMessage message(text, sizeof text);
  const ssize_t size = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  Packet packet;
  if (const cmsghdr* control_header = CMSG_FIRSTHDR(&message.header);
      size >= 0 && control_header != nullptr && control_header->cmsg_type == SCM_RIGHTS) {
    for (size_t index = 0; CMSG_LEN(index * sizeof(int)) < control_header->cmsg_len; ++index) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(control_header) + index * sizeof fd, sizeof fd);
      packet.descriptors.emplace_back(fd);
    }
  }
  if (size <= 0) return absl::UnavailableError("the shared-memory channel has closed");
  packet.text.assign(text, size);
  return packet;
}

}  // namespace attnd
