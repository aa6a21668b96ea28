// The GEMM microkernel based on broadcast and multiply-add, and its portable f32 arithmetic.
//
// A microkernel multiplies a query tile (Q or P) by part of a KV tile (K or V). Each Gemm type
// provides:
//   - the Packing of the cache's values (page_layout.h);
//   - Operand, the element type of Q and P, and StoreOperand, which converts floats to it;
//   - Accumulator<rows, vectors>, which performs the multiplication;
//   - Direct, the Gemm type for values that are already decoded to Operand.
#pragma once

#include <type_traits>

#include "kernels/cpu/isa/page_layout.h"
#include "kernels/cpu/isa/prefetch.h"

namespace attnd::cpu::ATTND_ISA {

// Holds kRows × kVectors accumulators in registers. One multiply-add instruction consumes
// Gemm::kValuesPerMulAdd reduction indices.
template <class Gemm, int kRows, int kVectors>
class VectorAccumulator {
 public:
  ATTND_INLINE VectorAccumulator() {
    ATTND_UNROLL for (int row = 0; row < kRows; ++row) {
      ATTND_UNROLL for (int vec = 0; vec < kVectors; ++vec) {
        accumulators_[row][vec] = hn::Zero(kFloatTag);
      }
    }
  }

  // Accumulates the product of `rows`, of shape [kRows][16], and 16 reduction indices of
  // `elements`, whose column block is `width` wide. The loop is not unrolled when it decodes 8-bit
  // codes to f32, because that long body is 2% faster without unrolling.
  template <int kUnrollCount = (Gemm::kValuesPerElement == 4 && Gemm::kValuesPerMulAdd == 1 ? 1
                                                                                            : 2)>
  ATTND_INLINE void Accumulate(const Gemm::Operand* rows, const Gemm::Element* elements,
                               int64_t width, Prefetcher& prefetcher) {
    constexpr int64_t kElementValues = Gemm::kValuesPerElement;
    // With four values per multiply-add, prefetches would be issued faster than memory serves them,
    // so half are deferred.
    constexpr bool kShouldDeferHalf = Gemm::kValuesPerMulAdd == 4;
    constexpr int64_t kBytes = sizeof(*elements) * kVectors * kLanes / (kShouldDeferHalf ? 2 : 1);
    if (kShouldDeferHalf) prefetcher.Defer(kBlock / kElementValues * kBytes);
    auto [prefetch_address, stride] = prefetcher.Advance(kBlock / kElementValues, kBytes);
#pragma GCC unroll kUnrollCount
    for (int64_t reduction_index = 0; reduction_index < kBlock;
         reduction_index += kElementValues, elements += width, prefetch_address += stride) {
      PrefetchBytes(prefetch_address, kBytes);
      ATTND_UNROLL for (int step = 0; step < kElementValues; step += Gemm::kValuesPerMulAdd) {
        Vec kv_operand[kVectors];
        ATTND_UNROLL for (int64_t vec = 0; vec < kVectors; ++vec) {
          kv_operand[vec] = Gemm::Load(elements + vec * kLanes, step);
        }
        ATTND_UNROLL for (int row = 0; row < kRows; ++row) {
          const Vec operand =
              Splat(LoadUnaligned<float>(rows + row * kBlock + reduction_index + step));
          ATTND_UNROLL for (int vec = 0; vec < kVectors; ++vec) {
            accumulators_[row][vec] =
                Gemm::MulAdd(operand, kv_operand[vec], accumulators_[row][vec]);
          }
        }
      }
    }
  }

  // Must be called after the last Accumulate and before the first Get.
  ATTND_INLINE void Finish() {}
  ATTND_INLINE Vec Get(int64_t row, int64_t vec) const {
    return Gemm::ToFloats(accumulators_[row][vec]);
  }

 private:
  Vec accumulators_[kRows][kVectors];
};

// A GEMM whose packed elements already hold Arithmetic::Operand values.
template <class Arithmetic>
struct DirectGemm : Arithmetic, Packing<uint32_t, Arithmetic::kValuesPerMulAdd> {
  using Direct = DirectGemm;
  template <int kRows, int kVectors>
  using Accumulator = VectorAccumulator<DirectGemm, kRows, kVectors>;

  ATTND_INLINE static Vec Load(const uint32_t* elements, int) {
    return LoadUnaligned<Vec>(elements);
  }
};

template <DataType kType>
using PackingFor = std::conditional_t<kType == DataType::kF16, Packing<uint16_t, 1>,
                                      Packing<uint32_t, 32 / GetBitWidth(kType)>>;

// A GEMM that decodes packed elements as it loads them. Quantised codes are not multiplied by their
// scales; the caller applies those.
template <class Arithmetic, DataType kType>
struct DecodingGemm : Arithmetic, PackingFor<kType> {
  using Direct = DirectGemm<Arithmetic>;
  template <int kRows, int kVectors>
  using Accumulator = VectorAccumulator<DecodingGemm, kRows, kVectors>;

  ATTND_INLINE static Vec Load(const PackingFor<kType>::Element* elements, int reduction_index) {
    if constexpr (kType == DataType::kF16) {
      const hn::Rebind<hwy::float16_t, FloatTag> f16_tag;
      return hn::PromoteTo(kFloatTag,
                           hn::Load(f16_tag, reinterpret_cast<const hwy::float16_t*>(elements)));
    } else {
      return Arithmetic::template Decode<kType>(LoadUnaligned<U32Vector>(elements),
                                                PackingFor<kType>::GetBitOffset(reduction_index));
    }
  }
};

// An Arithmetic type defines the multiply-add instruction and the conversions to and from its
// operands. This one uses f32, which every processor supports.
struct FloatArithmetic {
  using Operand = float;
  static constexpr int kValuesPerMulAdd = 1;

  ATTND_INLINE static Vec MulAdd(Vec a, Vec b, Vec sum) { return hn::MulAdd(a, b, sum); }
  ATTND_INLINE static Vec ToFloats(Vec sum) { return sum; }
  ATTND_INLINE static void StoreOperand(Vec values, float* destination) {
    StoreUnaligned(values, destination);
  }

  // Decodes the value that starts at bit `shift` of each packed element.
  template <DataType kType>
  ATTND_INLINE static Vec Decode(U32Vector elements, int shift) {
    if constexpr (kType == DataType::kBf16) {
      return CastBits<Vec>(shift == 0 ? elements << 16 : elements & 0xffff0000);
    } else if constexpr (kType == DataType::kFp8) {
      const auto aligned_bits =
          CastBits<U32Vector>(CastBits<I32Vector>(elements << (24 - shift)) >> 4);
      return CastBits<Vec>((aligned_bits & 0x87f00000) | kFp8Exponent);
    } else if constexpr (kType == DataType::kInt8) {
      return FromIntegers(CastBits<I32Vector>(elements << (24 - shift)) >> 24);
    } else {
      return FromIntegers(elements >> shift & 15);
    }
  }

  template <class Integers>
  ATTND_INLINE static Vec FromIntegers(Integers values) {
    return hn::ConvertTo(kFloatTag, CastBits<hn::Vec<hn::RebindToSigned<FloatTag>>>(values));
  }
};

}  // namespace attnd::cpu::ATTND_ISA
