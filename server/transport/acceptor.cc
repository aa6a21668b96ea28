#include "server/transport/acceptor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "server/transport/process_limits.h"

namespace attnd {
namespace {

// No event reports that a descriptor has become free, so the acceptor polls at this interval.
constexpr std::chrono::milliseconds kRecoveryPollInterval{50};

}  // namespace

Acceptor::Acceptor(std::vector<Port> ports, std::function<void(bool)> on_state_change)
    : ports_(std::move(ports)),
      on_state_change_(std::move(on_state_change)),
      thread_([this](const std::stop_token& stop) { AcceptConnections(stop); }) {}

Acceptor::~Acceptor() {
  thread_.request_stop();
  // Shutting the sockets down wakes the thread from poll.
  for (const Port& port : ports_) shutdown(port.listen_fd, SHUT_RDWR);
}

void Acceptor::AcceptConnections(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "attnd-accept");
  std::vector<pollfd> events;
  events.reserve(ports_.size());
  for (const Port& port : ports_) events.push_back({.fd = port.listen_fd, .events = POLLIN});
  while (!stop.stop_requested()) {
    const int timeout_ms = is_accepting_ ? -1 : static_cast<int>(kRecoveryPollInterval.count());
    bool has_failed = poll(events.data(), events.size(), timeout_ms) < 0 && errno != EINTR;
    for (size_t index = 0; index < ports_.size(); ++index) {
      if (events[index].revents != 0 && !AcceptConnection(ports_[index])) has_failed = true;
    }
    UpdateState(has_failed);
    // The unaccepted connection is still in the backlog, so poll would return immediately.
    if (has_failed) std::this_thread::sleep_for(kRecoveryPollInterval);
  }
}

bool Acceptor::AcceptConnection(const Port& port) {
  FileDescriptor connection(
      accept4(port.listen_fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (connection.get() < 0)
    return errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM;
  const bool is_reserved = IsReservedDescriptor(connection);
  // The state is updated first, so that a health probe on this connection sees the current state.
  if (is_reserved) UpdateState(/*has_failed=*/true);
  if (!is_reserved || port.can_use_reserved_descriptors)
    port.on_connection(port.listen_fd, connection.Release());
  return true;
}

void Acceptor::UpdateState(bool has_failed) {
  // A duplicated descriptor gets the number that the next connection would get.
  const bool is_accepting =
      !has_failed &&
      !IsReservedDescriptor(FileDescriptor(fcntl(ports_[0].listen_fd, F_DUPFD_CLOEXEC, 0)));
  if (std::exchange(is_accepting_, is_accepting) != is_accepting) on_state_change_(is_accepting);
}

}  // namespace attnd
