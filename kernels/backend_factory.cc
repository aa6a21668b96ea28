#include "kernels/backend_factory.h"

#include <bit>

#include "common/status.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"
#include "kernels/self_test.h"
#include "kernels/vulkan/vulkan_backend.h"

namespace attnd {
namespace {

using BackendOrError = absl::StatusOr<std::unique_ptr<Backend>>;

absl::Status CheckBackendOptions(const BackendOptions& options) {
  const int64_t page_tokens = options.page_tokens;
  if (page_tokens != 0 &&
      (page_tokens < 16 || page_tokens > 1024 || !std::has_single_bit<uint64_t>(page_tokens))) {
    return InvalidArgumentError("page_tokens is %d; expected a power of two from 16 to 1024",
                                page_tokens);
  }
  if (options.pool_bytes < kSelfTestBytes) {
    return InvalidArgumentError("cache_size is %d bytes; expected at least %d", options.pool_bytes,
                                kSelfTestBytes);
  }
  return CheckRange("threads", options.thread_count, 0, 1024);
}

// The OS commits the pool's pages on first use. Without this check, an oversized pool would start
// successfully, and a later request would trigger the out-of-memory killer.
absl::Status CheckFitsOnHost(const BackendOptions& options) {
  if (options.pool_bytes <= options.max_host_bytes) return absl::OkStatus();
  return InvalidArgumentError(
      "cache_size is %dMiB, but this process may use only %dMiB; pass a smaller --cache_size",
      options.pool_bytes >> 20, options.max_host_bytes >> 20);
}

// Returns `backend` if it passes the self-test, and otherwise the error.
BackendOrError RequireSelfTest(BackendOrError backend) {
  if (backend.ok()) ATTND_RETURN_IF_ERROR(RunSelfTest(**backend));
  return backend;
}

// Uses the kernel variant in `options`, or if there is none, the first that passes the self-test.
BackendOrError MakeTestedVulkanBackend(absl::string_view device_selector, BackendOptions options,
                                       const OnDeviceSkipped& on_skipped) {
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<vulkan::Device> device,
                         vulkan::OpenDevice(device_selector));
  if (device->description().kind != vulkan::DeviceDescription::Kind::kDiscrete) {
    ATTND_RETURN_IF_ERROR(CheckFitsOnHost(options));
  }
  const std::vector<std::string> variants = options.kernels.empty()
                                                ? ListVulkanKernels(device->description())
                                                : std::vector{options.kernels};
  for (size_t index = 0;; ++index) {
    options.kernels = variants[index];
    BackendOrError backend = RequireSelfTest(
        MakeVulkanBackend(device, VulkanLimits::GetDefaults(device->description()), options));
    if (backend.ok() || index + 1 == variants.size() || absl::IsResourceExhausted(backend.status()))
      return backend;
    on_skipped(absl::StrCat("the ", variants[index], " kernels"), backend.status().message());
  }
}

BackendOrError MakeFastestBackend(const BackendOptions& options,
                                  const OnDeviceSkipped& on_skipped) {
  using Kind = vulkan::DeviceDescription::Kind;
  const auto devices = vulkan::ListDevices();
  if (!devices.ok()) on_skipped("Vulkan", devices.status().message());
  for (size_t index = 0; devices.ok() && index < devices->size(); ++index) {
    const vulkan::DeviceDescription& device = (*devices)[index];
    if (device.kind != Kind::kDiscrete) {
      on_skipped(device.name, device.kind == Kind::kSoftware
                                  ? "it is a software device"
                                  : "it is an integrated GPU, so decode is limited by the same "
                                    "memory bandwidth as on the CPU");
      continue;
    }
    BackendOrError backend = MakeTestedVulkanBackend(std::to_string(index), options, on_skipped);
    if (backend.ok()) return backend;
    on_skipped(device.name, backend.status().message());
  }
  ATTND_RETURN_IF_ERROR(CheckFitsOnHost(options));
  return RequireSelfTest(MakeCpuBackend(options));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(absl::string_view name,
                                                     const BackendOptions& options,
                                                     const OnDeviceSkipped& on_skipped) {
  ATTND_RETURN_IF_ERROR(CheckBackendOptions(options));
  if (name == "vulkan" || (name == "auto" && !options.device.empty())) {
    return MakeTestedVulkanBackend(options.device, options, on_skipped);
  }
  if (name == "auto") return MakeFastestBackend(options, on_skipped);
  if (name != "cpu" && name != "reference") {
    return InvalidArgumentError("backend is %s; expected auto, cpu, vulkan or reference",
                                EscapeForMessage(name));
  }
  if (!options.device.empty())
    return InvalidArgumentError("device is set; it is valid only with backend vulkan or auto");
  ATTND_RETURN_IF_ERROR(CheckFitsOnHost(options));
  return RequireSelfTest(name == "cpu" ? MakeCpuBackend(options) : MakeReferenceBackend(options));
}

}  // namespace attnd
