// The Prometheus labels that identify a tenant and a model.
#pragma once

#include <map>
#include <string>

#include "absl/strings/escaping.h"
#include "server/engine/usage.h"

namespace attnd {

using Labels = std::map<std::string, std::string>;

inline constexpr char kTenantLabel[] = "tenant";
inline constexpr char kModelLabel[] = "model";

// Adds a label for each non-empty field of `key`. Clients choose model names, so control characters
// are escaped here; the exposition format escapes only newlines, quotes and backslashes.
inline Labels AddKeyLabels(const ModelKey& key, Labels labels = {}) {
  if (!key.tenant.empty()) labels[kTenantLabel] = key.tenant;
  if (!key.model.empty()) labels[kModelLabel] = absl::Utf8SafeCHexEscape(key.model);
  return labels;
}

}  // namespace attnd
