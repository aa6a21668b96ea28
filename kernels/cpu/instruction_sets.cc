#include "kernels/cpu/instruction_sets.h"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

// Declares one build of the kernels. kernels/CMakeLists.txt has the compiler flags of each.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define ATTND_DECLARE_KERNEL(name) \
  namespace name {                 \
  extern const Kernel kKernel;     \
  }

namespace attnd::cpu {

#if defined(__x86_64__)
ATTND_DECLARE_KERNEL(portable)
ATTND_DECLARE_KERNEL(avx2)
ATTND_DECLARE_KERNEL(avx512)
ATTND_DECLARE_KERNEL(avx512_bf16)
ATTND_DECLARE_KERNEL(amx)

namespace {

// Returns whether AMX is usable. Linux enables AMX tile state only for a process that requests it.
bool TryEnableAmx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  const bool has_amx_bf16 = (features >> 22 & 1) != 0;
  return has_amx_bf16 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

std::vector<InstructionSet> ListSupportedInstructionSets() {
  std::vector<InstructionSet> sets;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
    sets.push_back({"avx512_bf16", &avx512_bf16::kKernel});
    // AMX is not the default, because it is slower for long-context decode.
    if (TryEnableAmx()) sets.push_back({"amx", &avx512_bf16::kKernel, &amx::kKernel});
  }
  if (has_avx512) sets.push_back({"avx512", &avx512::kKernel});
  if (has_avx2) sets.push_back({"avx2", &avx2::kKernel});
  sets.push_back({"portable", &portable::kKernel});
  std::erase_if(sets, IsOmitted);
  return sets;
}

#elif defined(__aarch64__)
ATTND_DECLARE_KERNEL(neon)
ATTND_DECLARE_KERNEL(neon_bf16)

std::vector<InstructionSet> ListSupportedInstructionSets() {
  std::vector<InstructionSet> sets;
  if ((getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0) sets.push_back({"neon_bf16", &neon_bf16::kKernel});
  sets.push_back({"neon", &neon::kKernel});
  std::erase_if(sets, IsOmitted);
  return sets;
}

#else
ATTND_DECLARE_KERNEL(portable)

std::vector<InstructionSet> ListSupportedInstructionSets() {
  return {{"portable", &portable::kKernel}};
}
#endif

}  // namespace attnd::cpu
