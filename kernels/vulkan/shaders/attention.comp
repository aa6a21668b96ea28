// The FlashAttention loop. Each workgroup computes the partial result of one work item, for up to
// kChunkCount × 64 of V's dimensions. A wider V is split across gl_WorkGroupID.y, and each of those
// workgroups recomputes the scores. This file is compiled with and without
// USE_COOPERATIVE_MATRICES.
#version 460
#ifdef USE_COOPERATIVE_MATRICES
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#endif
#include "memory.glsl"
#include "pages.glsl"
#include "rows.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint kThreadCount = 64;
layout(constant_id = 1) const uint kTileRows = 16;
layout(constant_id = 2) const uint kChunkCount = 1;
layout(constant_id = 3) const uint kKType = 0;
layout(constant_id = 4) const uint kVType = 0;
// If false, there is no softcap, ALiBi or bias.
layout(constant_id = 5) const bool kHasScoreModifiers = true;

shared float scores[kTileRows * kScoreStride];
shared float key_scales[kKeyBlockSize];
shared float value_scales[kKeyBlockSize];

WorkItem item;
Tile tile;
// In the prefix stage, rows of several entries read this entry's pages. Its mask and speculation
// tree cover only later keys, so they do not affect those rows.
Entry entry;
KvLayout k_layout;
KvLayout v_layout;
uint v_padded_dim;
float softcap;

// Returns whether the token block that holds `slot` overlaps the work item's keys. Such a block
// contains only finite values. Any other block may have no page.
bool IsBlockReadable(uint slot) {
  const uint first = slot & ~(kBlockTokens - 1);
  return first < item.end && first + kBlockTokens > item.begin;
}

Address GetSlotBlockAddress(uint slot) {
  return GetBlockAddress(entry.pages, entry.first_page, slot, tile.kv_head);
}
uint GetChunkFirstDim(uint chunk) {
  return (gl_WorkGroupID.y * kChunkCount + chunk) * kKeyBlockSize;
}

#ifdef USE_COOPERATIVE_MATRICES
#include "gemm_matrix.glsl"
#else
#include "gemm_scalar.glsl"
#endif
#include "score_mod.glsl"
#include "softmax.glsl"

// Loads the per-token scales of one key block into shared memory.
void LoadKvScales(uint key_block_start) {
  for (uint key = THREAD_INDEX; key < kKeyBlockSize; key += kThreadCount) {
    if (!IsBlockReadable(key_block_start + key)) continue;
    const Address block = GetSlotBlockAddress(key_block_start + key);
    key_scales[key] = LoadTokenScale(kKType, k_layout, block, key % kBlockTokens);
    value_scales[key] = LoadTokenScale(kVType, v_layout, block, key % kBlockTokens);
  }
}

// Copies the output accumulators to the tile's partial results.
void StorePartials(uint first_partial) {
  [[unroll]] for (uint chunk = 0; chunk < kChunkCount; ++chunk) {
    barrier();
    StoreAccumulators(chunk);
    for (uint index = THREAD_INDEX; index < tile.row_count * kKeyBlockSize; index += kThreadCount) {
      const uint dim = GetChunkFirstDim(chunk) + index % kKeyBlockSize;
      if (dim >= v_padded_dim) continue;
      F32Array(
          OffsetAddress(PARAMS.partials, first_partial + index / kKeyBlockSize, v_padded_dim * 4))
          .at[dim] = scores[index / kKeyBlockSize * kScoreStride + index % kKeyBlockSize];
    }
  }
}

void main() {
  item = WorkItemArray(PARAMS.items).at[WORKGROUP_INDEX];
  tile = TileArray(PARAMS.tiles).at[item.tile_index];
  entry = EntryArray(PARAMS.entries).at[tile.entry_index];
  k_layout = PARAMS.k;
  v_layout = PARAMS.v;
  v_padded_dim = PARAMS.v_padded_dim;
  softcap = PARAMS.softcap * kLog2E;

  InitAccumulators();
  InitSoftmax();
  for (uint key_block_start = item.begin & ~(kKeyBlockSize - 1);
       key_block_start < item.end && item.begin < item.end; key_block_start += kKeyBlockSize) {
    if (!LoadKeyBlockMasks(key_block_start)) continue;
    LoadKvScales(key_block_start);
    ComputeDotProducts(key_block_start);
    barrier();
    ComputeScores(key_block_start);
    barrier();
    ComputeProbabilities();
    barrier();
    AccumulateValues(key_block_start);
  }
  const uint first_partial = tile.first_partial + item.split_index * tile.row_count;
  StorePartials(first_partial);
  if (gl_WorkGroupID.y == 0) StorePartialStats(first_partial);
}
