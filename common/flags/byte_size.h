#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace attnd {

// A flag's value such as "8GiB", "512Mi", "1.5 GB" or "1048576".
struct ByteSize {
  int64_t bytes = 0;
};

bool AbslParseFlag(absl::string_view text, ByteSize* size, std::string* error);
std::string AbslUnparseFlag(ByteSize size);

// A size, or "auto", which leaves `bytes` unset.
struct AutoByteSize {
  std::optional<int64_t> bytes;
};

bool AbslParseFlag(absl::string_view text, AutoByteSize* size, std::string* error);
std::string AbslUnparseFlag(AutoByteSize size);

}  // namespace attnd
