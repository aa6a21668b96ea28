// An empty Kernel, which replaces the kernels of an instruction set that the CMake option
// ATTND_OMIT_KERNELS lists.
#include "kernels/cpu/kernel.h"

namespace attnd::cpu::ATTND_ISA {

extern const Kernel kKernel = {};

}  // namespace attnd::cpu::ATTND_ISA
