// Lists and opens Vulkan devices. Only the implementation in driver/ includes the Vulkan headers,
// because they take many seconds to compile.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/gpu/device.h"
#include "kernels/vulkan/device_choice.h"

namespace attnd::vulkan {

enum class Shader : uint8_t {
  kAppend,
  kMoveTokens,
  kPackQueries,
  kMergeSplits,
  kAttentionScalar,
  kAttentionMatrix,
};

// A GPU device that also compiles the embedded shaders.
class Device : public gpu::Device {
 public:
  virtual const DeviceDescription& description() const = 0;
  // Returns the pipeline for `shader` with these specialization constants, ordered by constant_id.
  // The pipeline lives as long as the device. Returns INTERNAL if compilation fails.
  virtual absl::StatusOr<const gpu::Pipeline*> GetOrCompilePipeline(
      Shader shader, const std::vector<uint32_t>& constants) = 0;

  const std::string& name() const final { return description().name; }
  int64_t memory_bytes() const final { return description().memory_bytes; }
  int64_t max_buffer_bytes() const final { return description().max_buffer_bytes; }

  // Simulates device loss for tests: submissions run no commands, but still signal their fences.
  std::atomic<bool> should_drop_submissions = false;
};

// Receives each warning or error message of the Khronos validation layer.
using ValidationCallback = std::function<void(const char*)>;

// Returns the devices in the order of RankDevices, or UNAVAILABLE if this build or this machine has
// no Vulkan support.
absl::StatusOr<std::vector<DeviceDescription>> ListDevices();

// Opens the device that ChooseDevice returns for `selector`. If `on_validation_message` is set,
// enables the validation layer, and returns NOT_FOUND if that layer is not installed.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(
    absl::string_view selector, const ValidationCallback& on_validation_message = nullptr);

}  // namespace attnd::vulkan
