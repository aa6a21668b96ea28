// Macros and helpers for returning errors as absl::Status.
#pragma once

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#define ATTND_RETURN_IF_ERROR(expression)                               \
  do {                                                                  \
    if (absl::Status attnd_status = (expression); !attnd_status.ok()) { \
      return attnd_status;                                              \
    }                                                                   \
  } while (false)

#define ATTND_JOIN_EXPANDED(a, b) a##b
#define ATTND_JOIN(a, b) ATTND_JOIN_EXPANDED(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ATTND_ASSIGN_OR_RETURN(target, expression)                                        \
  auto ATTND_JOIN(result_, __LINE__) = (expression);                                      \
  if (!ATTND_JOIN(result_, __LINE__).ok()) return ATTND_JOIN(result_, __LINE__).status(); \
  target = *std::move(ATTND_JOIN(result_, __LINE__))

// NOLINTEND(bugprone-macro-parentheses)

namespace attnd {

template <class... Args>
absl::Status InvalidArgumentError(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// Returns an error that names `field` unless low <= value <= high.
inline absl::Status CheckRange(absl::string_view field, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return InvalidArgumentError("%s is %d; expected %d to %d", field, value, low, high);
}

// Prefixes an error's message with the path of the enclosing field, such as "layers[3].".
inline absl::Status PrefixErrorPath(absl::string_view list, size_t index,
                                    const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(list, "[", index, "].", status.message())};
}

// Quotes, escapes and shortens a caller's text, so that it is safe in a log or on a terminal.
inline std::string EscapeForMessage(absl::string_view text) {
  constexpr size_t kMaxShownBytes = 80;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kMaxShownBytes)),
                      text.size() > kMaxShownBytes ? "\"..." : "\"");
}

}  // namespace attnd
