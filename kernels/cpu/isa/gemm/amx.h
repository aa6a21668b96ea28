// The bf16 GEMM microkernel for AMX. It uses the same page layout as the vdpbf16ps microkernel.
//
// Tile registers 0 to 3 are accumulators, 4 holds 16 reduction indices of the query tile, and 5 to
// 7 hold K or V in rotation. AMX could reduce 32 indices at once, but head sizes and page sizes are
// only multiples of 16.
#pragma once

#include ATTND_AMX_INSTRUCTIONS
#include "kernels/cpu/isa/gemm/x86.h"

namespace attnd::cpu::ATTND_ISA {

// Configures the tile registers. This runs for every task, because the configuration is per thread
// and other code in the process may have changed it.
ATTND_INLINE void PrepareGemm() {
  static constexpr struct alignas(64) {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 32, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 8, 8, 8};
  } kConfig;
  ConfigureTiles(&kConfig);
}

// Has the interface of VectorAccumulator. It always computes 16 rows; those beyond the query tile's
// row count come from stale data and are never read.
template <int kVectors>
class AmxAccumulator {
 public:
  ATTND_INLINE AmxAccumulator() {
    ForEachVector([]<int kVectorIndex>() { ZeroTile<kVectorIndex>(); });
  }

  ATTND_INLINE void Accumulate(const Bf16* rows, const uint32_t* elements, int64_t width,
                               Prefetcher& prefetcher) {
    for (int64_t vec = 0; vec < kVectors; ++vec)
      prefetcher.PrefetchNext<sizeof(Bf16[kBlock][kLanes])>();
    LoadTile<4>(rows, kBlock * sizeof(Bf16));
    ForEachVector([&]<int kVectorIndex>() {
      LoadTile<5 + kVectorIndex % 3>(elements + kVectorIndex * kLanes, width * sizeof(*elements));
      MultiplyTiles<kVectorIndex, 4, 5 + kVectorIndex % 3>();
    });
  }

  ATTND_INLINE void Finish() {
    ForEachVector([&]<int kVectorIndex>() {
      StoreTile<kVectorIndex>(accumulators_[kVectorIndex], sizeof(Vec));
    });
  }
  ATTND_INLINE Vec Get(int64_t row, int64_t vec) const { return accumulators_[vec][row]; }

 private:
  template <int kCount = kVectors, class Visitor>
  ATTND_INLINE static void ForEachVector(Visitor visit) {
    if constexpr (kCount > 1) ForEachVector<kCount - 1>(visit);
    visit.template operator()<kCount - 1>();
  }

  Vec accumulators_[kVectors][kQueryTileRows];
};

struct AmxGemm : DirectGemm<Bf16Arithmetic> {
  using Direct = AmxGemm;
  template <int kRows, int kVectors>
  using Accumulator = AmxAccumulator<kVectors>;
};

}  // namespace attnd::cpu::ATTND_ISA
