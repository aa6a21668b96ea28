// Maps tile rows to queries. A row is one query head of one token. The rows of a tile share a KV
// head, and are numbered token-major.

struct QueryRow {
  uint entry_index;
  uint token_index;
  uint q_head;
};

QueryRow GetQueryRow(Tile tile, uint row) {
  const uint group_size = PARAMS.q_heads / PARAMS.kv_heads;
  QueryToken query = QueryToken(tile.entry_index, (tile.first_row + row) / group_size);
  if (IsNonZero(PARAMS.prefix_tokens))
    query = QueryTokenArray(PARAMS.prefix_tokens).at[query.token_index];
  return QueryRow(query.entry_index, query.token_index,
                  tile.kv_head * group_size + (tile.first_row + row) % group_size);
}

// Returns the row's index in a tensor of shape [tokens, q_heads].
uint GetRowIndex(QueryRow row) { return row.token_index * PARAMS.q_heads + row.q_head; }

Address GetPackedQueryAddress(uint tile) {
  return OffsetAddress(
      PARAMS.queries, tile,
      PARAMS.tile_rows * PARAMS.query_padded_dim * (PARAMS.has_f16_queries != 0 ? 2 : 4));
}
