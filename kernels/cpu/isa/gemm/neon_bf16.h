// The bf16 GEMM microkernel for Arm's BFMMLA instruction, which multiplies a 2×4 matrix by a 4×2
// matrix. Q and P are rounded to bf16.
#pragma once

#include <arm_neon.h>

#include "kernels/cpu/isa/gemm/vector.h"

namespace attnd::cpu::ATTND_ISA {

// Has the interface of VectorAccumulator. Each register holds a 2×2 block of the result. If kRows
// is odd, the last row is paired with itself.
template <int kRows, int kVectors>
class MmlaAccumulator {
 public:
  ATTND_INLINE MmlaAccumulator() {
    ATTND_UNROLL for (int row_pair = 0; row_pair < kRowPairs; ++row_pair) {
      ATTND_UNROLL for (int column_pair = 0; column_pair < 2 * kVectors; ++column_pair) {
        accumulators_[row_pair][column_pair] = vdupq_n_f32(0);
      }
    }
  }

  ATTND_INLINE void Accumulate(const Bf16* rows, const uint64_t* elements, int64_t width,
                               Prefetcher& prefetcher) {
    prefetcher.PrefetchNext<sizeof(Bf16[kBlock][kVectors][kLanes])>();
    for (int64_t reduction_index = 0; reduction_index < kBlock;
         reduction_index += 4, elements += width) {
      bfloat16x8_t operands[kRowPairs];
      ATTND_UNROLL for (int row_pair = 0; row_pair < kRowPairs; ++row_pair) {
        operands[row_pair] = vcombine_bf16(
            LoadUnaligned<bfloat16x4_t>(rows + 2 * row_pair * kBlock + reduction_index),
            LoadUnaligned<bfloat16x4_t>(rows + Min(2 * row_pair + 1, kRows - 1) * kBlock +
                                        reduction_index));
      }
      ATTND_UNROLL for (int column_pair = 0; column_pair < 2 * kVectors; ++column_pair) {
        const auto kv_operand = LoadUnaligned<bfloat16x8_t>(elements + 2 * column_pair);
        ATTND_UNROLL for (int row_pair = 0; row_pair < kRowPairs; ++row_pair) {
          accumulators_[row_pair][column_pair] =
              vbfmmlaq_f32(accumulators_[row_pair][column_pair], operands[row_pair], kv_operand);
        }
      }
    }
  }

  ATTND_INLINE void Finish() {}
  ATTND_INLINE Vec Get(int64_t row, int64_t vec) const {
    const auto left = CastBits<uint64x2_t>(accumulators_[row / 2][2 * vec]);
    const auto right = CastBits<uint64x2_t>(accumulators_[row / 2][2 * vec + 1]);
    return CastBits<Vec>(row % 2 == 0 ? vzip1q_u64(left, right) : vzip2q_u64(left, right));
  }

 private:
  static constexpr int kRowPairs = (kRows + 1) / 2;

  float32x4_t accumulators_[kRowPairs][2 * kVectors];
};

struct NeonBf16Gemm : Packing<uint64_t, 4> {
  using Operand = Bf16;
  using Direct = NeonBf16Gemm;
  template <int kRows, int kVectors>
  using Accumulator = MmlaAccumulator<kRows, kVectors>;

  ATTND_INLINE static void StoreOperand(Vec values, Bf16* destination) {
    StoreUnaligned(vcvt_bf16_f32(values.raw), destination);
  }

  // Replaces TransposeBlock (transpose.h). Four packed elements form a 4×4 block, which a
  // de-interleaving load transposes.
  ATTND_INLINE static void Transpose(const uint64_t* keys, int64_t key_width, uint64_t* values) {
    for (int64_t dim = 0; dim < kBlock; dim += 4, keys += key_width) {
      StoreUnaligned(vld4_u16(reinterpret_cast<const uint16_t*>(keys)), values + dim);
    }
  }
};

}  // namespace attnd::cpu::ATTND_ISA
