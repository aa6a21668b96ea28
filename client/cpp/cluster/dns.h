// Resolves a service's host name to the addresses of its servers.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace attnd {

// Takes HOST:PORT, and returns IP:PORT for each of the host's IPv4 addresses. IPv6 addresses are
// returned only if there is no IPv4 address, so that a dual-stack server is listed once. A
// unix:PATH is returned unchanged. A malformed address is INVALID_ARGUMENT, and a failed lookup
// UNAVAILABLE.
absl::StatusOr<std::vector<std::string>> ResolveServerAddresses(const std::string& address);

}  // namespace attnd
