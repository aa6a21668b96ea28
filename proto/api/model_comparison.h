// Compares two descriptions of a model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/api/requests.h"

namespace attnd {

enum class ModelComparison : uint8_t {
  // Compares what determines the stored K and V, so that sequences can move between equal models.
  kCacheContents,
  // Also compares the default cache type, the rollback tokens, and each layer's `sinks_per_step`.
  kAllFields,
};

// Returns the name of the first field that differs, such as "layers[3]", or nullopt if none does.
// Model names are not compared. Fails if a layer is invalid.
absl::StatusOr<std::optional<std::string>> FindModelDifference(const ModelSpec& left,
                                                               const ModelSpec& right,
                                                               ModelComparison comparison);

}  // namespace attnd
