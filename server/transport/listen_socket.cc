#include "server/transport/listen_socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <set>

#include "common/net/address.h"
#include "common/status.h"

namespace attnd {
namespace {

// The kernel closes a connection whose data is unacknowledged for this long. gRPC's keepalive
// cannot detect that case, because its ping is queued behind the data.
constexpr int kUnacknowledgedTimeoutMs = 30'000;

bool SetSocketOption(const FileDescriptor& socket, int level, int name, int value) {
  return setsockopt(socket.get(), level, name, &value, sizeof value) == 0;
}

// Returns the address's port field, which is in network byte order.
in_port_t& GetPortField(sockaddr& address) {
  return address.sa_family == AF_INET6 ? reinterpret_cast<sockaddr_in6&>(address).sin6_port
                                       : reinterpret_cast<sockaddr_in&>(address).sin_port;
}

// Writes the bound port to `endpoint`. Accepted connections inherit the TCP options.
absl::StatusOr<FileDescriptor> ListenOnTcp(addrinfo& endpoint) {
  FileDescriptor listener(
      socket(endpoint.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (listener.get() < 0) return absl::ErrnoToStatus(errno, "socket");
  if (endpoint.ai_family == AF_INET6) SetSocketOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  SetSocketOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  SetSocketOption(listener, IPPROTO_TCP, TCP_NODELAY, 1);
  SetSocketOption(listener, IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedTimeoutMs);
  if (bind(listener.get(), endpoint.ai_addr, endpoint.ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), endpoint.ai_addr, &endpoint.ai_addrlen) != 0) {
    return absl::ErrnoToStatus(errno, "bind");
  }
  return listener;
}

// Binds every address of `host` to one port, and sets `port` to it. Skips the addresses that this
// machine lacks, such as ::1 where IPv6 is off.
absl::StatusOr<std::vector<FileDescriptor>> ListenOnHost(const std::string& host, int& port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* endpoints = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &endpoints); error != 0)
    return absl::UnavailableError(gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> endpoints_owner(endpoints, freeaddrinfo);
  std::vector<FileDescriptor> listeners;
  std::set<std::string> seen_addresses;  // A hosts file may list an address twice.
  absl::Status last_error;
  for (addrinfo* endpoint = endpoints; endpoint != nullptr; endpoint = endpoint->ai_next) {
    if (!seen_addresses.emplace(reinterpret_cast<char*>(endpoint->ai_addr), endpoint->ai_addrlen)
             .second)
      continue;
    GetPortField(*endpoint->ai_addr) = htons(port);
    absl::StatusOr<FileDescriptor> listener = ListenOnTcp(*endpoint);
    if (listener.ok()) {
      port = ntohs(GetPortField(*endpoint->ai_addr));
      listeners.push_back(*std::move(listener));
      continue;
    }
    last_error = listener.status();
    // This address cannot be skipped, because the process that has it would get its connections.
    if (last_error.code() == absl::ErrnoToStatusCode(EADDRINUSE)) return last_error;
  }
  if (listeners.empty()) return last_error;
  return listeners;
}

}  // namespace

absl::Status ValidateListenAddress(const char* flag_name, const std::string& address,
                                   bool allow_non_loopback) {
  if (GetUnixSocketPath(address).has_value()) return absl::OkStatus();
  ATTND_RETURN_IF_ERROR(ParseHostPort(flag_name, address).status());
  if (allow_non_loopback || IsLocalAddress(address)) return absl::OkStatus();
  return InvalidArgumentError(
      "%s is %s, which other machines could reach; set --tls_cert, --tls_key and --tokens, "
      "or use a loopback address, or pass --insecure",
      flag_name, EscapeForMessage(address));
}

absl::StatusOr<FileDescriptor> ListenOnPath(const std::string& path, int type) {
  absl::Status connect_status = ConnectUnixSocket(path, type).status();
  if (connect_status.ok()) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", EscapeForMessage(path), ": it is in use"));
  }
  if (absl::IsInvalidArgument(connect_status)) return connect_status;  // The path is too long.
  if (std::error_code ignored; std::filesystem::is_socket(path, ignored)) unlink(path.c_str());
  return ListenOnUnixSocket(path, type);
}

absl::StatusOr<std::unique_ptr<ListenSocket>> ListenSocket::Open(const std::string& address) {
  std::unique_ptr<ListenSocket> listen_socket(new ListenSocket(address));
  if (const std::optional<std::string> path = GetUnixSocketPath(address)) {
    ATTND_ASSIGN_OR_RETURN(listen_socket->descriptors_.emplace_back(),
                           ListenOnPath(*path, SOCK_STREAM));
    listen_socket->unix_socket_path_ = *path;
  } else if (const absl::Status status = listen_socket->BindTcp(); !status.ok()) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", EscapeForMessage(address), ": ", status.message()));
  }
  return listen_socket;
}

ListenSocket::~ListenSocket() {
  if (!unix_socket_path_.empty()) unlink(unix_socket_path_.c_str());
}

absl::Status ListenSocket::BindTcp() {
  ATTND_ASSIGN_OR_RETURN(HostPort host_port, ParseHostPort("address", address_));
  auto& [host, port] = host_port;
  // As is usual for gRPC, either wildcard serves both IP versions, or only IPv4 if IPv6 is off.
  const bool is_wildcard = host == "0.0.0.0" || host == "::";
  absl::StatusOr<std::vector<FileDescriptor>> listeners =
      ListenOnHost(is_wildcard ? "::" : host, port);
  if (is_wildcard && !listeners.ok()) listeners = ListenOnHost("0.0.0.0", port);
  ATTND_ASSIGN_OR_RETURN(descriptors_, std::move(listeners));
  address_ = ReplacePort(address_, port);
  return absl::OkStatus();
}

}  // namespace attnd
