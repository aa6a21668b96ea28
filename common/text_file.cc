#include "common/text_file.h"

#include <cerrno>
#include <fstream>
#include <system_error>

#include "absl/strings/str_replace.h"
#include "common/status.h"

namespace attnd {
namespace {

// This is several times the size of the largest model file, or of a bundle of all public CAs.
constexpr int64_t kMaxFileBytes = 4 << 20;

}  // namespace

absl::StatusOr<std::string> ReadTextFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  for (char buffer[4096]; file && std::ssize(text) <= kMaxFileBytes;) {
    text.append(buffer, file.read(buffer, sizeof buffer).gcount());
  }
  if (std::ssize(text) > kMaxFileBytes)
    return InvalidArgumentError("it has more than %d bytes", kMaxFileBytes);
  if (!file.eof())
    return InvalidArgumentError("cannot read it: %s", std::generic_category().message(errno));
  if (text.find('\0') != std::string::npos)
    return InvalidArgumentError("it is not UTF-8 text; is it UTF-16, or binary?");
  // A concatenated file, such as a certificate chain, can have byte-order marks in the middle.
  return absl::StrReplaceAll(text, {{"\xEF\xBB\xBF", ""}, {"\r\n", "\n"}, {"\r", "\n"}});
}

absl::Status PrefixErrorWithFile(absl::string_view role, const std::string& path,
                                 const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(),
          absl::StrCat(role, " \"", absl::Utf8SafeCHexEscape(path), "\": ", status.message())};
}

}  // namespace attnd
