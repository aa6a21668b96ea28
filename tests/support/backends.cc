#include "tests/support/backends.h"

#include "kernels/cpu/cpu_backend.h"

#ifdef __x86_64__
namespace attnd::cpu::amx_model {
extern const Kernel kKernel;
}
#endif

namespace attnd::test {
namespace {

// Returns the instruction sets to test. If AVX512-BF16 is the best that the processor has, they
// include the AMX kernels compiled against amx_model.h, whose other instructions need AVX512-BF16.
std::vector<cpu::InstructionSet> ListTestedInstructionSets() {
  std::vector<cpu::InstructionSet> sets = cpu::ListSupportedInstructionSets();
#ifdef __x86_64__
  if (sets[0].name == std::string("avx512_bf16")) {
    sets.push_back({"amx_model", sets[0].kernel, &cpu::amx_model::kKernel});
  }
#endif
  std::erase_if(sets, cpu::IsOmitted);
  return sets;
}

VulkanLimits WithMinimumLimits(VulkanLimits limits) {
  limits.device.shared_memory_bytes = 16 << 10;  // The minimum that Vulkan guarantees.
  limits.device.max_workgroup_count = 50;
  limits.device.max_buffer_bytes = 16 << 20;
  limits.submission_cost = 2e6;
  limits.byte_cost = 10;
  limits.staging_bytes = 32 << 10;
  return limits;
}

}  // namespace

std::shared_ptr<vulkan::Device> GetSharedVulkanDevice() {
  // The device is never destroyed, because a driver's static objects may be destroyed before it.
  static const auto* const device = new std::shared_ptr<vulkan::Device>([] {
    auto open_result =
        vulkan::OpenDevice("", [](const char* message) { ADD_FAILURE() << message; });
    if (std::getenv("ATTND_EXPECTS_VULKAN") != nullptr) return ValueOrDie(open_result);
    if (absl::IsNotFound(open_result.status())) open_result = vulkan::OpenDevice("");
    return open_result.value_or(nullptr);
  }());
  return *device;
}

std::unique_ptr<Backend> BackendChoice::CreateBackend(const BackendOptions& base_options) const {
  BackendOptions options = base_options;
  options.kernels = kernels;
  if (backend == "cpu") return ValueOrDie(MakeCpuBackend(options, ListTestedInstructionSets()));
  if (backend != "vulkan") return ValueOrDie(MakeBackend(backend, options));
  const VulkanLimits limits = VulkanLimits::GetDefaults(GetSharedVulkanDevice()->description());
  return ValueOrDie(MakeVulkanBackend(
      GetSharedVulkanDevice(), has_minimum_limits ? WithMinimumLimits(limits) : limits, options));
}

std::vector<BackendChoice> ListBackendChoices() {
  std::vector<BackendChoice> choices = {{"reference"}};
  for (const cpu::InstructionSet& set : ListTestedInstructionSets())
    choices.push_back({"cpu", set.name});
  if (const std::shared_ptr<vulkan::Device> device = GetSharedVulkanDevice()) {
    const VulkanLimits limits = VulkanLimits::GetDefaults(device->description());
    for (const std::string& kernels : ListVulkanKernels(limits.device))
      choices.push_back({"vulkan", kernels});
    choices.push_back({"vulkan", ListVulkanKernels(WithMinimumLimits(limits).device)[0], true});
  }
  return choices;
}

}  // namespace attnd::test
