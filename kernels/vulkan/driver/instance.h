// Loads Vulkan at run time and enumerates its physical devices.
#pragma once

#include <exception>
#include <vulkan/vulkan_raii.hpp>

#include "absl/strings/str_cat.h"
#include "kernels/vulkan/device.h"

namespace attnd::vulkan {

// Calls `function`, which returns a Status or StatusOr, and converts Vulkan-Hpp exceptions to
// statuses.
template <class Function>
auto CatchVulkanErrors(Function function) -> decltype(function()) {
  try {
    return function();
  } catch (const vk::OutOfDeviceMemoryError&) {
    return absl::ResourceExhaustedError("the Vulkan device is out of memory");
  } catch (const vk::OutOfHostMemoryError&) {
    return absl::ResourceExhaustedError("the Vulkan driver is out of host memory");
  } catch (const std::exception& error) {
    return absl::DataLossError(absl::StrCat("the Vulkan device failed: ", error.what()));
  }
}

// Owns the Vulkan loader, a VkInstance and the descriptions of its devices.
class Instance {
 public:
  // Enables the validation layer if `on_validation_message` is set.
  static absl::StatusOr<std::unique_ptr<Instance>> Create(ValidationCallback on_validation_message);

  // Throws if the loader or a driver is missing. Create returns a status instead.
  explicit Instance(ValidationCallback on_validation_message);

  const vk::raii::Instance& handle() const { return instance_; }
  const std::vector<DeviceDescription>& ranked_devices() const { return ranked_devices_; }
  const vk::raii::PhysicalDevice& GetPhysicalDevice(const DeviceDescription& device) const {
    return physical_devices_[device.loader_index];
  }

 private:
  ValidationCallback on_validation_message_;
  vk::raii::Context context_;
  vk::raii::Instance instance_ = nullptr;
  vk::raii::DebugUtilsMessengerEXT messenger_ = nullptr;
  std::vector<vk::raii::PhysicalDevice> physical_devices_;
  std::vector<DeviceDescription> ranked_devices_;
};

// Returns a queue family that supports compute and timestamps. Prefers one without graphics, which
// the desktop does not use.
std::optional<uint32_t> FindComputeQueueFamily(const vk::raii::PhysicalDevice& device);

}  // namespace attnd::vulkan
