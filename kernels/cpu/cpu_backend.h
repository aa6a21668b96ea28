// The CPU backend.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/core/backend.h"
#include "kernels/cpu/instruction_sets.h"

namespace attnd {

// The backend runs each batch on the calling thread and a pool of worker threads, and completes it
// before Submit returns. It uses the element of `instruction_sets` that options.kernels names, or
// by default the first.
absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(
    const BackendOptions& options,
    const std::vector<cpu::InstructionSet>& instruction_sets = cpu::ListSupportedInstructionSets());

}  // namespace attnd
