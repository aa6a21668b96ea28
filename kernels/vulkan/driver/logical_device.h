// The implementation of Device and gpu::Buffer on the Vulkan API.
#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "common/mutex.h"
#include "kernels/vulkan/driver/instance.h"

// This header must follow the Vulkan headers.
#include <vk_mem_alloc.h>

namespace attnd::vulkan {

struct ComputePipeline : gpu::Pipeline {
  vk::raii::Pipeline handle;
};

// A VkBuffer and its memory. The constructor throws if allocation fails.
class AllocatedBuffer final : public gpu::Buffer {
 public:
  AllocatedBuffer(const vk::raii::Device& device, VmaAllocator allocator, int64_t size,
                  Usage usage);
  AllocatedBuffer(const AllocatedBuffer&) = delete;
  AllocatedBuffer& operator=(const AllocatedBuffer&) = delete;
  ~AllocatedBuffer() override { vmaDestroyBuffer(allocator_, handle_, allocation_); }

  static vk::Buffer GetHandle(const gpu::Buffer& buffer) {
    return static_cast<const AllocatedBuffer&>(buffer).handle_;
  }

 private:
  VmaAllocator allocator_;
  VkBuffer handle_ = nullptr;
  VmaAllocation allocation_ = nullptr;
};

// A VkDevice with one compute queue and a cache of compiled pipelines.
class LogicalDevice final : public Device {
 public:
  LogicalDevice(std::unique_ptr<Instance> instance, DeviceDescription description);

  const DeviceDescription& description() const override { return description_; }
  absl::StatusOr<std::unique_ptr<gpu::Buffer>> AllocateBuffer(int64_t bytes,
                                                              gpu::Buffer::Usage usage) override;
  absl::StatusOr<std::unique_ptr<gpu::CommandBuffer>> CreateCommandBuffer() override;
  absl::StatusOr<const gpu::Pipeline*> GetOrCompilePipeline(
      Shader shader, const std::vector<uint32_t>& constants) override
      ABSL_LOCKS_EXCLUDED(pipelines_mutex_);

 private:
  friend class VulkanCommandBuffer;

  vk::raii::Pipeline CompilePipeline(Shader shader, const std::vector<uint32_t>& constants) const;

  const std::unique_ptr<Instance> instance_;
  const DeviceDescription description_;
  const vk::raii::PhysicalDevice& physical_device_;
  const uint32_t queue_family_;
  const vk::raii::Device device_;
  const vk::raii::PipelineLayout pipeline_layout_;
  const std::unique_ptr<VmaAllocator_T, void (*)(VmaAllocator)> allocator_;

  Mutex queue_mutex_;
  const vk::raii::Queue queue_ ABSL_GUARDED_BY(queue_mutex_);
  Mutex pipelines_mutex_;
  std::map<std::pair<Shader, std::vector<uint32_t>>, ComputePipeline> pipelines_
      ABSL_GUARDED_BY(pipelines_mutex_);
};

}  // namespace attnd::vulkan
