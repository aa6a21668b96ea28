#include "kernels/vulkan/driver/instance.h"

#include <algorithm>
#include <set>

#include "common/status.h"

namespace attnd::vulkan {
namespace {

using vk::raii::PhysicalDevice;

constexpr char kValidationLayer[] = "VK_LAYER_KHRONOS_validation";

template <class Properties>
Properties GetProperties(const PhysicalDevice& device) {
  return device.getProperties2<vk::PhysicalDeviceProperties2, Properties>()
      .template get<Properties>();
}

template <class Features>
Features GetFeatures(const PhysicalDevice& device) {
  return device.getFeatures2<vk::PhysicalDeviceFeatures2, Features>().template get<Features>();
}

std::string GetUnusableReason(const PhysicalDevice& device) {
  if (device.getProperties().apiVersion < vk::ApiVersion13) return "lacks Vulkan 1.3";
  if (!FindComputeQueueFamily(device)) return "has no compute queue";
  if (!GetFeatures<vk::PhysicalDeviceVulkan11Features>(device).storageBuffer16BitAccess) {
    return "lacks 16-bit storage";
  }
  return "";
}

std::vector<MatrixShape> ListMatrixShapes(const PhysicalDevice& device) {
  const auto subgroups = GetProperties<vk::PhysicalDeviceVulkan13Properties>(device);
  if (!GetFeatures<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>(device).cooperativeMatrix ||
      !GetFeatures<vk::PhysicalDeviceVulkan12Features>(device).shaderFloat16 ||
      !(subgroups.requiredSubgroupSizeStages & vk::ShaderStageFlagBits::eCompute)) {
    return {};
  }
  std::vector<MatrixShape> shapes;
  for (const auto& candidate : device.getCooperativeMatrixPropertiesKHR()) {
    using enum vk::ComponentTypeKHR;
    if (candidate.scope == vk::ScopeKHR::eSubgroup && candidate.AType == eFloat16 &&
        candidate.BType == eFloat16 && candidate.CType == eFloat32 &&
        candidate.ResultType == eFloat32 && !candidate.saturatingAccumulation) {
      shapes.push_back({candidate.MSize, candidate.NSize, candidate.KSize});
    }
  }
  return shapes;
}

int GetCoreCount(const PhysicalDevice& device, const std::set<std::string>& extensions) {
  if (extensions.contains(vk::NVShaderSmBuiltinsExtensionName)) {
    return static_cast<int>(
        GetProperties<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>(device).shaderSMCount);
  }
  if (extensions.contains(vk::AMDShaderCoreProperties2ExtensionName)) {
    return static_cast<int>(
        GetProperties<vk::PhysicalDeviceShaderCoreProperties2AMD>(device).activeComputeUnitCount);
  }
  // Other drivers do not report a count, so assume a typical one.
  return device.getProperties().deviceType == vk::PhysicalDeviceType::eDiscreteGpu ? 32 : 8;
}

DeviceDescription DescribeDevice(const PhysicalDevice& device, size_t index) {
  using Kind = DeviceDescription::Kind;
  const vk::PhysicalDeviceProperties properties = device.getProperties();
  const vk::PhysicalDeviceLimits& limits = properties.limits;
  DeviceDescription description{
      .name = properties.deviceName,
      .kind = properties.deviceType == vk::PhysicalDeviceType::eCpu           ? Kind::kSoftware
              : properties.deviceType == vk::PhysicalDeviceType::eDiscreteGpu ? Kind::kDiscrete
                                                                              : Kind::kIntegrated,
      .unusable_reason = GetUnusableReason(device),
      .vendor_id = properties.vendorID,
      .device_id = properties.deviceID,
      .loader_index = index,
      .max_workgroup_threads =
          std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
      .max_workgroup_count = limits.maxComputeWorkGroupCount[0],
      .shared_memory_bytes = limits.maxComputeSharedMemorySize};
  const vk::PhysicalDeviceMemoryProperties memory = device.getMemoryProperties();
  for (const vk::MemoryHeap& heap : std::span(memory.memoryHeaps).first(memory.memoryHeapCount)) {
    if (!(heap.flags & vk::MemoryHeapFlagBits::eDeviceLocal)) continue;
    description.memory_bytes = std::max(description.memory_bytes, static_cast<int64_t>(heap.size));
  }
  if (!description.unusable_reason.empty()) return description;

  std::set<std::string> extensions;
  for (const auto& extension : device.enumerateDeviceExtensionProperties())
    extensions.insert(extension.extensionName);
  const auto properties_1_1 = GetProperties<vk::PhysicalDeviceVulkan11Properties>(device);
  const auto properties_1_2 = GetProperties<vk::PhysicalDeviceVulkan12Properties>(device);
  description.driver =
      absl::StrCat(properties_1_2.driverName.data(), " ", properties_1_2.driverInfo.data());
  description.is_layered = properties_1_2.driverID == vk::DriverId::eMesaDozen ||
                           properties_1_2.driverID == vk::DriverId::eMesaVenus ||
                           extensions.contains("VK_MSFT_layered_driver");
  if (extensions.contains(vk::EXTPciBusInfoExtensionName)) {
    const auto bus = GetProperties<vk::PhysicalDevicePCIBusInfoPropertiesEXT>(device);
    description.pci_address = {bus.pciDomain, bus.pciBus, bus.pciDevice, bus.pciFunction};
  }
  if (extensions.contains(vk::KHRCooperativeMatrixExtensionName))
    description.matrix_shapes = ListMatrixShapes(device);
  description.subgroup_size = properties_1_1.subgroupSize;
  description.max_buffer_bytes = static_cast<int64_t>(std::min<uint64_t>(
      {properties_1_1.maxMemoryAllocationSize, INT64_MAX,
       GetProperties<vk::PhysicalDeviceVulkan13Properties>(device).maxBufferSize}));
  description.core_count = GetCoreCount(device, extensions);
  return description;
}

vk::Bool32 ForwardValidationMessage(vk::DebugUtilsMessageSeverityFlagBitsEXT,
                                    vk::DebugUtilsMessageTypeFlagsEXT,
                                    const vk::DebugUtilsMessengerCallbackDataEXT* data,
                                    void* on_validation_message) {
  (*static_cast<ValidationCallback*>(on_validation_message))(data->pMessage);
  return vk::False;
}

}  // namespace

std::optional<uint32_t> FindComputeQueueFamily(const PhysicalDevice& device) {
  std::optional<uint32_t> graphics_family;
  const std::vector<vk::QueueFamilyProperties> families = device.getQueueFamilyProperties();
  for (uint32_t index = 0; index < families.size(); ++index) {
    const vk::QueueFlags flags = families[index].queueFlags;
    if (!(flags & vk::QueueFlagBits::eCompute) || families[index].timestampValidBits == 0) continue;
    if (!(flags & vk::QueueFlagBits::eGraphics)) return index;
    if (!graphics_family) graphics_family = index;
  }
  return graphics_family;
}

Instance::Instance(ValidationCallback on_validation_message)
    : on_validation_message_(std::move(on_validation_message)) {
  const vk::ApplicationInfo application("attnd", 0, nullptr, 0, vk::ApiVersion13);
  vk::InstanceCreateInfo info({}, &application);
  const char* const layers[] = {kValidationLayer};
  const char* const extensions[] = {vk::EXTDebugUtilsExtensionName,
                                    vk::EXTLayerSettingsExtensionName};
  const vk::Bool32 is_enabled = vk::True;
  const vk::LayerSettingEXT synchronization(kValidationLayer, "validate_sync",
                                            vk::LayerSettingTypeEXT::eBool32, 1, &is_enabled);
  const vk::LayerSettingsCreateInfoEXT settings(synchronization);
  if (on_validation_message_)
    info.setPEnabledLayerNames(layers).setPEnabledExtensionNames(extensions).setPNext(&settings);
  instance_ = context_.createInstance(info);
  if (on_validation_message_) {
    using Severity = vk::DebugUtilsMessageSeverityFlagBitsEXT;
    using Type = vk::DebugUtilsMessageTypeFlagBitsEXT;
    messenger_ = instance_.createDebugUtilsMessengerEXT({{},
                                                         Severity::eWarning | Severity::eError,
                                                         Type::eValidation | Type::ePerformance,
                                                         ForwardValidationMessage,
                                                         &on_validation_message_});
  }
  physical_devices_ = instance_.enumeratePhysicalDevices();
  for (size_t index = 0; index < physical_devices_.size(); ++index)
    ranked_devices_.push_back(DescribeDevice(physical_devices_[index], index));
  ranked_devices_ = RankDevices(std::move(ranked_devices_));
}

absl::StatusOr<std::unique_ptr<Instance>> Instance::Create(
    ValidationCallback on_validation_message) {
  try {
    return std::make_unique<Instance>(std::move(on_validation_message));
  } catch (const vk::LayerNotPresentError&) {
    return absl::NotFoundError("Vulkan's validation layer is not installed");
  } catch (const vk::SystemError& error) {
    return absl::UnavailableError(
        absl::StrCat("Vulkan has no working driver (", error.what(), ")"));
  } catch (const std::exception&) {
    return absl::UnavailableError("Vulkan's loader, libvulkan.so.1, is not installed");
  }
}

absl::StatusOr<std::vector<DeviceDescription>> ListDevices() {
  ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<Instance> instance, Instance::Create(nullptr));
  return instance->ranked_devices();
}

}  // namespace attnd::vulkan
