// Masking and score modifiers (softcap, ALiBi and additive bias) for attention.comp. Scores are in
// log2 units.

// The parameters of one row that are constant across key blocks.
struct RowState {
  QueryKeyRange key_range;
  float query_scale;
  float score_offset;
  float alibi_slope;
  uint mask_row;
};

// A padding row gets an empty key range.
RowState LoadRowState(uint row) {
  if (row >= tile.row_count) return RowState(QueryKeyRange(0, 0, 0), 0, 0, 0, 0);
  const QueryRow query = GetQueryRow(tile, row);
  return RowState(
      QueryKeyRangeArray(EntryArray(PARAMS.entries).at[query.entry_index].key_ranges)
          .at[query.token_index],
      QueryScaleArray(PARAMS.query_scales).at[item.tile_index * kTileRows + row].scale,
      QueryScaleArray(PARAMS.query_scales).at[item.tile_index * kTileRows + row].score_offset,
      IsNonZero(PARAMS.alibi_slopes) ? F32Array(PARAMS.alibi_slopes).at[query.q_head] * kLog2E : 0,
      query.token_index * entry.mask_token_stride + query.q_head * entry.mask_head_stride);
}

// Returns a 64-bit mask with the lowest `count` bits set.
uvec2 MakeLowBitMask(uint count) {
  return uvec2(count >= 32 ? ~0u : (1u << count) - 1,
               count >= 64 ? ~0u : (1u << max(count, 32) - 32) - 1);
}

// Returns the row's mask for one key block, laid out as a MaskWord: `xy` has a bit for each visible
// key, and `zw` for each key with a bias.
uvec4 LoadKeyMask(RowState row_state, uint key_block_start) {
  const uint begin = max(max(row_state.key_range.begin, item.begin), key_block_start);
  const uint end = max(min(row_state.key_range.end, item.end), begin);
  const uvec2 visible =
      MakeLowBitMask(end - key_block_start) & ~MakeLowBitMask(begin - key_block_start);
  if (!IsNonZero(entry.mask) || !IsNonZero(visible) ||
      key_block_start / kKeyBlockSize < entry.mask_first_block)
    return uvec4(visible, 0, 0);
  const Address row = OffsetAddress(entry.mask, row_state.mask_row, entry.mask_block_count * 16);
  return U32x4Array(row).at[key_block_start / kKeyBlockSize - entry.mask_first_block] &
         visible.xyxy;
}

bool IsKeyBitSet(uvec2 bits, uint key) {
  return ((key < 32 ? bits.x : bits.y) >> key % 32 & 1) != 0;
}

// The built-in tanh bounds only the absolute error, which a large softcap would magnify.
float ComputeTanh(float x) {
  const float y = x * x;
  if (abs(x) < 0.3)
    return x + x * y * (-1.0 / 3 + y * (2.0 / 15 + y * (-17.0 / 315 + y * (62.0 / 2835))));
  const float e = exp2(-2 * kLog2E * min(abs(x), 20));
  return sign(x) * (1 - e) / (1 + e);
}

// Applies the softcap, ALiBi and the mask's bias.
float ApplyScoreModifiers(float score, RowState row_state, uint slot, bool is_biased) {
  if (softcap > 0) score = softcap * ComputeTanh((score + row_state.score_offset) / softcap);
  if (row_state.alibi_slope != 0) {
    const bool is_tree_key = IsNonZero(entry.tree_positions) && slot >= entry.first_tree_slot;
    const int key_position =
        int(is_tree_key ? U32Array(entry.tree_positions).at[slot - entry.first_tree_slot] : slot);
    const int query_position = row_state.key_range.position;
    score -= row_state.alibi_slope * float(uint(max(key_position, query_position)) -
                                           uint(min(key_position, query_position)));
  }
  if (is_biased) {
    const Address biases = OffsetAddress(entry.bias, row_state.mask_row,
                                         entry.bias_key_count * GetElementSize(entry.bias_type));
    score += uintBitsToFloat(LoadF32Bits(entry.bias_type, biases, slot)) * kLog2E;
  }
  return score;
}
