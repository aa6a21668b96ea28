#include "client/cpp/cluster/dns.h"

#include <netdb.h>

#include <future>
#include <memory>
#include <thread>

#include "client/cpp/cancellation.h"
#include "common/net/address.h"
#include "common/status.h"

namespace attnd {
namespace {

absl::StatusOr<std::vector<std::string>> ResolveHost(const HostPort& host_port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* results = nullptr;
  if (const int error = getaddrinfo(host_port.host.c_str(), nullptr, &hints, &results); error != 0)
    return absl::UnavailableError(absl::StrCat("cannot look up ", EscapeForMessage(host_port.host),
                                               ": ", gai_strerror(error)));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> results_owner(results, freeaddrinfo);
  std::vector<std::string> ipv4_addresses;
  std::vector<std::string> ipv6_addresses;
  for (const addrinfo* result = results; result != nullptr; result = result->ai_next) {
    char numeric_host[NI_MAXHOST];
    if (getnameinfo(result->ai_addr, result->ai_addrlen, numeric_host, sizeof numeric_host, nullptr,
                    0, NI_NUMERICHOST) != 0)
      continue;
    const std::string address = FormatHostPort({numeric_host, host_port.port});
    if (result->ai_family == AF_INET) ipv4_addresses.push_back(address);
    if (result->ai_family == AF_INET6) ipv6_addresses.push_back(address);
  }
  return ipv4_addresses.empty() ? ipv6_addresses : ipv4_addresses;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ResolveServerAddresses(const std::string& address) {
  if (GetUnixSocketPath(address)) return std::vector{address};
  ATTND_ASSIGN_OR_RETURN(const HostPort host_port, ParseHostPort("an address", address));

  // getaddrinfo cannot be interrupted, so it runs on a thread that a cancelled caller detaches.
  std::packaged_task resolve_task(ResolveHost);
  auto addresses = resolve_task.get_future();
  std::thread resolver_thread(std::move(resolve_task), host_port);
  if (absl::Status status = WaitForFuture(addresses); !status.ok()) {
    resolver_thread.detach();
    return status;
  }
  resolver_thread.join();
  return addresses.get();
}

}  // namespace attnd
