// Transforms, rotates and scales the queries, and packs them in the layout that attention.comp
// reads. Each workgroup handles one row. A tile's padding rows are zeroed.
#version 460
#include "memory.glsl"
#include "head.glsl"
#include "key_transform.glsl"
#include "pages.glsl"
#include "rows.glsl"

shared uint is_non_finite;

void main() {
  const uint tile_rows = PARAMS.tile_rows;
  const Tile tile = TileArray(PARAMS.tiles).at[WORKGROUP_INDEX / tile_rows];
  const uint row = WORKGROUP_INDEX % tile_rows;
  const KvLayout k = PARAMS.k;
  const bool is_f16 = PARAMS.has_f16_queries != 0;
  float f16_scale = 1;
  if (row < tile.row_count) {
    if (THREAD_INDEX == 0) is_non_finite = 0;
    const QueryRow query = GetQueryRow(tile, row);
    const uint type = EntryArray(PARAMS.entries).at[query.entry_index].q_type;
    const Address q = OffsetAddress(EntryArray(PARAMS.entries).at[query.entry_index].q,
                                    GetRowIndex(query), k.dim * GetElementSize(type));
    if (LoadHead(type, q, k.dim, k.padded_dim, false, is_f16 && k.type == kBf16))
      atomicOr(is_non_finite, 1);
    const Address transform = GetHeadTransform(
        EntryArray(PARAMS.entries).at[query.entry_index].key_transform, tile.kv_head);
    const float score_offset = TransformQuery(transform) * (PARAMS.scale * kLog2E);
    ApplyRotation(k.padded_dim, k.rotation_block);
    const uint max_magnitude = ReduceMaxMagnitude(k.padded_dim);
    if (is_f16) f16_scale = ComputeF16Scale(max_magnitude);
    const bool has_overflow = GetMagnitudeBits(score_offset) >= GetMagnitudeBits(kScoreLimit);
    if (THREAD_INDEX == 0) {
      QueryScaleArray(PARAMS.query_scales).at[WORKGROUP_INDEX] =
          QueryScale(f16_scale * (PARAMS.scale * kLog2E), has_overflow ? 0 : score_offset,
                     is_non_finite | uint(has_overflow));
    }
  }

  const Address packed = GetPackedQueryAddress(WORKGROUP_INDEX / tile_rows);
  const uint pack_width = PARAMS.query_pack_width;
  const float inverse_scale = MakePowerOfTwo(-GetExponent(GetMagnitudeBits(f16_scale)));
  for (uint dim = THREAD_INDEX; dim < PARAMS.query_padded_dim; dim += kThreadCount) {
    const uint index = (dim / pack_width * tile_rows + row) * pack_width + dim % pack_width;
    const float value = row < tile.row_count && dim < k.padded_dim ? head[dim] * inverse_scale : 0;
    if (is_f16) {
      U16Array(packed).at[index] = uint16_t(ConvertToF16(value));
    } else {
      F32Array(packed).at[index] = value;
    }
  }
}
