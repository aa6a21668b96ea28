// Merges the partial results of one row's KV splits in a fixed order, adds the attention sink, and
// stores the row's output and LSE. Each workgroup handles one row.
#version 460
#include "memory.glsl"
#include "head.glsl"
#include "key_transform.glsl"
#include "rows.glsl"

float ComputeSplitWeight(float score, float max_score) {
  return score == max_score ? 1 : exp2(max(score - max_score, -200));
}

// Holds a pair of values for each of up to 64 splits, each written by one thread.
shared vec2 reduction_buffer[kThreadCount];

// The KV splits of one row. Split s has the partial result with index first + s × stride.
struct SplitList {
  uint first;
  uint stride;
  uint count;
};

// Returns the row's splits at cascade level `level`, or in the suffix stage if `level` equals
// tile.level_count.
SplitList GetSplits(Tile tile, uint row, uint level) {
  if (level < tile.level_count) {
    const PrefixRow prefix_row = PrefixRowArray(PARAMS.prefix_rows)
                                     .at[tile.first_prefix_row + row * tile.level_count + level];
    tile = TileArray(PARAMS.prefix_tiles).at[prefix_row.tile_index];
    row = prefix_row.row_index;
  }
  return SplitList(tile.first_partial + row, tile.row_count, tile.split_count);
}

PartialStats LoadPartialStats(SplitList splits, uint split) {
  return PartialStatsArray(PARAMS.partial_stats).at[splits.first + split * splits.stride];
}

// Adds each split's weighted values to `head`, and its weighted denominator to `sum`, in order.
void AccumulateSplits(SplitList splits, float max_score, inout float sum) {
  const uint padded_dim = PARAMS.v_padded_dim;
  for (uint first = 0; first < splits.count; first += kThreadCount) {
    const uint batch_size = min(splits.count - first, kThreadCount);
    barrier();
    if (THREAD_INDEX < batch_size) {
      const PartialStats stats = LoadPartialStats(splits, first + THREAD_INDEX);
      reduction_buffer[THREAD_INDEX] =
          ComputeSplitWeight(stats.max_score, max_score) * vec2(stats.sum, stats.value_scale);
    }
    barrier();
    for (uint split = 0; split < batch_size; ++split) sum += reduction_buffer[split].x;
    for (uint dim = THREAD_INDEX; dim < padded_dim; dim += kThreadCount) {
      float total = head[dim];
      for (uint split = 0; split < batch_size; ++split) {
        const Address values = OffsetAddress(
            PARAMS.partials, splits.first + (first + split) * splits.stride, padded_dim * 4);
        total = fma(F32Array(values).at[dim], reduction_buffer[split].y, total);
      }
      head[dim] = total;
    }
  }
}

void main() {
  const Tile tile = TileArray(PARAMS.tiles).at[WORKGROUP_INDEX / PARAMS.tile_rows];
  const uint row = WORKGROUP_INDEX % PARAMS.tile_rows;
  if (row >= tile.row_count) return;
  const QueryRow query = GetQueryRow(tile, row);
  const uint padded_dim = PARAMS.v_padded_dim;
  for (uint dim = THREAD_INDEX; dim < padded_dim; dim += kThreadCount) head[dim] = 0;

  const bool has_sink = IsNonZero(PARAMS.sinks);
  // The maxima of max_score (x) and is_non_finite (y) over all splits.
  vec2 maxima = vec2(-kScoreLimit, 0);
  uint max_split_count = 0;
  for (uint level = 0; level <= tile.level_count; ++level) {
    const SplitList splits = GetSplits(tile, row, level);
    max_split_count = max(max_split_count, splits.count);
    for (uint split = THREAD_INDEX; split < splits.count; split += kThreadCount) {
      const PartialStats stats = LoadPartialStats(splits, split);
      maxima = max(maxima, vec2(stats.max_score, stats.is_non_finite));
    }
  }
  reduction_buffer[THREAD_INDEX] = maxima;
  barrier();
  for (uint other_thread = 0; other_thread < min(max_split_count, kThreadCount); ++other_thread)
    maxima = max(maxima, reduction_buffer[other_thread]);
  const bool has_visible_keys = maxima.x > -kScoreLimit;
  const bool is_non_finite =
      has_visible_keys &&
      (maxima.y > 0 || QueryScaleArray(PARAMS.query_scales).at[WORKGROUP_INDEX].is_non_finite != 0);
  // The splits' scores exclude the key transform's offset, unless the softcap already added it.
  const float score_offset =
      has_visible_keys && PARAMS.softcap == 0
          ? QueryScaleArray(PARAMS.query_scales).at[WORKGROUP_INDEX].score_offset
          : 0;
  const float sink =
      has_sink ? F32Array(PARAMS.sinks).at[query.q_head] * kLog2E - score_offset : -kScoreLimit;
  const float max_score = max(maxima.x, sink);

  const float sink_weight = has_sink ? ComputeSplitWeight(sink, max_score) : 0;
  float key_sum = 0;
  for (uint level = 0; level <= tile.level_count; ++level) {
    AccumulateSplits(GetSplits(tile, row, level), max_score, key_sum);
  }
  const float sum = sink_weight + key_sum;
  for (uint dim = THREAD_INDEX; dim < padded_dim; dim += kThreadCount)
    head[dim] = has_visible_keys ? head[dim] / sum : 0;
  barrier();
  ApplyInverseRotation(padded_dim, PARAMS.v.rotation_block);

  const Entry entry = EntryArray(PARAMS.entries).at[tile.entry_index];
  if (PARAMS.v_from_k != 0 && has_visible_keys)
    RestoreValues(GetHeadTransform(entry.key_transform, tile.kv_head), key_sum / sum);
  const uint type = entry.result_type;
  const Address result =
      OffsetAddress(entry.result, GetRowIndex(query), PARAMS.v_dim * GetElementSize(type));
  const uint kNan = 0x7fffffff;  // The high 16 bits are also a NaN in f16 and bf16.
  for (uint dim = THREAD_INDEX; dim < PARAMS.v_dim; dim += kThreadCount) {
    if (type == kF32) {
      U32Array(result).at[dim] = is_non_finite ? kNan : floatBitsToUint(head[dim]);
    } else {
      U16Array(result).at[dim] = uint16_t(is_non_finite  ? kNan >> 16
                                          : type == kF16 ? ConvertToF16(head[dim])
                                                         : ConvertToBf16(head[dim]));
    }
  }
  if (THREAD_INDEX == 0 && IsNonZero(entry.lse)) {
    const uint kMinusInfinity = 0xff800000u;
    U32Array(entry.lse).at[GetRowIndex(query)] =
        is_non_finite ? kNan
        : sum == 0    ? kMinusInfinity
                      : floatBitsToUint((max_score + log2(sum) + score_offset) / kLog2E);
  }
}
