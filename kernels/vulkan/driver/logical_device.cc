#include "kernels/vulkan/driver/logical_device.h"

#include <span>

#include "absl/strings/str_format.h"
#include "common/status.h"

namespace attnd::vulkan {
namespace {

// Returns the embedded SPIR-V of `shader`. The build generates each file as an initializer list.
// The order must match enum Shader.
std::span<const uint32_t> GetSpirv(Shader shader) {
  static const std::initializer_list<uint32_t> kCode[] = {
#include "append.spv.inc"
      ,
#include "move_tokens.spv.inc"
      ,
#include "pack_queries.spv.inc"
      ,
#include "merge_splits.spv.inc"
      ,
#include "attention_scalar.spv.inc"
      ,
#include "attention_matrix.spv.inc"
  };
  return kCode[static_cast<int>(shader)];
}

vk::raii::Device CreateDevice(const vk::raii::PhysicalDevice& physical_device,
                              uint32_t queue_family, bool has_matrices) {
  const float priority = 1;
  const vk::DeviceQueueCreateInfo queue({}, queue_family, 1, &priority);
  const char* const extensions[] = {vk::KHRCooperativeMatrixExtensionName};
  vk::StructureChain chain(
      vk::DeviceCreateInfo({}, queue),
      vk::PhysicalDeviceVulkan11Features().setStorageBuffer16BitAccess(true),
      vk::PhysicalDeviceVulkan12Features()
          .setBufferDeviceAddress(true)
          .setVulkanMemoryModel(has_matrices)
          .setVulkanMemoryModelDeviceScope(has_matrices)
          .setShaderFloat16(has_matrices),
      vk::PhysicalDeviceVulkan13Features()
          .setMaintenance4(true)
          .setSubgroupSizeControl(true)
          .setComputeFullSubgroups(true),
      vk::PhysicalDeviceCooperativeMatrixFeaturesKHR().setCooperativeMatrix(true));
  if (has_matrices) {
    chain.get().setPEnabledExtensionNames(extensions);
  } else {
    chain.unlink<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>();
  }
  return physical_device.createDevice(chain.get());
}

VmaAllocator CreateAllocator(const vk::raii::Instance& instance, vk::PhysicalDevice physical_device,
                             vk::Device device) {
  const VmaVulkanFunctions functions{
      .vkGetInstanceProcAddr = instance.getDispatcher()->vkGetInstanceProcAddr,
      .vkGetDeviceProcAddr = instance.getDispatcher()->vkGetDeviceProcAddr};
  const VmaAllocatorCreateInfo info{.flags = VMA_ALLOCATOR_CREATE_BUFFER_DEVICE_ADDRESS_BIT,
                                    .physicalDevice = physical_device,
                                    .device = device,
                                    .pVulkanFunctions = &functions,
                                    .instance = *instance,
                                    .vulkanApiVersion = vk::ApiVersion13};
  VmaAllocator allocator = nullptr;
  vk::detail::resultCheck(vk::Result{vmaCreateAllocator(&info, &allocator)}, "vmaCreateAllocator");
  return allocator;
}

constexpr vk::PushConstantRange kPushConstantRange(vk::ShaderStageFlagBits::eCompute, 0,
                                                   sizeof(gpu::descriptor::DispatchArgs));

}  // namespace

AllocatedBuffer::AllocatedBuffer(const vk::raii::Device& device, VmaAllocator allocator,
                                 int64_t size, Usage usage)
    : allocator_(allocator) {
  using Flag = vk::BufferUsageFlagBits;
  const VkBufferCreateInfo buffer = vk::BufferCreateInfo(
      {}, size,
      Flag::eStorageBuffer | Flag::eShaderDeviceAddress | Flag::eTransferSrc | Flag::eTransferDst);
  VmaAllocationCreateInfo memory{.usage = usage == Usage::kDownload
                                              ? VMA_MEMORY_USAGE_AUTO_PREFER_HOST
                                              : VMA_MEMORY_USAGE_AUTO_PREFER_DEVICE};
  if (usage == Usage::kDevice) {
    // Otherwise the allocator may silently fall back to host memory, which is 50 times slower to
    // read.
    memory.requiredFlags = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  } else {
    memory.requiredFlags = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    memory.flags = VMA_ALLOCATION_CREATE_MAPPED_BIT |
                   (usage == Usage::kUpload ? VMA_ALLOCATION_CREATE_HOST_ACCESS_SEQUENTIAL_WRITE_BIT
                                            : VMA_ALLOCATION_CREATE_HOST_ACCESS_RANDOM_BIT);
  }
  VmaAllocationInfo allocation_info{};
  vk::detail::resultCheck(
      vk::Result{vmaCreateBufferWithAlignment(allocator, &buffer, &memory, 256, &handle_,
                                              &allocation_, &allocation_info)},
      "vmaCreateBuffer");
  bytes = size;
  address = device.getBufferAddress({handle_});
  mapped = static_cast<std::byte*>(allocation_info.pMappedData);
}

LogicalDevice::LogicalDevice(std::unique_ptr<Instance> instance, DeviceDescription description)
    : instance_(std::move(instance)),
      description_(std::move(description)),
      physical_device_(instance_->GetPhysicalDevice(description_)),
      queue_family_(FindComputeQueueFamily(physical_device_).value_or(0)),
      device_(CreateDevice(physical_device_, queue_family_, !description_.matrix_shapes.empty())),
      pipeline_layout_(device_, vk::PipelineLayoutCreateInfo({}, {}, kPushConstantRange)),
      allocator_(CreateAllocator(instance_->handle(), physical_device_, device_),
                 vmaDestroyAllocator),
      queue_(device_, queue_family_, 0) {}

absl::StatusOr<std::unique_ptr<gpu::Buffer>> LogicalDevice::AllocateBuffer(
    int64_t bytes, gpu::Buffer::Usage usage) {
  if (bytes > description_.max_buffer_bytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "a buffer of %d bytes is required, but the device's maximum buffer size is %d bytes", bytes,
        description_.max_buffer_bytes));
  }
  return CatchVulkanErrors([&]() -> absl::StatusOr<std::unique_ptr<gpu::Buffer>> {
    return std::make_unique<AllocatedBuffer>(device_, allocator_.get(), bytes, usage);
  });
}

vk::raii::Pipeline LogicalDevice::CompilePipeline(Shader shader,
                                                  const std::vector<uint32_t>& constants) const {
  const std::span<const uint32_t> code = GetSpirv(shader);
  const vk::raii::ShaderModule module(device_, {{}, code.size_bytes(), code.data()});
  std::vector<vk::SpecializationMapEntry> entries;
  entries.reserve(constants.size());
  for (uint32_t id = 0; id < constants.size(); ++id) entries.emplace_back(id, 4 * id, 4);
  const vk::SpecializationInfo specialization(entries.size(), entries.data(), 4 * constants.size(),
                                              constants.data());
  vk::PipelineShaderStageCreateInfo stage({}, vk::ShaderStageFlagBits::eCompute, module, "main",
                                          &specialization);
  const vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups(description_.subgroup_size);
  if (shader == Shader::kAttentionMatrix) {
    stage.setFlags(vk::PipelineShaderStageCreateFlagBits::eRequireFullSubgroups)
        .setPNext(&subgroups);
  }
  return {device_, nullptr, vk::ComputePipelineCreateInfo({}, stage, pipeline_layout_)};
}

absl::StatusOr<const gpu::Pipeline*> LogicalDevice::GetOrCompilePipeline(
    Shader shader, const std::vector<uint32_t>& constants) {
  const auto result = CatchVulkanErrors([&]() -> absl::StatusOr<const gpu::Pipeline*> {
    const std::pair key(shader, constants);
    MutexLock lock(pipelines_mutex_);
    if (const auto cached = pipelines_.find(key); cached != pipelines_.end())
      return &cached->second;
    // Compilation can take a second, so do not block other threads' lookups.
    lock.Unlock();
    ComputePipeline pipeline{{}, CompilePipeline(shader, constants)};
    lock.Lock();
    return &pipelines_.try_emplace(key, std::move(pipeline)).first->second;
  });
  // A compilation failure does not corrupt the cache, so do not report it as device loss.
  return absl::IsDataLoss(result.status()) ? absl::InternalError(result.status().message())
                                           : result;
}

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(
    absl::string_view selector, const ValidationCallback& on_validation_message) {
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Instance> instance,
                         Instance::Create(on_validation_message));
  ATTND_ASSIGN_OR_RETURN(DeviceDescription description,
                         ChooseDevice(instance->ranked_devices(), selector));
  return CatchVulkanErrors([&]() -> absl::StatusOr<std::shared_ptr<Device>> {
    return std::make_shared<LogicalDevice>(std::move(instance), std::move(description));
  });
}

}  // namespace attnd::vulkan
