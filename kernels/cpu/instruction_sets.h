// Run-time selection among the builds of the CPU kernels.
#pragma once

#include <vector>

#include "kernels/cpu/kernel.h"

namespace attnd::cpu {

struct InstructionSet {
  const char* name;
  const Kernel* kernel;
  const Kernel* bf16_kernel = kernel;  // Used for layers whose K and V are both bf16.
};

// Returns whether the CMake option ATTND_OMIT_KERNELS excluded the set's kernels from this build.
inline bool IsOmitted(const InstructionSet& set) {
  return set.kernel->attend == nullptr || set.bf16_kernel->attend == nullptr;
}

// Returns the instruction sets that both this processor and this build support. The first is the
// default.
std::vector<InstructionSet> ListSupportedInstructionSets();

}  // namespace attnd::cpu
