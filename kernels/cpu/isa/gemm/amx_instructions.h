// Wrappers for the AMX instructions. They use inline assembly because GCC's intrinsics do not
// declare the memory that they read, so GCC removes the stores that fill it.
#pragma once

#include <cstdint>

#include "common/range.h"

namespace attnd::cpu::ATTND_ISA {

ATTND_INLINE void ConfigureTiles(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

template <int kTile>
ATTND_INLINE void ZeroTile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
ATTND_INLINE void LoadTile(const void* source, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(source), "r"(row_bytes), "i"(kTile)
               : "memory");
}

template <int kTile>
ATTND_INLINE void StoreTile(void* destination, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(destination), "r"(row_bytes), "i"(kTile)
               : "memory");
}

// Computes kAccumulator += kLeft × kRight, where each is the number of a tile register.
template <int kAccumulator, int kLeft, int kRight>
ATTND_INLINE void MultiplyTiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
               :
               : "i"(kAccumulator), "i"(kLeft), "i"(kRight));
}

}  // namespace attnd::cpu::ATTND_ISA
