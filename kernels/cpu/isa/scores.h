// Packs a query tile's Q, and computes its scores: scale × log2(e) × Q·Kᵀ.
#pragma once

#include "kernels/cpu/isa/query_tile.h"
#include "kernels/cpu/isa/row_hadamard.h"
#include "kernels/cpu/isa/token_buffer.h"

namespace attnd::cpu::ATTND_ISA {

// Returns the quantisation scale for the dimensions `dims` of a rotated query, or 1 for float
// operands. The integers are as large as both Operand and a 32-bit dot product with int8 codes
// allow. The result is not finite if the query is not.
template <class Operand>
ATTND_INLINE float ComputeQueryScale(const float* query, Range dims) {
  if constexpr (!std::is_integral_v<Operand>) return 1;
  U32Vector magnitudes = {};
  for (int64_t first = dims.begin; first < dims.end; first += kLanes) {
    const U32Vector next_magnitudes = LoadUnaligned<U32Vector>(query + first) & 0x7fffffff;
    magnitudes = next_magnitudes > magnitudes ? next_magnitudes : magnitudes;
  }
  const hn::RebindToUnsigned<FloatTag> tag;
  const uint32_t max_magnitude_bits =
      hn::GetLane(hn::MaxOfLanes(tag, CastBits<hn::Vec<decltype(tag)>>(magnitudes)));
  const int64_t limit = sizeof(Operand) == 1 ? 127 : Min(32000, (1 << 24) / dims.size());
  return BitsToFloat(max_magnitude_bits) / static_cast<float>(limit);
}

// Divides one group of a query by `scale`, and stores it in row `row` of `packed`. Returns the sum
// of the stored values.
template <class Gemm>
ATTND_INLINE float PackQueryGroup(const float* query, Range dims, float scale, int64_t row,
                                  std::byte* packed) {
  using Operand = Gemm::Operand;
  const Vec inverse_scale = Splat(SafeReciprocal(scale));
  Vec sum = hn::Zero(kFloatTag);
  for (int64_t first = dims.begin; first < dims.end; first += kLanes) {
    Vec values = hn::Mul(hn::Load(kFloatTag, query + first), inverse_scale);
    if (std::is_integral_v<Operand>) values = hn::Round(values);
    Gemm::StoreOperand(values, reinterpret_cast<Operand*>(packed) + GetOperandIndex(row, first));
    sum = hn::Add(sum, values);
  }
  return SumLanes(sum);
}

// Packs queries for quantised keys: applies the key transform and the rotation, then quantises.
// Each step runs over all rows before the next begins, which hides the latency of its reductions
// and divisions.
template <DataType kType>
void PackRotatedQueries(QueryTile& query_tile, int64_t row_count) {
  using Gemm = ScoreGemmFor<kType>;
  const HeadFormat format = query_tile.task.pages.format;
  const int64_t padded_dim = format.k.padded_dim;
  const float score_scale = query_tile.task.scale * kLog2E;
  std::byte* const packed = query_tile.queries;
  QueryScale* const scales = query_tile.query_scales;
  alignas(64) float queries[kQueryTileRows * kMaxHeadDim];
  for (int64_t row = 0; row < row_count; ++row) {
    const QueryRow& source = query_tile.rows[row];
    LoadPaddedHead(source.q_type, source.q, format.qk_dim, /*will_rotate=*/true,
                   queries + row * padded_dim);
    source.key_transform.TransformQuery(queries + row * padded_dim);
  }
  RotateRows(queries, row_count, padded_dim, format.rotation_block);
  const auto for_each_group = [&](auto visit) {
    for (int64_t row = 0; row < row_count; ++row) {
      for (int64_t group = 0; group < format.k.group_count; ++group)
        visit(row, format.k.GetGroupDims(group), scales[row * format.k.group_count + group]);
    }
  };
  for_each_group([&](int64_t row, Range dims, QueryScale& query_scale) {
    query_scale.scale = ComputeQueryScale<typename Gemm::Operand>(queries + row * padded_dim, dims);
  });
  for_each_group([&](int64_t row, Range dims, QueryScale& query_scale) {
    const float sum =
        PackQueryGroup<Gemm>(queries + row * padded_dim, dims, query_scale.scale, row, packed);
    // Only int4 has zero points.
    query_scale = {query_scale.scale * score_scale,
                   kType == DataType::kInt4 ? query_scale.scale * sum * score_scale : 0};
  });
}

// Converts the rows' queries to the operand type and layout of Q·Kᵀ.
template <DataType kType>
void PackQueries(QueryTile& query_tile, int64_t row_count) {
  if constexpr (IsQuantized(kType)) {
    PackRotatedQueries<kType>(query_tile, row_count);
  } else {
    using Operand = ScoreGemmFor<kType>::Operand;
    const int64_t dim = query_tile.task.pages.format.qk_dim;
    auto* const packed = reinterpret_cast<Operand*>(query_tile.queries);
    alignas(64) Operand buffer[kMaxHeadDim];
    for (int64_t row = 0; row < row_count; ++row) {
      const Operand* const query =
          ConvertAndPad(query_tile.rows[row].q_type, query_tile.rows[row].q, dim, buffer);
      for (int64_t first = 0; first < dim; first += kBlock) {
        std::memcpy(packed + GetOperandIndex(row, first), query + first, kBlock * sizeof(Operand));
      }
    }
  }
}

// Computes the scores of kRows rows for kVectors × kLanes keys, starting at `first_key`.
template <DataType kType, int kRows, int kVectors>
[[gnu::noinline]] void RunScoreGemm(QueryTile& query_tile, int64_t first_key) {
  using Gemm = ScoreGemmFor<kType>;
  const auto* queries = reinterpret_cast<const Gemm::Operand*>(query_tile.queries);
  const int64_t slot = query_tile.task.pages.GetTileSlot(first_key);
  const auto* elements = query_tile.k.GetElement<Gemm>(query_tile.GetKvTile(first_key), 0, slot);
  const uint32_t* scales =
      query_tile.k.GetPackedScale(query_tile.GetKvTile(first_key), query_tile.task.pages, 0, slot);
  const int64_t width = query_tile.k.GetBlockWidth(slot);
  const int64_t group_count = kType == DataType::kInt4 ? query_tile.k.group_count : 1;
  const float score_scale = query_tile.task.scale * kLog2E;
  Prefetcher prefetcher = query_tile.prefetcher;  // A local copy can stay in registers.
  float* scores[kVectors];
  ATTND_UNROLL for (int64_t vec = 0; vec < kVectors; ++vec) {
    scores[vec] = kLanes == kBlock && vec > 0 ? scores[0] + vec * kQueryTileRows * kBlock
                                              : query_tile.GetScores(0, first_key + vec * kLanes);
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      if (kType == DataType::kInt4)
        hn::Store(hn::Zero(kFloatTag), kFloatTag, scores[vec] + row * kBlock);
    }
  }

  for (int64_t group = 0; group < group_count; ++group, scales += query_tile.k.column_count) {
    typename Gemm::template Accumulator<kRows, kVectors> accumulator;
    const Range dims = kType == DataType::kInt4 ? query_tile.task.pages.format.k.GetGroupDims(group)
                                                : Range{0, query_tile.k.reduction_size};
    if (IsQuantized(kType)) prefetcher.PrefetchNext<sizeof(Vec[kVectors])>();
    int64_t dim = dims.begin;
    do {
      accumulator.Accumulate(queries + dim * kQueryTileRows, elements, width, prefetcher);
      elements += kBlock / Gemm::kValuesPerElement * width;
    } while ((dim += kBlock) < dims.end);
    accumulator.Finish();
    U32Vector packed_scales[kVectors] = {};
    ATTND_UNROLL for (int64_t vec = 0; vec < kVectors; ++vec) {
      if (IsQuantized(kType)) packed_scales[vec] = LoadUnaligned<U32Vector>(scales + vec * kLanes);
    }
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      const QueryScale query_scale = IsQuantized(kType)
                                         ? query_tile.query_scales[row * group_count + group]
                                         : QueryScale{score_scale, 0};
      ATTND_UNROLL for (int64_t vec = 0; vec < kVectors; ++vec) {
        float* destination = scores[vec] + row * kBlock;
        Vec score = hn::Mul(accumulator.Get(row, vec), Splat(query_scale.scale));
        if constexpr (kType == DataType::kInt4) {
          score =
              hn::MulAdd(score, ExtractScales<kType>(packed_scales[vec]),
                         hn::MulAdd(Splat(query_scale.sum), ExtractZeroPoints(packed_scales[vec]),
                                    hn::Load(kFloatTag, destination)));
        } else if constexpr (IsQuantized(kType)) {
          score = hn::Mul(score, ExtractScales<kType>(packed_scales[vec]));
        }
        hn::Store(score, kFloatTag, destination);
      }
    }
  }
  query_tile.prefetcher = prefetcher;
}

template <DataType kType, int kRows>
ATTND_INLINE void ComputeScores(QueryTile& query_tile) {
  for (int64_t key = query_tile.keys.begin, vector_count = 0; key < query_tile.keys.end;
       key += vector_count * kLanes) {
    const int64_t block_columns =
        query_tile.k.CountColumnsToBlockEnd(query_tile.task.pages.GetTileSlot(key));
    vector_count = Min(kMaxGemmVectors, Min(query_tile.keys.end - key, block_columns) / kLanes);
    DispatchVectorCount(vector_count, [&]<int kVectors>() {
      RunScoreGemm<kType, kRows, kVectors>(query_tile, key);
    });
  }
}

}  // namespace attnd::cpu::ATTND_ISA
