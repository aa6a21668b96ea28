#pragma once

#include <cstdint>
#include <string>

namespace attnd {

inline constexpr size_t kRandomIdLength = 32;

// Returns 128 bits from the system's secure generator, as kRandomIdLength hexadecimal digits.
std::string GenerateRandomId();
// Returns a nonzero number with 60 random bits. It is not a secret.
uint64_t GenerateNumericId();

}  // namespace attnd
