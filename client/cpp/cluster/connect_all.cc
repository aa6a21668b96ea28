// Implements Client::ConnectAll, which discovers servers through DNS and connects to them over
// gRPC.
#include <algorithm>
#include <map>

#include "attnd/client.h"
#include "client/cpp/cluster/dns.h"
#include "client/cpp/transport/connection.h"
#include "common/status.h"

namespace attnd {
namespace {

// A probe calls GetInfo, which waits for at most one micro-batch even on a busy server.
constexpr std::chrono::milliseconds kProbeTimeout = std::chrono::seconds(5);

// It is not thread-safe; ServerSet calls it from one thread at a time.
class DnsDiscovery {
 public:
  DnsDiscovery(const std::vector<std::string>& names, ConnectOptions options)
      : options_(std::move(options)) {
    for (const std::string& name : names) addresses_by_name_.try_emplace(name);
  }

  // A name whose lookup fails keeps its previous addresses.
  absl::StatusOr<std::vector<std::string>> ResolveAll() {
    absl::Status first_error;
    std::vector<std::string> all_addresses;
    for (auto& [name, addresses] : addresses_by_name_) {
      absl::StatusOr<std::vector<std::string>> resolved = ResolveServerAddresses(name);
      if (absl::IsInvalidArgument(resolved.status())) return resolved;
      first_error.Update(resolved.status());
      if (resolved.ok()) addresses = *std::move(resolved);
      all_addresses.append_range(addresses);
    }
    if (all_addresses.empty() && !first_error.ok()) return first_error;
    return all_addresses;
  }

  absl::StatusOr<std::shared_ptr<Service>> Dial(const std::string& address, bool is_probe) const {
    ConnectOptions options = options_;
    if (is_probe) options.timeout = std::min(options.timeout, kProbeTimeout);
    // A TLS certificate has the service's DNS name, and not the IP address of one of its servers.
    for (const auto& [name, addresses] : addresses_by_name_) {
      if (options.server_name.empty() && name != address &&
          std::ranges::contains(addresses, address))
        options.server_name = name;
    }
    return OpenConnection(address, options);
  }

 private:
  const ConnectOptions options_;
  // Each key is an address as the caller gave it, and maps to its numeric addresses.
  std::map<std::string, std::vector<std::string>> addresses_by_name_;
};

}  // namespace

absl::StatusOr<Client> Client::ConnectAll(const std::vector<std::string>& addresses,
                                          const ConnectOptions& options, int64_t split) {
  if (addresses.empty()) return InvalidArgumentError("addresses is empty; expected at least one");
  const auto discovery = std::make_shared<DnsDiscovery>(addresses, options);
  const auto dial = [discovery](const std::string& address, bool is_probe) {
    return discovery->Dial(address, is_probe);
  };
  return OverAll({.look_up = [discovery] { return discovery->ResolveAll(); }, .dial = dial}, split);
}

}  // namespace attnd
