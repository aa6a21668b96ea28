// Parsing and formatting of the addresses that servers and clients accept: HOST:PORT or unix:PATH.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd {

struct HostPort {
  std::string host;  // A name or a numeric address. An IPv6 address has no brackets.
  int port = 0;
};

// Returns the PATH of unix:PATH, or nullopt for any other address.
std::optional<std::string> GetUnixSocketPath(absl::string_view address);

// Parses HOST:PORT without resolving the host. The caller must handle unix:PATH first.
// `parameter_name` identifies the address in the INVALID_ARGUMENT error.
absl::StatusOr<HostPort> ParseHostPort(absl::string_view parameter_name, absl::string_view address);

// Returns HOST:PORT, with brackets around an IPv6 address.
std::string FormatHostPort(const HostPort& host_port);

// Returns `address` with its port replaced by `port`. A unix:PATH is returned unchanged.
std::string ReplacePort(absl::string_view address, int port);

// Returns whether `address` is unix:PATH or has a loopback host, so that its traffic stays on this
// machine. The port is optional and is not validated.
bool IsLocalAddress(absl::string_view address);

}  // namespace attnd
