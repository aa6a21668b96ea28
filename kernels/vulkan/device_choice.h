// Describes, ranks and selects Vulkan devices. This code makes no Vulkan calls.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd::vulkan {

// The shape of a cooperative matrix multiplication, [m, k] × [k, n], with f16 inputs and f32
// accumulators.
struct MatrixShape {
  uint32_t m = 0;
  uint32_t n = 0;
  uint32_t k = 0;

  bool operator==(const MatrixShape&) const = default;
};

struct DeviceDescription {
  enum class Kind : uint8_t { kDiscrete, kIntegrated, kSoftware };  // In order of preference.

  std::string name;
  std::string driver;
  Kind kind = Kind::kSoftware;
  std::string unusable_reason;  // Why attnd cannot use the device, or empty if it can.
  int64_t memory_bytes = 0;

  // These fields identify the physical GPU. A layered driver, which runs on top of another graphics
  // API, reports no PCI address.
  uint32_t vendor_id = 0;
  uint32_t device_id = 0;
  std::optional<std::array<uint32_t, 4>> pci_address;
  bool is_layered = false;
  size_t loader_index = 0;  // The device's index in the Vulkan loader's list.

  std::vector<MatrixShape> matrix_shapes;
  uint32_t subgroup_size = 0;
  uint32_t max_workgroup_threads = 0;
  uint32_t max_workgroup_count = 0;  // The maximum grid_x of one dispatch.
  uint32_t shared_memory_bytes = 0;  // The shared memory available to one workgroup.
  int64_t max_buffer_bytes = 0;
  // The number of multiprocessors or compute units, estimated if the driver does not report it.
  int core_count = 0;
};

const char* GetDeviceKindName(DeviceDescription::Kind kind);

// Sorts `devices` in order of preference. A GPU that several drivers expose is listed once, under
// its native driver.
std::vector<DeviceDescription> RankDevices(std::vector<DeviceDescription> devices);

// Selects a device from the result of RankDevices. `selector` is an index, a case-insensitive
// substring of a name, or empty for the best device. Fails if that device is unusable.
absl::StatusOr<DeviceDescription> ChooseDevice(const std::vector<DeviceDescription>& ranked,
                                               absl::string_view selector);

}  // namespace attnd::vulkan
