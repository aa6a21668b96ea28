// The implementation of gpu::CommandBuffer on the Vulkan API.
#include <array>
#include <cstring>

#include "common/status.h"
#include "kernels/vulkan/driver/logical_device.h"

namespace attnd::vulkan {

using PipelineStage = vk::PipelineStageFlagBits;
using Access = vk::AccessFlagBits;

class VulkanCommandBuffer final : public gpu::CommandBuffer {
 public:
  explicit VulkanCommandBuffer(LogicalDevice& device)
      : device_(device),
        pool_(device.device_, {vk::CommandPoolCreateFlagBits::eTransient, device.queue_family_}),
        commands_(std::move(device.device_.allocateCommandBuffers(
            {pool_, vk::CommandBufferLevel::ePrimary, 1})[0])),
        fence_(device.device_, vk::FenceCreateInfo()),
        timestamps_(device.device_, {{}, vk::QueryType::eTimestamp, 3}),
        completion_marker_(device.device_, device.allocator_.get(), sizeof submission_serial_,
                           gpu::Buffer::Usage::kDownload),
        tick_nanoseconds_(device.physical_device_.getProperties().limits.timestampPeriod),
        tick_mask_(~uint64_t{0} >>
                   (64 - device.physical_device_.getQueueFamilyProperties()[device.queue_family_]
                             .timestampValidBits)) {
    std::memcpy(completion_marker_.mapped, &submission_serial_, sizeof submission_serial_);
  }

  absl::Status Begin() override {
    return CatchVulkanErrors([&] {
      pool_.reset();
      commands_.begin({vk::CommandBufferUsageFlagBits::eOneTimeSubmit});
      commands_.resetQueryPool(timestamps_, 0, 3);
      InsertBarrier();
      commands_.writeTimestamp(PipelineStage::eBottomOfPipe, timestamps_, 0);
      has_timestamp_ = false;
      return absl::OkStatus();
    });
  }

  void Dispatch(const gpu::Pipeline& pipeline, gpu::descriptor::DispatchArgs args, uint32_t grid_x,
                uint32_t grid_y) override {
    commands_.bindPipeline(vk::PipelineBindPoint::eCompute,
                           static_cast<const ComputePipeline&>(pipeline).handle);
    commands_.pushConstants<gpu::descriptor::DispatchArgs>(
        device_.pipeline_layout_, vk::ShaderStageFlagBits::eCompute, 0, args);
    commands_.dispatch(grid_x, grid_y, 1);
  }

  void CopyBuffer(const gpu::Buffer& source, int64_t source_offset, const gpu::Buffer& destination,
                  int64_t destination_offset, int64_t bytes) override {
    commands_.copyBuffer(AllocatedBuffer::GetHandle(source),
                         AllocatedBuffer::GetHandle(destination),
                         vk::BufferCopy(source_offset, destination_offset, bytes));
  }

  void InsertBarrier() override {
    InsertBarrierBefore(kComputeAndTransferStages, Access::eMemoryRead | Access::eMemoryWrite);
  }

  void WriteTimestamp() override {
    commands_.writeTimestamp(PipelineStage::eBottomOfPipe, timestamps_, 1);
    has_timestamp_ = true;
  }

  absl::Status Submit() override {
    return CatchVulkanErrors([&] {
      if (!has_timestamp_) WriteTimestamp();
      commands_.writeTimestamp(PipelineStage::eBottomOfPipe, timestamps_, 2);
      // vkWaitForFences can succeed after device loss, so the last command writes the submission's
      // serial number to a completion marker, which Wait checks.
      InsertBarrier();
      commands_.fillBuffer(AllocatedBuffer::GetHandle(completion_marker_), 0,
                           sizeof submission_serial_, ++submission_serial_);
      InsertBarrierBefore(PipelineStage::eHost, Access::eHostRead);
      commands_.end();
      device_.device_.resetFences(*fence_);
      vk::SubmitInfo submission;
      if (!device_.should_drop_submissions) submission.setCommandBuffers(*commands_);
      const MutexLock lock(device_.queue_mutex_);
      device_.queue_.submit(submission, fence_);
      return absl::OkStatus();
    });
  }

  absl::StatusOr<Timings> Wait() override {
    return CatchVulkanErrors([&]() -> absl::StatusOr<Timings> {
      const auto polling_deadline = std::chrono::steady_clock::now() + GetPollingDuration();
      while (fence_.getStatus() == vk::Result::eNotReady &&
             std::chrono::steady_clock::now() < polling_deadline) {
      }
      const vk::Result wait_result = device_.device_.waitForFences(*fence_, true, UINT64_MAX);
      if (wait_result != vk::Result::eSuccess ||
          std::memcmp(completion_marker_.mapped, &submission_serial_, sizeof submission_serial_) !=
              0) {
        return absl::DataLossError(
            "the Vulkan device failed: the fence signalled, but the completion marker was not "
            "written (device lost)");
      }
      // The result is a pair in some versions of Vulkan-Hpp and a struct in others.
      const auto [status, ticks] = timestamps_.getResult<std::array<uint64_t, 3>>(
          0, 3, sizeof(uint64_t), vk::QueryResultFlagBits::e64 | vk::QueryResultFlagBits::eWait);
      return Timings{GetElapsedTime(ticks[0], ticks[1]), GetElapsedTime(ticks[1], ticks[2])};
    });
  }

 private:
  static constexpr vk::PipelineStageFlags kComputeAndTransferStages =
      PipelineStage::eComputeShader | PipelineStage::eTransfer;

  void InsertBarrierBefore(vk::PipelineStageFlags stages, vk::AccessFlags access) const {
    commands_.pipelineBarrier(kComputeAndTransferStages, stages, {},
                              vk::MemoryBarrier(Access::eMemoryWrite, access), {}, {});
  }

  // Returns how long Wait polls the fence before blocking. Blocking adds about 25 µs of latency. A
  // software device is not polled, because it needs the CPU core.
  std::chrono::microseconds GetPollingDuration() const {
    return std::chrono::microseconds(
        device_.description().kind == DeviceDescription::Kind::kSoftware ? 0 : 500);
  }

  std::chrono::nanoseconds GetElapsedTime(uint64_t start_tick, uint64_t end_tick) const {
    return std::chrono::nanoseconds(static_cast<int64_t>(
        static_cast<double>((end_tick - start_tick) & tick_mask_) * tick_nanoseconds_));
  }

  LogicalDevice& device_;
  uint32_t submission_serial_ = 0;
  bool has_timestamp_ = false;
  const vk::raii::CommandPool pool_;
  const vk::raii::CommandBuffer commands_;
  const vk::raii::Fence fence_;
  const vk::raii::QueryPool timestamps_;  // The start, WriteTimestamp and the end.
  const AllocatedBuffer completion_marker_;
  const double tick_nanoseconds_;
  const uint64_t tick_mask_;
};

absl::StatusOr<std::unique_ptr<gpu::CommandBuffer>> LogicalDevice::CreateCommandBuffer() {
  return CatchVulkanErrors([&]() -> absl::StatusOr<std::unique_ptr<gpu::CommandBuffer>> {
    return std::make_unique<VulkanCommandBuffer>(*this);
  });
}

}  // namespace attnd::vulkan
