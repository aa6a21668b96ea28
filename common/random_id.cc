#include "common/random_id.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>

#include "absl/strings/escaping.h"

namespace attnd {

std::string GenerateRandomId() {
  char bytes[kRandomIdLength / 2];
  if (getentropy(bytes, sizeof bytes) != 0) {
    // Only a kernel or sandbox without getrandom gets here, and no handle would be safe on it.
    std::perror("getentropy");
    std::abort();
  }
  return absl::BytesToHexString({bytes, sizeof bytes});
}

uint64_t GenerateNumericId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1, uint64_t{1} << 60)(device);
}

}  // namespace attnd
