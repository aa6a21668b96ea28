// Selects and creates a backend, and runs its self-test.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/core/backend.h"

namespace attnd {

// Reports a device or kernel variant that automatic selection skipped.
using OnDeviceSkipped = std::function<void(absl::string_view candidate, absl::string_view reason)>;

// Creates the backend named "cpu", "vulkan" or "reference". "auto" selects the first usable
// discrete GPU, or else the CPU. The result has passed RunSelfTest.
absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(
    absl::string_view name, const BackendOptions& options,
    const OnDeviceSkipped& on_skipped = [](absl::string_view, absl::string_view) {});

}  // namespace attnd
