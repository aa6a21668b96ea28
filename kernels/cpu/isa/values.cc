// A quantised V has a scale per token, and P·V sums over tokens. The scales therefore cannot be
// applied after the GEMM, and are multiplied into P instead.
#include "kernels/cpu/isa/values.h"

#include "kernels/cpu/isa/row_hadamard.h"
#include "kernels/cpu/isa/softmax.h"

namespace attnd::cpu::ATTND_ISA {
namespace {

// Accumulates P·V for kRows rows and kVectors × kLanes dimensions, starting at `first_dim`. If P is
// quantised, `p_scales` has each row's scale.
template <class Gemm, int kRows, int kVectors>
[[gnu::noinline]] void RunValueGemm(QueryTile& query_tile, int64_t first_dim,
                                    const float* p_scales) {
  const auto* probabilities = reinterpret_cast<const Gemm::Operand*>(query_tile.probabilities);
  const LayerPages& pages = query_tile.task.pages;
  const int64_t width = query_tile.v.GetBlockWidth(first_dim);
  const Range keys = query_tile.keys;
  Prefetcher prefetcher = query_tile.prefetcher;  // A local copy can stay in registers.
  typename Gemm::template Accumulator<kRows, kVectors> accumulator;
  int64_t key = keys.begin;
  do {
    const auto* elements = query_tile.v.GetElement<Gemm>(
        query_tile.value_tiles[key >> pages.kv_tile_shift], pages.GetTileSlot(key), first_dim);
    const int64_t end = Min(keys.end, key - pages.GetTileSlot(key) + query_tile.v.reduction_size);
    do {
      accumulator.Accumulate(probabilities + key * kQueryTileRows, elements, width, prefetcher);
      elements += kBlock / Gemm::kValuesPerElement * width;
    } while ((key += kBlock) < end);
  } while (key < keys.end);
  accumulator.Finish();
  query_tile.prefetcher = prefetcher;
  const PartialResults result = query_tile.result;
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
    const float rescale = query_tile.rescale[row];
    ATTND_UNROLL for (int64_t vec = 0; vec < kVectors; ++vec) {
      Vec sum = accumulator.Get(row, vec);
      if (std::is_integral_v<typename Gemm::Operand>) sum = hn::Mul(sum, Splat(p_scales[row]));
      RescaleAndAccumulate(rescale, sum,
                           result.SliceFromRow(row).values + first_dim + vec * kLanes);
    }
  }
}

template <class Gemm, int kRows>
ATTND_INLINE void AccumulateColumns(QueryTile& query_tile, Range dims,
                                    const float* p_scales = nullptr) {
  for (int64_t dim = dims.begin, vector_count = 0; dim < dims.end; dim += vector_count * kLanes) {
    vector_count = Min(kMaxGemmVectors,
                       Min(dims.end - dim, query_tile.v.CountColumnsToBlockEnd(dim)) / kLanes);
    DispatchVectorCount(vector_count, [&]<int kVectors>() {
      RunValueGemm<Gemm, kRows, kVectors>(query_tile, dim, p_scales);
    });
  }
}

template <class Gemm, int kRows>
void AccumulateFloatValues(QueryTile& query_tile) {
  using Operand = Gemm::Operand;
  ComputeProbabilities<kRows, sizeof(Operand) == 2>(
      query_tile, [&](int64_t row, int64_t key, Vec probabilities) {
        Gemm::StoreOperand(probabilities, reinterpret_cast<Operand*>(query_tile.probabilities) +
                                              GetOperandIndex(row, key));
      });
  AccumulateColumns<Gemm, kRows>(query_tile, {0, query_tile.v.column_count});
}

// Computes each row's int16 scale for P: max(probability × V scale) / 32,000. The maximum covers
// only this key block, and masked keys contribute 0, so small probabilities keep their precision
// even if another block has a large one.
template <int kRows>
ATTND_INLINE void ComputeProbabilityScales(QueryTile& query_tile, float (&p_scales)[kRows]) {
  Vec maxima[kRows];
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) maxima[row] = Splat(1e-33F);
  for (int64_t key = query_tile.keys.begin; key < query_tile.keys.end; key += kLanes) {
    query_tile.prefetcher.PrefetchDeferred();
    // An int4 packed scale, read as an f32, slightly exceeds its scale, so it is a valid upper
    // bound.
    Vec scales = hn::Zero(kFloatTag);
    for (int64_t group = 0; group < query_tile.v.group_count; ++group) {
      scales =
          hn::Max(scales, CastBits<Vec>(query_tile.LoadPackedScales(query_tile.v, group, key)));
    }
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      maxima[row] = hn::Max(maxima[row],
                            hn::Mul(hn::Load(kFloatTag, query_tile.GetScores(row, key)), scales));
    }
  }
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
    p_scales[row] = FindLaneMax(maxima[row]) * (1 / 32000.0F);
  }
}

// Builds the P operand for one group of V's dimensions, by multiplying the probabilities in
// `scores` by V's scales. For int4, it also accumulates Σ probability × zero point.
template <DataType kType, class Gemm, int kRows>
ATTND_INLINE void ScaleProbabilities(QueryTile& query_tile, int64_t group,
                                     const float (&inverse_p_scales)[kRows]) {
  using Operand = Gemm::Operand;
  const Range keys = query_tile.keys;
  Vec zero_point_sums[kRows];
  ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) zero_point_sums[row] = hn::Zero(kFloatTag);
  for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
    const U32Vector packed_scales = query_tile.LoadPackedScales(query_tile.v, group, key);
    query_tile.prefetcher.PrefetchDeferred();
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      const Vec probabilities = hn::Load(kFloatTag, query_tile.GetScores(row, key));
      Vec scaled = hn::Mul(probabilities, ExtractScales<kType>(packed_scales));
      if (std::is_integral_v<Operand>) scaled = hn::Mul(scaled, Splat(inverse_p_scales[row]));
      Gemm::StoreOperand(
          scaled, reinterpret_cast<Operand*>(query_tile.probabilities) + GetOperandIndex(row, key));
      if (kType == DataType::kInt4)
        zero_point_sums[row] =
            hn::MulAdd(probabilities, ExtractZeroPoints(packed_scales), zero_point_sums[row]);
    }
  }
  if constexpr (kType == DataType::kInt4) {
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      RescaleAndAccumulate(
          query_tile.rescale[row], zero_point_sums[row],
          query_tile.lane_sums + row * query_tile.lane_sum_count() + (1 + group) * kLanes);
    }
  }
}

ATTND_INLINE Range GetGroupColumns(const QueryTile& query_tile, int64_t group) {
  return query_tile.task.pages.format.v.GetGroupDims(group).Intersect(
      {0, query_tile.v.column_count});
}

template <DataType kType, class Gemm, int kRows>
void AccumulateQuantizedValues(QueryTile& query_tile) {
  ComputeProbabilities<kRows, /*kIsLowPrecision=*/true>(
      query_tile, [&](int64_t row, int64_t key, Vec probabilities) {
        hn::Store(probabilities, kFloatTag, query_tile.GetScores(row, key));
        if (row == 0) query_tile.prefetcher.PrefetchDeferred();
      });
  float p_scales[kRows] = {};
  float inverse_p_scales[kRows] = {};
  if constexpr (std::is_integral_v<typename Gemm::Operand>) {
    ComputeProbabilityScales(query_tile, p_scales);
    ATTND_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      inverse_p_scales[row] = 1 / p_scales[row];
    }
  }
  for (int64_t group = 0; group < query_tile.v.group_count; ++group) {
    const Range dims = GetGroupColumns(query_tile, group);
    if (dims.size() == 0) break;
    // Advances the prefetcher by the size of the group's scales.
    for (int64_t key = 0; key < query_tile.keys.size(); key += kKvTileTokens) {
      query_tile.prefetcher.PrefetchNext<sizeof(uint32_t[kKvTileTokens])>();
    }
    ScaleProbabilities<kType, Gemm>(query_tile, group, inverse_p_scales);
    AccumulateColumns<Gemm, kRows>(query_tile, dims, p_scales);
  }
}

template <DataType kType, int kRows>
ATTND_INLINE void AccumulateTypedValues(QueryTile& query_tile) {
  const auto accumulate = [&]<class Gemm>() {
    if constexpr (IsQuantized(kType)) {
      AccumulateQuantizedValues<kType, Gemm, kRows>(query_tile);
    } else {
      AccumulateFloatValues<Gemm, kRows>(query_tile);
    }
  };
  if (query_tile.task.pages.format.v_from_k)
    return accumulate.template operator()<typename GemmFor<kType>::Direct>();
  accumulate.template operator()<GemmFor<kType>>();
}

}  // namespace

void AccumulateValues(QueryTile& query_tile, int64_t row_count) {
  DispatchCacheType(query_tile.task.pages.format.v.type, [&]<DataType kType>() {
    DispatchCount<kQueryTileRows>(
        row_count, [&]<int kRows>() { AccumulateTypedValues<kType, kRows>(query_tile); });
  });
}

void CompletePartialRow(const QueryTile& query_tile, const float* lane_sums,
                        const PartialResults& row) {
  const HeadFormat& format = query_tile.task.pages.format;
  row.stats->sum = SumLanes(hn::Load(kFloatTag, lane_sums));
  for (int64_t group = 0; format.v.type == DataType::kInt4 && group < query_tile.v.group_count;
       ++group) {
    const float zero_point_sum = SumLanes(hn::Load(kFloatTag, lane_sums + (1 + group) * kLanes));
    const Range dims = GetGroupColumns(query_tile, group);
    for (int64_t dim = dims.begin; dim < dims.end; ++dim) row.values[dim] += zero_point_sum;
  }
  if (format.v_from_k && IsQuantized(format.k.type)) {
    InvertRowRotation(row.values, row.width, format.rotation_block);
  }
}

}  // namespace attnd::cpu::ATTND_ISA
