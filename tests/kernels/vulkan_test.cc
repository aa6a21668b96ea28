// Tests of behaviour that is specific to the Vulkan backend. tests/conformance checks its outputs.
#include "kernels/vulkan/kernel_config.h"
#include "tests/support/mean_model.h"

namespace attnd::test {
namespace {

using vulkan::DeviceDescription;
using Kind = DeviceDescription::Kind;
using enum absl::StatusCode;

DeviceDescription MakeDiscreteGpu(const std::string& name, const std::string& driver,
                                  std::optional<uint32_t> bus) {
  DeviceDescription device{
      .name = name, .driver = driver, .kind = Kind::kDiscrete, .vendor_id = 1, .device_id = 2};
  if (bus) device.pci_address = {0, *bus, 0, 0};
  return device;
}

std::vector<std::string> GetDeviceNames(const std::vector<DeviceDescription>& devices) {
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const DeviceDescription& device : devices) names.push_back(device.name);
  return names;
}

TEST(VulkanDevices, RankingDeduplicatesGpusAndSelectorsResolve) {
  DeviceDescription layered = MakeDiscreteGpu("through D3D12", "dozen", std::nullopt);
  layered.is_layered = true;
  DeviceDescription with_matrices = MakeDiscreteGpu("first card", "native", 1);
  with_matrices.matrix_shapes = {{16, 16, 16}};
  const DeviceDescription software{.name = "software", .memory_bytes = 1 << 30};
  const DeviceDescription integrated{
      .name = "integrated", .kind = Kind::kIntegrated, .vendor_id = 7};
  const DeviceDescription unsupported{.name = "old",
                                      .kind = Kind::kDiscrete,
                                      .unusable_reason = "lacks Vulkan 1.3",
                                      .vendor_id = 8};
  const auto ranked = vulkan::RankDevices(
      {unsupported, software, layered, MakeDiscreteGpu("first card again", "other", 1), integrated,
       with_matrices, MakeDiscreteGpu("second card RTX 4090", "native", 2)});
  EXPECT_THAT(GetDeviceNames(ranked), testing::ElementsAre("first card", "second card RTX 4090",
                                                           "integrated", "software", "old"));
  EXPECT_EQ(vulkan::RankDevices({layered, layered}).size(), 2);

  for (const auto& [selector, index] : {std::pair{"", 0}, {"2", 2}, {"4090", 1}, {"rtx", 1}}) {
    EXPECT_EQ(ValueOrDie(vulkan::ChooseDevice(ranked, selector)).name, ranked[index].name)
        << selector;
  }
  EXPECT_TRUE(FailsWith(vulkan::ChooseDevice(ranked, "9"), kInvalidArgument, "expected 0 to 4"));
  EXPECT_TRUE(
      FailsWith(vulkan::ChooseDevice(ranked, "old"), kFailedPrecondition, "lacks Vulkan 1.3"));
  EXPECT_TRUE(FailsWith(vulkan::ChooseDevice({}, ""), kUnavailable, "driver"));
}

// The matrix shapes, subgroup sizes and shared memory sizes are typical of several GPU vendors.
TEST(VulkanKernelConfig, VariantsFitDeviceLimits) {
  const std::tuple<vulkan::MatrixShape, uint32_t, uint32_t> devices[] = {
      {{16, 16, 16}, 32, 48 << 10}, {{16, 8, 16}, 32, 48 << 10},  {{16, 16, 16}, 64, 64 << 10},
      {{8, 16, 16}, 16, 64 << 10},  {{64, 16, 16}, 64, 64 << 10}, {{32, 64, 16}, 128, 48 << 10}};
  for (const auto& [shape, subgroup_size, shared_memory_bytes] : devices) {
    const DeviceDescription device{.matrix_shapes = {{3, 5, 7}, shape},
                                   .subgroup_size = subgroup_size,
                                   .max_workgroup_threads = 1024,
                                   .shared_memory_bytes = shared_memory_bytes};
    ASSERT_EQ(vulkan::ChooseMatrixShape(device), shape);
    for (const int64_t dim : {1, 80, 128, 576, 2048}) {
      const vulkan::KernelConfig config(
          ValueOrDie(LayerSpec::Resolve({8, 2, dim}, DataType::kInt8)), device, shape, 64);
      for (const bool is_prefill : {false, true}) {
        const vulkan::AttentionVariant variant = config.GetVariant(is_prefill, false);
        const uint32_t thread_count = variant.constants[0];
        const uint32_t column_count = variant.constants[2] * 64;
        EXPECT_EQ(thread_count / subgroup_size * shape.n, 64);
        EXPECT_EQ(variant.tile_rows % shape.m, 0);
        EXPECT_LE(variant.tile_rows * column_count / thread_count, 128);
        EXPECT_GE(column_count * variant.grid_y, dim);
      }
    }
  }
  EXPECT_EQ(vulkan::ChooseMatrixShape({.matrix_shapes = {{64, 16, 16}},
                                       .subgroup_size = 64,
                                       .max_workgroup_threads = 1024,
                                       .shared_memory_bytes = 16 << 10}),
            std::nullopt);
}

class VulkanTest : public testing::Test {
 protected:
  void SetUp() override {
    if (GetSharedVulkanDevice() == nullptr)
      GTEST_SKIP() << "this build or this machine has no Vulkan device";
  }
};

TEST_F(VulkanTest, NonPowerOfTwoPagesDoNotCrossBufferBoundaries) {
  VulkanLimits limits = VulkanLimits::GetDefaults(GetSharedVulkanDevice()->description());
  limits.device.max_buffer_bytes = 64 << 10;
  // Three layers give 24 KiB pages, so each of the four 64 KiB buffers holds two pages.
  const MeanServer server(
      MakeMeanModel({MakeMeanLayer(), MakeMeanLayer(), MakeMeanLayer()}),
      ValueOrDie(MakeVulkanBackend(GetSharedVulkanDevice(), limits,
                                   {.pool_bytes = kPoolBytes, .page_tokens = 16})));
  for (int iteration = 0; iteration < 2; ++iteration) {
    ASSERT_EQ(ValueOrDie(server.model.FreeTokens()), 128);
    Sequence sequence = server.OpenSequence();
    EXPECT_EQ(GetErrorReasons(
                  RunPrefill(server.model, {&sequence}, MakeConsecutiveValues(0, 129)).status()),
              std::vector{Reason::kCanNeverFit});
    for (const int64_t layer : {2, 1, 0}) {
      EXPECT_FLOAT_EQ(ValueOrDie(RunPrefill(server.model, {&sequence},
                                            MakeConsecutiveValues(layer, 128), layer))
                          .back(),
                      63.5F + static_cast<float>(layer));
    }
  }
}

TEST_F(VulkanTest, DeviceLossFailsSequencesWithoutStaleOutput) {
  const std::shared_ptr<vulkan::Device> device = ValueOrDie(vulkan::OpenDevice(""));
  const MeanServer server(
      MakeMeanModel(),
      ValueOrDie(MakeVulkanBackend(device, VulkanLimits::GetDefaults(device->description()),
                                   {.pool_bytes = kPoolBytes})));
  Sequence sequence = server.OpenSequence();
  Sequence other_sequence = server.OpenSequence();
  for (const float value : {1.0F, 2.0F}) ValueOrDie(RunPrefill(server.model, {&sequence}, {value}));

  device->should_drop_submissions = true;
  MeanTensors tensors({3});
  EXPECT_TRUE(FailsWith(server.model.Prefill(0, sequence, tensors.zeros, tensors.zeros, tensors.v,
                                             {tensors.out.mutable_view()}),
                        kDataLoss));
  EXPECT_THAT(GetRowValues(tensors.out), testing::ElementsAre(-1));
  device->should_drop_submissions = false;
  EXPECT_TRUE(FailsWith(RunPrefill(server.model, {&other_sequence}, {1}), kDataLoss));
  EXPECT_TRUE(FailsWith(sequence.Fork(), kDataLoss));
  EXPECT_TRUE(FailsWith(server.model.OpenSequence(), kDataLoss));
  ValueOrDie(sequence.Release());
}

TEST_F(VulkanTest, ValidationLayerReportsMissingBarrier) {
  std::string validation_messages;
  const auto device =
      vulkan::OpenDevice("", [&](const char* message) { validation_messages += message; });
  if (absl::IsNotFound(device.status())) GTEST_SKIP() << device.status().message();
  const auto buffer =
      ValueOrDie(ValueOrDie(device)->AllocateBuffer(256, gpu::Buffer::Usage::kDevice));
  const auto commands = ValueOrDie(ValueOrDie(device)->CreateCommandBuffer());
  ValueOrDie(commands->Begin());
  commands->CopyBuffer(*buffer, 0, *buffer, 64, 64);
  commands->CopyBuffer(*buffer, 64, *buffer, 128, 64);
  EXPECT_THAT(validation_messages, testing::HasSubstr("READ_AFTER_WRITE"));
}

TEST_F(VulkanTest, AutoBackendSkipsSoftwareDevice) {
  std::string reasons;
  const auto backend =
      ValueOrDie(MakeBackend("auto", {.pool_bytes = 1 << 20}, [&](auto device_name, auto reason) {
        absl::StrAppend(&reasons, device_name, reason);
      }));
  const DeviceDescription& best = GetSharedVulkanDevice()->description();
  EXPECT_EQ(backend->info().name, best.kind == Kind::kDiscrete ? "vulkan" : "cpu") << reasons;
  if (best.kind == Kind::kSoftware) {
    EXPECT_THAT(reasons, testing::HasSubstr(best.name + "it is a software device"));
  }
}

}  // namespace
}  // namespace attnd::test
