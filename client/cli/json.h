// The JSON output of attnctl's --json flag.
#pragma once

#include "nlohmann/json.hpp"

namespace attnd {

// Keeps an object's keys in insertion order.
using Json = nlohmann::ordered_json;

// Writes `document` to standard output as one line, and flushes it. Invalid UTF-8 is written as
// U+FFFD, and a number that is not finite as null.
void PrintJson(const Json& document);

}  // namespace attnd
