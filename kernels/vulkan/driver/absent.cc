// A stub that replaces the other files of this directory in a build without a Vulkan SDK.
#include "kernels/vulkan/device.h"

namespace attnd::vulkan {

absl::StatusOr<std::vector<DeviceDescription>> ListDevices() {
  return absl::UnavailableError("this build has no Vulkan, because no Vulkan SDK was found");
}

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(absl::string_view, const ValidationCallback&) {
  return ListDevices().status();
}

}  // namespace attnd::vulkan
