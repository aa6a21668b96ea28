#include "kernels/vulkan/device_choice.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace attnd::vulkan {
namespace {

// Returns whether `a` and `b` are one physical GPU. Without PCI addresses, the same model counts as
// one GPU under two drivers, and as two GPUs under one driver.
bool IsSameGpu(const DeviceDescription& a, const DeviceDescription& b) {
  if (a.pci_address && b.pci_address) return a.pci_address == b.pci_address;
  return a.vendor_id == b.vendor_id && a.device_id == b.device_id && a.driver != b.driver;
}

}  // namespace

const char* GetDeviceKindName(DeviceDescription::Kind kind) {
  if (kind == DeviceDescription::Kind::kDiscrete) return "discrete";
  return kind == DeviceDescription::Kind::kIntegrated ? "integrated" : "software";
}

std::vector<DeviceDescription> RankDevices(std::vector<DeviceDescription> devices) {
  // Sort the preferred driver of each GPU first, so that deduplication keeps it.
  std::ranges::sort(devices, {}, [](const DeviceDescription& device) {
    return std::tuple(!device.unusable_reason.empty(), device.is_layered,
                      device.matrix_shapes.empty(), device.loader_index);
  });
  std::vector<DeviceDescription> ranked;
  for (const DeviceDescription& device : devices) {
    const auto is_same = [&](const DeviceDescription& other) { return IsSameGpu(device, other); };
    if (std::ranges::none_of(ranked, is_same)) ranked.push_back(device);
  }
  std::ranges::sort(ranked, {}, [](const DeviceDescription& device) {
    return std::tuple(!device.unusable_reason.empty(), device.kind, -device.memory_bytes,
                      device.pci_address, device.loader_index);
  });
  return ranked;
}

absl::StatusOr<DeviceDescription> ChooseDevice(const std::vector<DeviceDescription>& ranked,
                                               absl::string_view selector) {
  if (ranked.empty()) return absl::UnavailableError("Vulkan has no device; is a driver installed?");
  size_t index = 0;
  if (!absl::SimpleAtoi(selector, &index) || index >= ranked.size()) {
    // A number of more than two digits, such as 4090, is treated as part of a name.
    const bool is_index = selector.size() <= 2 && absl::SimpleAtoi(selector, &index);
    const auto match = std::ranges::find_if(ranked, [&](const DeviceDescription& device) {
      return absl::StrContains(absl::AsciiStrToLower(device.name), absl::AsciiStrToLower(selector));
    });
    if (is_index || match == ranked.end()) {
      return InvalidArgumentError(
          "device is %s; expected 0 to %d, or part of a name that `attnctl devices` lists",
          EscapeForMessage(selector), ranked.size() - 1);
    }
    index = match - ranked.begin();
  }
  if (ranked[index].unusable_reason.empty()) return ranked[index];
  return absl::FailedPreconditionError(
      absl::StrCat(ranked[index].name, " ", ranked[index].unusable_reason));
}

}  // namespace attnd::vulkan
