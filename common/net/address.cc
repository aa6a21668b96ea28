#include "common/net/address.h"

#include <arpa/inet.h>

#include <cstdint>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace attnd {
namespace {

struct AddressFields {
  absl::string_view host;  // Includes the brackets of an IPv6 address.
  absl::string_view port;  // Empty if the address has no colon.
};

AddressFields SplitAtLastColon(absl::string_view address) {
  const size_t colon_index = address.rfind(':');
  if (colon_index == absl::string_view::npos) return {.host = address};
  return {.host = address.substr(0, colon_index), .port = address.substr(colon_index + 1)};
}

}  // namespace

std::optional<std::string> GetUnixSocketPath(absl::string_view address) {
  if (!absl::ConsumePrefix(&address, "unix:")) return std::nullopt;
  return std::string(address);
}

absl::StatusOr<HostPort> ParseHostPort(absl::string_view parameter_name,
                                       absl::string_view address) {
  const AddressFields fields = SplitAtLastColon(address);
  uint32_t port = 0;
  if (!absl::SimpleAtoi(fields.port, &port) || port > UINT16_MAX) {
    return InvalidArgumentError("%s is %s; expected HOST:PORT or unix:PATH", parameter_name,
                                EscapeForMessage(address));
  }
  return HostPort{.host = std::string(absl::StripSuffix(absl::StripPrefix(fields.host, "["), "]")),
                  .port = static_cast<int>(port)};
}

std::string FormatHostPort(const HostPort& host_port) {
  if (host_port.host.contains(':')) return absl::StrCat("[", host_port.host, "]:", host_port.port);
  return absl::StrCat(host_port.host, ":", host_port.port);
}

std::string ReplacePort(absl::string_view address, int port) {
  if (GetUnixSocketPath(address).has_value()) return std::string(address);
  return absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
}

bool IsLocalAddress(absl::string_view address) {
  if (GetUnixSocketPath(address).has_value()) return true;
  // The brackets are required, because gRPC reads "::1:80" as one IPv6 address that is not local.
  const std::string host(SplitAtLastColon(address).host);
  in_addr ipv4_address{};
  if (inet_pton(AF_INET, host.c_str(), &ipv4_address) == 1)
    return ntohl(ipv4_address.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

}  // namespace attnd
