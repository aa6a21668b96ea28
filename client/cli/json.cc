#include "client/cli/json.h"

#include <cstdio>

#include "absl/strings/str_format.h"

namespace attnd {

void PrintJson(const Json& document) {
  absl::PrintF("%s\n", document.dump(/*indent=*/-1, /*indent_char=*/' ', /*ensure_ascii=*/false,
                                     Json::error_handler_t::replace));
  (void)std::fflush(stdout);
}

}  // namespace attnd
