// Loads model descriptions from JSON files.
#pragma once

#include <string>

#include "proto/api/service.h"

namespace attnd {

// Reads an attnd.v1.Model in protobuf's JSON form, such as those in deploy/models. A type may
// also have any name that ParseDataType takes.
absl::StatusOr<ModelSpec> ReadModelFile(const std::string& path);

// Prefixes an error about a model with the path of the file that described it.
absl::Status PrefixErrorWithModelFile(const std::string& path, const absl::Status& status);

}  // namespace attnd
