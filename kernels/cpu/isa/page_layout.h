// The layout of K and V within a KV tile.
//
// Both are the right-hand operand of a GEMM, and have a reduction axis and a column axis:
//
//   matrix  GEMM  reduction axis  column axis
//   K       Q·Kᵀ  dimensions      tokens
//   V       P·V   tokens          dimensions
//
// Columns map to SIMD lanes, so neither GEMM needs a horizontal sum.
#pragma once

#include "kernels/cpu/isa/simd.h"
#include "kernels/cpu/kernel.h"

namespace attnd::cpu::ATTND_ISA {

// A packed element is what one SIMD lane loads: the values of one column at kCount consecutive
// reduction indices.
template <class Storage, int kCount>
struct Packing {
  using Element = Storage;
  static constexpr int kValuesPerElement = kCount;
  static constexpr int kBitsPerValue = 8 * sizeof(Element) / kCount;
  static constexpr Element kMask =
      static_cast<Element>(~Element{0}) >> (8 * sizeof(Element) - kBitsPerValue);

  // Returns where a value starts within its packed element. Quantised codes at even reduction
  // indices go in the low 16 bits and those at odd indices in the high 16 bits, so that one 16-bit
  // SIMD shift extracts a consecutive pair.
  ATTND_INLINE static constexpr int GetBitOffset(int64_t reduction_index) {
    const int index = static_cast<int>(reduction_index & (kCount - 1));
    return kBitsPerValue < 16 ? (index & 1) * 16 + (index >> 1) * kBitsPerValue
                              : index * kBitsPerValue;
  }
};

// Locates K or V within a KV tile. The packed scales come first, with the shape [group][token]. The
// values follow in column blocks, each as wide as the GEMM microkernel and at least 16 columns (the
// last may be narrower). In packed elements, a column block has the shape
// [reduction index / kValuesPerElement][column].
struct MatrixLayout {
  static constexpr int64_t kColumnBlockWidth = Max(kBlock, int64_t{kMaxGemmVectors} * kLanes);

  int64_t scales_offset;  // Both offsets are in bytes from the start of the KV tile.
  int64_t group_count;
  int64_t elements_offset;
  int64_t reduction_size;
  int64_t column_count;

  ATTND_INLINE static MatrixLayout ForKeys(const LayerPages& pages) {
    const KvHeadFormat& format = pages.format.k;
    return {0, format.group_count, 4 * format.group_count * pages.kv_tile_tokens(),
            format.padded_dim, pages.kv_tile_tokens()};
  }
  // With v_from_k, the scales are K's, and the elements are in a transposed copy of K
  // (transpose.h).
  ATTND_INLINE static MatrixLayout ForValues(const LayerPages& pages) {
    const HeadFormat& format = pages.format;
    const int64_t token_count = pages.kv_tile_tokens();
    const int64_t column_count = RoundUp(format.v_dim, kBlock);
    const int64_t scale_count = format.v.group_count;
    if (format.v_from_k) return {0, scale_count, 0, token_count, column_count};
    const int64_t v_offset = format.k.bytes() * token_count;
    return {v_offset, scale_count, v_offset + 4 * scale_count * token_count, token_count,
            column_count};
  }

  // Returns the width of the column block that contains `column`, which is also the block's row
  // stride in packed elements.
  ATTND_INLINE int64_t GetBlockWidth(int64_t column) const {
    return Min(kColumnBlockWidth, column_count - (column & -kColumnBlockWidth));
  }
  ATTND_INLINE int64_t CountColumnsToBlockEnd(int64_t column) const {
    return GetBlockWidth(column) - (column & (kColumnBlockWidth - 1));
  }
  // Returns the packed element that contains the value at (reduction_index, column).
  template <class Layout>
  ATTND_INLINE Layout::Element* GetElement(std::byte* kv_tile, int64_t reduction_index,
                                           int64_t column) const {
    const int64_t block_start = column & -kColumnBlockWidth;
    const uint64_t preceding_values =
        block_start * reduction_size +
        (reduction_index & -Layout::kValuesPerElement) * GetBlockWidth(column);
    return reinterpret_cast<Layout::Element*>(kv_tile + elements_offset) +
           preceding_values / Layout::kValuesPerElement + (column - block_start);
  }
  ATTND_INLINE uint32_t* GetPackedScale(std::byte* kv_tile, const LayerPages& pages, int64_t group,
                                        int64_t slot) const {
    return reinterpret_cast<uint32_t*>(kv_tile + scales_offset) + (group << pages.kv_tile_shift) +
           slot;
  }
};

// Calls visit.operator()<count>() for a GEMM of 1 to kMaxGemmVectors vectors. Column counts are
// multiples of kBlock, so if the widest microkernel covers no more than that, narrower ones are not
// instantiated.
template <class Visitor>
ATTND_INLINE void DispatchVectorCount(int64_t count, Visitor visit) {
  if constexpr (kMaxGemmVectors * kLanes <= kBlock) {
    visit.template operator()<kMaxGemmVectors>();
  } else {
    DispatchCount<kMaxGemmVectors>(count, visit);
  }
}

// These extract the scales, and int4's zero points, from a vector of packed scales.
template <DataType kType>
ATTND_INLINE Vec ExtractScales(U32Vector packed_scales) {
  return CastBits<Vec>(kType == DataType::kInt4 ? packed_scales & 0xffff0000 : packed_scales);
}
ATTND_INLINE Vec ExtractZeroPoints(U32Vector packed_scales) {
  return CastBits<Vec>(packed_scales << 16);
}

}  // namespace attnd::cpu::ATTND_ISA
