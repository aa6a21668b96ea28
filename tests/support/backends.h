// Creates the backends that tests run on.
#pragma once

#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "kernels/backend_factory.h"
#include "kernels/vulkan/vulkan_backend.h"
#include "tests/support/matchers.h"

namespace attnd::test {

// A backend and one of its kernel sets. This is the parameter of the conformance tests.
struct BackendChoice {
  std::string backend;
  std::string kernels;  // Empty selects the backend's default.
  // For Vulkan only: lowers the limits far below any real device's, so that small inputs reach
  // them.
  bool has_minimum_limits = false;

  // Returns the suffix of a parameterized test's name.
  std::string GetName() const {
    return (kernels.empty() ? backend : backend + "_" + kernels) +
           (has_minimum_limits ? "_minimum_limits" : "");
  }
  // Creates the backend with `kernels` in place of `base_options.kernels`. Throws on failure.
  std::unique_ptr<Backend> CreateBackend(const BackendOptions& base_options) const;
  friend void PrintTo(const BackendChoice& choice, std::ostream* out) { *out << choice.GetName(); }
};

// Returns every backend and kernel set that this machine can run. Add a new backend here to run the
// conformance suite on it.
std::vector<BackendChoice> ListBackendChoices();

// Returns the preferred Vulkan device, which all tests share, or null if there is none. If the
// validation layer is installed, each of its messages fails the current test. If the environment
// variable ATTND_EXPECTS_VULKAN is set, a missing device or validation layer is an error.
std::shared_ptr<vulkan::Device> GetSharedVulkanDevice();

// Sets every bit in a range of the backend's pool, so that a kernel that uses unwritten memory
// computes NaN. That bit pattern is NaN in f32, f16 and bf16.
inline void FillWithNan(Backend& backend, PageAddress address, int64_t bytes) {
  std::vector<std::byte> nan_bytes(bytes, std::byte{0xff});
  const HostCopy copy{address, nan_bytes};
  ValueOrDie(backend.Upload({&copy, 1}));
}

}  // namespace attnd::test
