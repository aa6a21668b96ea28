// Divides a server-wide limit among tenants, so that no single tenant can exhaust it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "common/range.h"

namespace attnd {

struct Fraction {
  int64_t numerator;
  int64_t denominator;
};

// Returns how much of `capacity` one tenant may hold: `share`, rounded up, of what the other
// tenants leave. A server with no authentication has only the tenant "", which may hold it all.
inline int64_t ComputeTenantShare(const std::string& tenant, int64_t capacity,
                                  int64_t other_tenants_usage, Fraction share) {
  const int64_t available = Max(0, capacity - other_tenants_usage);
  return tenant.empty() ? available : CeilDiv(available * share.numerator, share.denominator);
}

// A server-wide limit on the number of objects of one kind. A tenant may hold at most half of what
// the other tenants leave, so N busy tenants converge on 1 / (N + 1) of the limit each.
struct TenantLimit {
  const char* resource_name;  // A plural noun, for error messages.
  int64_t max_count;

  struct Usage {
    int64_t tenant_count;
    int64_t total_count;  // Includes `tenant_count`.
  };

  int64_t GetTenantLimit(const std::string& tenant, Usage usage) const {
    return ComputeTenantShare(tenant, max_count, usage.total_count - usage.tenant_count, {1, 2});
  }

  // Returns an error message if adding `added_count` objects would exceed the tenant's limit.
  std::optional<std::string> DescribeExcess(const std::string& tenant, Usage usage,
                                            int64_t added_count) const {
    const int64_t tenant_limit = GetTenantLimit(tenant, usage);
    if (added_count == 0 || usage.tenant_count + added_count <= tenant_limit) return std::nullopt;
    if (tenant.empty()) {
      return absl::StrFormat("that would make %d %s; the limit is %d",
                             usage.total_count + added_count, resource_name, max_count);
    }
    return absl::StrFormat(
        "that would give the tenant %d %s; its limit is %d, half of what other tenants leave of "
        "the server's %d",
        usage.tenant_count + added_count, resource_name, tenant_limit, max_count);
  }
};

}  // namespace attnd
