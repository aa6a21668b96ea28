// Moves cached tokens to other slots, in order. Each workgroup handles one KV head: K if
// gl_WorkGroupID.y is 0, and V if it is 1. A thread copies the same bytes of every token, so no
// barrier is needed between moves.
#version 460
#include "memory.glsl"
#include "pages.glsl"

const uint kThreadCount = 64;
layout(local_size_x = kThreadCount) in;

void main() {
  const KvLayout kv_layout = gl_WorkGroupID.y == 0 ? PARAMS.k : PARAMS.v;
  const bool is_transposed = kv_layout.is_transposed != 0;
  const uint bits = GetBitWidth(kv_layout.type);
  for (uint index = 0; index < PARAMS.move_count; ++index) {
    const Move move = MoveArray(PARAMS.moves).at[index];
    const Address source = GetHeadAddress(move.source_block, WORKGROUP_INDEX);
    const Address destination = GetHeadAddress(move.destination_block, WORKGROUP_INDEX);
    for (uint u16_index = THREAD_INDEX; u16_index < kv_layout.padded_dim * bits / 16;
         u16_index += kThreadCount) {
      const uint dim = u16_index * 16 / bits;
      const uint half_offset = bits == 32 ? u16_index % 2 : 0;
      U16Array(OffsetAddress(destination, kv_layout.values_offset))
          .at[GetElementIndex(is_transposed, move.destination_token, dim) * bits / 16 +
              half_offset] =
          U16Array(OffsetAddress(source, kv_layout.values_offset))
              .at[GetElementIndex(is_transposed, move.source_token, dim) * bits / 16 + half_offset];
    }
    if (THREAD_INDEX < kv_layout.group_count) {
      U32Array(GetScaleAddress(kv_layout, destination, THREAD_INDEX, move.destination_token))
          .at[0] =
          U32Array(GetScaleAddress(kv_layout, source, THREAD_INDEX, move.source_token)).at[0];
    }
  }
}
