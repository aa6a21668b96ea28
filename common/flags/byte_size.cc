#include "common/flags/byte_size.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace attnd {
namespace {

struct Unit {
  const char* suffix;
  int64_t bytes;
};

constexpr Unit kUnits[] = {{"TiB", int64_t{1} << 40},
                           {"GiB", 1 << 30},
                           {"MiB", 1 << 20},
                           {"KiB", 1 << 10},
                           {"TB", 1'000'000'000'000},
                           {"GB", 1'000'000'000},
                           {"MB", 1'000'000},
                           {"kB", 1000},
                           {"B", 1}};

}  // namespace

bool AbslParseFlag(absl::string_view text, ByteSize* size, std::string* error) {
  // The B is optional, as in Kubernetes: Mi is MiB, and M is MB.
  text = absl::StripTrailingAsciiWhitespace(text);
  if (absl::EndsWithIgnoreCase(text, "B")) text.remove_suffix(1);
  for (const auto& [unit, bytes] : kUnits) {
    const absl::string_view suffix = absl::StripSuffix(unit, "B");
    double count = 0;
    if (!absl::EndsWithIgnoreCase(text, suffix) ||
        !absl::SimpleAtod(text.substr(0, text.size() - suffix.size()), &count)) {
      continue;
    }
    const double total = count * static_cast<double>(bytes);
    if (!(total >= 0 && total < 0x1p62)) break;
    size->bytes = static_cast<int64_t>(total);
    return true;
  }
  *error = "expected a size such as 8GiB, 512MiB or 1GB";
  return false;
}

std::string AbslUnparseFlag(ByteSize size) {
  for (const auto& [suffix, bytes] : kUnits) {
    if (size.bytes >= bytes && size.bytes % bytes == 0)
      return absl::StrCat(size.bytes / bytes, suffix);
  }
  return "0";
}

bool AbslParseFlag(absl::string_view text, AutoByteSize* size, std::string* error) {
  ByteSize parsed;
  const bool is_auto = text == "auto";
  if (!is_auto && !AbslParseFlag(text, &parsed, error)) return false;
  size->bytes = is_auto ? std::nullopt : std::optional(parsed.bytes);
  return true;
}

std::string AbslUnparseFlag(AutoByteSize size) {
  return size.bytes ? AbslUnparseFlag(ByteSize{*size.bytes}) : "auto";
}

}  // namespace attnd
