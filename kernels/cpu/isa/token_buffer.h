// Reads and writes a single token in the packed layout of a KV tile (page_layout.h).
#pragma once

#include <cstring>

#include "kernels/core/kv_serialization.h"
#include "kernels/cpu/isa/gemm/microkernels.h"

namespace attnd::cpu::ATTND_ISA {

// Returns `dim` elements of `source` as T, zero-padded to a multiple of kBlock. The result is
// `source` itself if no conversion or padding is needed, and otherwise `buffer`.
template <class T>
ATTND_INLINE const T* ConvertAndPad(DataType type, const std::byte* source, int64_t dim,
                                    T* buffer) {
  const bool is_same = VisitType(type, []<class From>(From) { return std::is_same_v<From, T>; });
  if (is_same && dim % kBlock == 0) return reinterpret_cast<const T*>(source);
  LoadValues(type, source, dim, buffer);
  for (int64_t i = dim; i % kBlock != 0; ++i) buffer[i] = T{};
  return buffer;
}

// Holds one head of one token's K or V. Fill it with Convert, Load or Deserialize, and write it
// with Store. Serialize requires Load or Deserialize.
template <DataType kType, bool kIsKey>
class TokenBuffer {
 public:
  using Half = std::conditional_t<kType == DataType::kF16, F16, Bf16>;
  using Float = std::conditional_t<kType == DataType::kF32, float, Half>;

  explicit TokenBuffer(const LayerPages& pages)
      : pages_(pages),
        matrix_(kIsKey ? MatrixLayout::ForKeys(pages) : MatrixLayout::ForValues(pages)) {}

  // Requires kType to be a float type. `values` must stay valid until Store.
  ATTND_INLINE void Convert(DataType type, const std::byte* values) {
    source_ =
        ConvertAndPad(type, values, kIsKey ? pages_.format.qk_dim : pages_.format.v_dim, codes_);
  }

  ATTND_INLINE void Serialize(std::byte* serialized) const {
    PackHead(format(), codes_, scales_, serialized);
  }
  ATTND_INLINE void Deserialize(const std::byte* serialized) {
    UnpackHead(format(), serialized, codes_, scales_);
  }

  void Load(std::byte* kv_tile, int64_t slot) {
    for (int64_t first = 0; first < (kIsKey ? matrix_.reduction_size : matrix_.column_count);
         first += kBlock) {
      const Element* elements =
          matrix_.GetElement<Layout>(kv_tile, kIsKey ? first : slot, kIsKey ? slot : first);
      const int64_t width = matrix_.GetBlockWidth(slot);
      ATTND_UNROLL for (int64_t i = 0; i < kBlock; ++i) {
        const Element element = elements[kIsKey ? i / Layout::kValuesPerElement * width : i];
        codes_[first + i] = CastBits<Code>(
            static_cast<Bits>(element >> Layout::GetBitOffset(kIsKey ? i : slot) & Layout::kMask));
      }
    }
    for (int64_t group = 0; group < matrix_.group_count; ++group) {
      scales_[group] = *matrix_.GetPackedScale(kv_tile, pages_, group, slot);
    }
  }

  // Zeroes a block of 16 tokens if `slot` is its first. Call it before a token is first stored. P·V
  // reads 16 tokens at a time and gives unwritten ones a probability of 0, but 0 × a stale NaN is
  // NaN. K needs no clearing unless it is also V, because a masked key's score is overwritten.
  ATTND_INLINE void ClearIfBlockStart(std::byte* kv_tile, int64_t slot) const {
    if (slot % kBlock != 0 || (kIsKey && !pages_.format.v_from_k) || pages_.are_initialized) return;
    const Range reduction_range =
        kIsKey ? Range{0, matrix_.reduction_size} : Range{slot, slot + kBlock};
    const Range columns = kIsKey ? Range{slot, slot + kBlock} : Range{0, matrix_.column_count};
    for (int64_t column = columns.begin; column < columns.end; column += kBlock) {
      Element* elements = matrix_.GetElement<Layout>(kv_tile, reduction_range.begin, column);
      for (int64_t reduction_index = reduction_range.begin; reduction_index < reduction_range.end;
           reduction_index += Layout::kValuesPerElement) {
        std::memset(elements, 0, kBlock * sizeof(Element));
        elements += matrix_.GetBlockWidth(column);
      }
    }
    for (int64_t group = 0; group < matrix_.group_count; ++group) {
      std::memset(matrix_.GetPackedScale(kv_tile, pages_, group, slot), 0,
                  kBlock * sizeof(uint32_t));
    }
  }

  ATTND_INLINE void Store(std::byte* kv_tile, int64_t slot) const {
    if constexpr (kIsKey) {
      StoreColumn(matrix_.GetElement<Layout>(kv_tile, 0, slot), matrix_.GetBlockWidth(slot));
    } else {
      for (int64_t first = 0; first < matrix_.column_count; first += matrix_.GetBlockWidth(first)) {
        StoreRow(source_ + first, matrix_.GetElement<Layout>(kv_tile, slot, first),
                 matrix_.GetBlockWidth(first), Layout::GetBitOffset(slot));
      }
    }
    for (int64_t group = 0; group < matrix_.group_count; ++group) {
      *matrix_.GetPackedScale(kv_tile, pages_, group, slot) = scales_[group];
    }
  }

 private:
  using Layout = GemmFor<kType>;
  using Element = Layout::Element;
  using Code = std::conditional_t<IsQuantized(kType), uint8_t, Float>;
  using Bits = hwy::UnsignedFromSize<sizeof(Code)>;

  ATTND_INLINE const KvHeadFormat& format() const {
    return kIsKey ? pages_.format.k : pages_.format.v;
  }

  // A key is a column of its matrix, so it fills whole packed elements.
  ATTND_INLINE void StoreColumn(Element* __restrict elements, int64_t width) const {
    const int64_t reduction_size = matrix_.reduction_size;
    const Code* const codes = source_;
#pragma GCC unroll 4
    for (int64_t first = 0; first < reduction_size;
         first += Layout::kValuesPerElement, elements += width) {
      if constexpr (IsQuantized(kType)) {
        Element element = 0;
        ATTND_UNROLL for (int reduction_index = 0; reduction_index < Layout::kValuesPerElement;
                          ++reduction_index) {
          element |= Element{codes[first + reduction_index]}
                     << Layout::GetBitOffset(reduction_index);
        }
        *elements = element;
      } else {
        *elements = LoadUnaligned<Element>(codes + first);
      }
    }
  }

  // A value is a row of its matrix, so it replaces one field of each packed element.
  ATTND_INLINE static void StoreRow(const Code* __restrict codes, Element* __restrict elements,
                                    int64_t width, int shift) {
    const Element preserved_bits = ~(Layout::kMask << shift);
    for (int64_t first = 0; first < width; first += kBlock) {
#pragma GCC unroll 1
      for (int64_t i = first; i < first + kBlock; ++i) {
        elements[i] = (elements[i] & preserved_bits) | Element{LoadUnaligned<Bits>(codes + i)}
                                                           << shift;
      }
    }
  }

  const LayerPages& pages_;
  const MatrixLayout matrix_;
  alignas(64) Code codes_[kMaxHeadDim];
  const Code* source_ = codes_;
  uint32_t scales_[kMaxHeadDim / KvHeadFormat::kKeyGroupSize];
};

}  // namespace attnd::cpu::ATTND_ISA
