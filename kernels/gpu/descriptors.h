// The structs that the host writes to device memory to describe work to GPU kernels. This file is
// both C++ and GLSL, and each struct has the same layout in both languages.
//
// A token's slot is its index in its sequence's KV cache. Slots and positions count from the first
// token that the sequence ever stored. A row is one query head of one token. Fields named `*_type`
// hold a DataType, and flags are 0 or 1.
#ifdef __cplusplus
#pragma once

#include <cstdint>

namespace attnd::gpu::descriptor {

using uint = uint32_t;
using Address = uint64_t;  // A device address. 0 is null.
#else
#define Address uvec2
#endif

// Within a page, one layer is laid out as [token block][KV head], and each element holds K and then
// V for this many tokens.
const uint kBlockTokens = 16;

// The layout of K or V for one KV head in one token block: 32-bit packed scales as [group][token],
// then values as [dim / 16][token][dim % 16].
//
// bf16 is stored as f16 with a power-of-two scale per token, because the cooperative matrices of
// every device support f16. This is exact for values of at least 2^-28 times the head's maximum.
struct KvLayout {
  uint type;
  uint dim;
  uint padded_dim;
  uint group_size;     // The number of int4 values that share a scale.
  uint group_count;    // The number of packed scales per token.
  uint scales_offset;  // Both offsets are in bytes from the start of the block.
  uint values_offset;
  uint is_transposed;   // If set, each 16×16 tile is [dim][token]. This is faster for V on NVIDIA.
  uint rotation_block;  // The size of the Hadamard rotation, or 0 for no rotation.
};

// Stores one token's K and V in the cache.
struct Append {
  Address block;          // The destination block of KV head 0.
  Address k;              // [kv_heads, qk_dim]
  Address v;              // [kv_heads, v_dim]
  Address key_transform;  // See kernels/numerics/key_transform.h. Null is the identity.
  uint k_type;
  uint v_type;
  uint token_index;        // The token's index within its block.
  uint should_clear_tail;  // Whether to zero the block's later tokens, which are uninitialized.
};

// Copies one cached token to another slot. Token indices are within their blocks.
struct Move {
  Address source_block;
  Address destination_block;
  uint source_token;
  uint destination_token;
};

// A query token's position, for ALiBi, and the key slots [begin, end) that it attends to.
struct QueryKeyRange {
  int position;
  uint begin;
  uint end;
};

// One sequence's queries, block table and outputs.
struct Entry {
  Address pages;           // The address of this layer's data in each page, starting at first_page.
  Address key_ranges;      // One QueryKeyRange per query token.
  Address q;               // [tokens, q_heads, qk_dim]
  Address result;          // [tokens, q_heads, v_dim]
  Address lse;             // [tokens, q_heads], or null.
  Address mask;            // MaskWord[tokens or 1][heads or 1][mask_block_count], or null.
  Address bias;            // [tokens or 1][heads or 1][bias_key_count], or null.
  Address tree_positions;  // The position of each speculation tree key, from first_tree_slot on.
  Address key_transform;
  uint first_page;
  uint q_type;
  uint result_type;
  uint mask_first_block;  // The key block that each mask row starts at.
  uint mask_block_count;
  uint mask_token_stride;  // Both strides are in mask rows, and 0 broadcasts.
  uint mask_head_stride;
  uint bias_type;
  uint bias_key_count;
  uint first_tree_slot;
};

// Rows of one KV head that are computed together; see RowTile in kernels/plan/planner.h. KV split s
// of row r writes the partial result with index first_partial + s × row_count + r.
struct Tile {
  uint entry_index;
  uint kv_head;
  uint first_row;
  uint row_count;
  uint first_partial;
  uint split_count;
  uint level_count;       // The number of cascade levels that each row merges.
  uint first_prefix_row;  // An index into StageParams::prefix_rows.
};

// A query token of the prefix stage: an entry index, and a token index within that entry.
struct QueryToken {
  uint entry_index;
  uint token_index;
};

// A row of the prefix stage: a tile index, and a row index within that tile.
struct PrefixRow {
  uint tile_index;
  uint row_index;
};

// One KV split of one tile, covering the key slots [begin, end).
struct WorkItem {
  uint tile_index;
  uint split_index;
  uint begin;
  uint end;
};

// Describes one row's packed query. Scores are in log2 units.
struct QueryScale {
  float scale;         // Converts the packed query's dot products to scores.
  float score_offset;  // The softmax scale × q·offset, which the key transform removes from scores.
  uint is_non_finite;  // Set if the query has a NaN or an infinity, or score_offset overflowed.
};

// The softmax statistics of one partial result. Its values, multiplied by `value_scale`, are
// Σ 2^(score − max_score) × V.
struct PartialStats {
  float max_score;
  float sum;  // Σ 2^(score − max_score)
  float value_scale;
  uint is_non_finite;  // Set if a score overflowed.
};

// The parameters of the kernels for one stage of one submission. In cascade attention, the prefix
// stage attends to keys that several entries share, and the suffix stage to each entry's other
// keys.
struct StageParams {
  Address appends;
  Address moves;
  Address entries;
  Address tiles;
  Address items;
  Address prefix_tokens;  // QueryTokens. Set only in the prefix stage.
  Address prefix_tiles;   // The prefix stage's Tiles. Set only in the suffix stage.
  Address prefix_rows;    // PrefixRows. Set only in the suffix stage.
  Address alibi_slopes;
  Address sinks;
  Address queries;       // [tile][dim / query_pack_width][tile_rows][query_pack_width]
  Address query_scales;  // QueryScale[tile][tile_rows]
  Address partials;      // [partial result][v_padded_dim], in f32.
  Address partial_stats;
  KvLayout k;
  KvLayout v;  // Equals `k` if v_from_k is set.
  uint v_from_k;
  uint v_dim;
  uint v_padded_dim;
  uint q_heads;
  uint kv_heads;
  uint page_shift;   // log2(page_tokens)
  uint block_bytes;  // The size of one KV head's K and V in one token block.
  uint move_count;
  uint tile_rows;
  uint query_pack_width;
  uint query_padded_dim;
  uint has_f16_queries;
  float scale;
  float softcap;
  uint rotation_signs[8];  // One bit for each of 256 dimensions. A set bit means −1.
};

// The arguments of one dispatch, passed by value.
struct DispatchArgs {
  Address params;  // Points to a StageParams.
  // Added to the workgroup index, because a grid above the device's limit takes several dispatches.
  uint first_workgroup;
};

#ifdef __cplusplus
}  // namespace attnd::gpu::descriptor
#endif
