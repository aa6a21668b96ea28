// Builds the V operand for latent attention (v_from_k). V is then part of K, but K is stored with
// tokens as columns and P·V needs dimensions as columns. Each key block is therefore decoded and
// transposed once, into a scratch copy that all of the task's query tiles read.
#pragma once

#include <utility>

#include "kernels/cpu/isa/gemm/microkernels.h"

namespace attnd::cpu::ATTND_ISA {

// Transposes each 2×2 block of 16-bit values.
template <int... kHalf>
ATTND_INLINE U32Vector Transpose2x2Blocks(U32Vector words, std::integer_sequence<int, kHalf...>) {
  const auto halves = CastBits<U16Vector>(words);
  return CastBits<U32Vector>(__builtin_shufflevector(
      halves, halves, (kHalf & -4) | (kHalf & 1) << 1 | (kHalf >> 1 & 1)...));
}

// Transposes 16 dimensions of kLanes tokens. Each vector holds kCount blocks of kValuesPerMulAdd ×
// kValuesPerMulAdd values.
template <class Gemm>
ATTND_INLINE void TransposeBlock(const typename Gemm::Element* keys, int64_t key_width,
                                 uint32_t* values, int64_t value_width) {
  constexpr int kValuesPerMulAdd = Gemm::kValuesPerMulAdd;
  constexpr int kCount = kLanes / kValuesPerMulAdd;
  ATTND_UNROLL for (int first = 0; first < kBlock; first += kLanes) {
    U32Vector rows[kCount];
    ATTND_UNROLL for (int i = 0; i < kCount; ++i) {
      const int dim = first + i * kValuesPerMulAdd;
      rows[i] =
          CastBits<U32Vector>(Gemm::Load(keys + dim / Gemm::kValuesPerElement * key_width, dim));
    }
    TransposeVectors<kValuesPerMulAdd>(rows);
    ATTND_UNROLL for (int i = 0; i < kCount; ++i) {
      if constexpr (kValuesPerMulAdd == 2) {
        rows[i] = Transpose2x2Blocks(rows[i], std::make_integer_sequence<int, 2 * kLanes>());
      }
      StoreUnaligned(rows[i], values + i * value_width + first);
    }
  }
}

// Transposes the tokens `slots` of one KV tile into `copy`. Both ends of `slots` are multiples of
// kBlock.
template <class Gemm>
void TransposeKvTile(const MatrixLayout keys, std::byte* kv_tile, Range slots,
                     const MatrixLayout values, std::byte* copy) {
  for (int64_t dim = 0; dim < values.column_count; dim += kBlock) {
    for (int64_t slot = slots.begin; slot < slots.end; slot += kLanes) {
      const auto* source = keys.GetElement<Gemm>(kv_tile, dim, slot);
      auto* destination = values.GetElement<typename Gemm::Direct>(copy, slot, dim);
      if constexpr (requires { &Gemm::Transpose; }) {
        Gemm::Transpose(source, keys.GetBlockWidth(slot), destination);
      } else {
        TransposeBlock<Gemm>(source, keys.GetBlockWidth(slot), destination,
                             values.GetBlockWidth(dim));
      }
    }
  }
}

}  // namespace attnd::cpu::ATTND_ISA
