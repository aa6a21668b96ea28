#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace attnd {

// Reads a UTF-8 file of at most 4 MiB. Removes byte-order marks, and converts CRLF and CR to LF.
// An error does not name the file; see PrefixErrorWithFile.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

// Prefixes an error's message with `role` and `path`, as in: model file "a.json": ...
absl::Status PrefixErrorWithFile(absl::string_view role, const std::string& path,
                                 const absl::Status& status);

}  // namespace attnd
