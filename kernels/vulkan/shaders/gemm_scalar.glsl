// The Q·Kᵀ and P·V GEMMs of attention.comp in f32, for a workgroup of 64 threads. They use no
// subgroup operations, and load each key once.

shared float rescales[kTileRows];

// Each thread accumulates eight dimensions of each chunk, over every eighth key.
mat2x4 accumulators[kChunkCount][kTileRows];

void StoreProbability(uint row, uint key, float probability) {
  scores[row * kScoreStride + key] = probability;
}
void StoreRescale(uint row, uint row_thread, float rescale) {
  if (row_thread == 0) rescales[row] = rescale;
}

void InitAccumulators() {
  [[unroll]] for (uint chunk = 0; chunk < kChunkCount; ++chunk) {
    [[unroll]] for (uint row = 0; row < kTileRows; ++row)
      accumulators[chunk][row] = mat2x4(0);
  }
}

// Writes Q·Kᵀ for one key block to `scores`. Each thread handles one key.
void ComputeDotProducts(uint key_block_start) {
  const uint slot = key_block_start + THREAD_INDEX;
  if (!IsBlockReadable(slot)) return;
  const Address block = GetSlotBlockAddress(slot);
  F32x4Array queries = F32x4Array(GetPackedQueryAddress(item.tile_index));
  vec4 dots[kTileRows];
  [[unroll]] for (uint row = 0; row < kTileRows; ++row)
    dots[row] = vec4(0);
  for (uint dim = 0; dim < k_layout.padded_dim; dim += 8) {
    const mat2x4 key = LoadEightValues(kKType, k_layout, block, slot % kBlockTokens, dim,
                                       key_scales[THREAD_INDEX]);
    [[unroll]] for (uint row = 0; row < kTileRows; ++row) {
      const uint first = (dim / 8 * kTileRows + row) * 2;
      dots[row] = fma(queries.at[first], key[0], fma(queries.at[first + 1], key[1], dots[row]));
    }
  }
  [[unroll]] for (uint row = 0; row < kTileRows; ++row) {
    float total = (dots[row].x + dots[row].y) + (dots[row].z + dots[row].w);
    scores[row * kScoreStride + THREAD_INDEX] = total;
  }
}

// Rescales the accumulators and adds P·V for one key block.
void AccumulateValues(uint key_block_start) {
  [[unroll]] for (uint chunk = 0; chunk < kChunkCount; ++chunk) {
    [[unroll]] for (uint row = 0; row < kTileRows; ++row)
      accumulators[chunk][row] *= rescales[row];
  }
  for (uint key = THREAD_INDEX / 8; key < kKeyBlockSize; key += 8) {
    if (!IsBlockReadable(key_block_start + key)) continue;
    const Address block = GetSlotBlockAddress(key_block_start + key);
    [[unroll]] for (uint chunk = 0; chunk < kChunkCount; ++chunk) {
      const uint dim = GetChunkFirstDim(chunk) + THREAD_INDEX % 8 * 8;
      if (dim >= v_padded_dim) continue;
      const mat2x4 value =
          LoadEightValues(kVType, v_layout, block, key % kBlockTokens, dim, value_scales[key]);
      [[unroll]] for (uint row = 0; row < kTileRows; ++row) {
        const vec4 probability = vec4(scores[row * kScoreStride + key]);
        accumulators[chunk][row][0] = fma(probability, value[0], accumulators[chunk][row][0]);
        accumulators[chunk][row][1] = fma(probability, value[1], accumulators[chunk][row][1]);
      }
    }
  }
}

// Sums one chunk's accumulators over the eight groups of keys, and writes them to `scores`.
void StoreAccumulators(uint chunk) {
  for (uint key_group = 0; key_group < 8; ++key_group) {
    if (THREAD_INDEX / 8 == key_group) {
      [[unroll]] for (uint row = 0; row < kTileRows; ++row) {
        [[unroll]] for (uint i = 0; i < 8; ++i) {
          const uint index = row * kScoreStride + THREAD_INDEX % 8 * 8 + i;
          scores[index] =
              (key_group == 0 ? 0 : scores[index]) + accumulators[chunk][row][i / 4][i % 4];
        }
      }
    }
    barrier();
  }
}
