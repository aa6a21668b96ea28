// The attention backend that keeps the KV cache on a Vulkan device.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/core/backend.h"
#include "kernels/vulkan/device.h"

namespace attnd {

// The device limits and work sizes that the backend uses. Tests lower them to reach the code that
// splits work.
struct VulkanLimits {
  // Returns the default limits for `device`.
  static VulkanLimits GetDefaults(const vulkan::DeviceDescription& device);

  vulkan::DeviceDescription device;
  // The target cost of one submission, in the planner's cost units (floating-point operations).
  double submission_cost = 0;
  // The cost of transferring one byte to or from the device, in the same units.
  double byte_cost = 0;
  int64_t staging_bytes = 0;  // The initial size of each staging buffer.
};

// Returns the values of BackendOptions::kernels that `device` supports, fastest first.
std::vector<std::string> ListVulkanKernels(const vulkan::DeviceDescription& device);

// Creates the backend and allocates its whole page pool. `limits` must not exceed those of
// `device`.
absl::StatusOr<std::unique_ptr<Backend>> MakeVulkanBackend(std::shared_ptr<vulkan::Device> device,
                                                           const VulkanLimits& limits,
                                                           const BackendOptions& options);

}  // namespace attnd
