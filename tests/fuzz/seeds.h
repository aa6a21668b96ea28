// The initial corpus of the fuzzers.
#pragma once

#include <map>
#include <string>

#include "tests/fuzz/script.h"

namespace attnd::fuzz {

// Returns the seed scripts by name. All their calls succeed, and together they use every feature.
std::map<std::string, Script> BuildSeeds(Transport transport);

}  // namespace attnd::fuzz
