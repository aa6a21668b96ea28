// The Q·Kᵀ and P·V GEMMs of attention.comp, on f16 cooperative matrices whose sizes divide 64.
// There are 64 / kN subgroups. Each handles kN keys of a key block in Q·Kᵀ, and kN dimensions of
// each chunk in P·V.
//
// 16-bit pages are loaded as matrices directly. Quantized pages are first decoded into a staging
// tile in shared memory, as are all pages if a matrix is larger than a page's 16×16 tiles.

layout(constant_id = 6) const uint kM = 16;
layout(constant_id = 7) const uint kN = 16;
layout(constant_id = 8) const uint kK = 16;
layout(constant_id = 9) const bool kShouldStageKeys = true;
layout(constant_id = 10) const bool kShouldStageValues = true;
layout(constant_id = 11) const bool kHasTransposedValues = false;

#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, kM, kK, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, kK, kN, gl_MatrixUseB>
#define Accumulator coopmat<float, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

DECLARE_ARRAY(F16Array, float16_t, 16);

const uint kRowBlockCount = kTileRows / kM;
const uint kStagingStride = kScoreStride / 8;

shared float16_t probabilities[kTileRows * kScoreStride];
// Each row's factor is repeated across a matrix row, because the mapping of cooperative matrix
// elements to threads is implementation-defined.
shared float rescales[kTileRows * kN];
shared uvec4 staging_tile[kShouldStageKeys || kShouldStageValues ? kKeyBlockSize * kStagingStride
                                                                 : 1];  // [key][dim / 8]

Accumulator accumulators[kChunkCount][kRowBlockCount];

void StoreProbability(uint row, uint key, float probability) {
  probabilities[row * kScoreStride + key] = float16_t(probability);
}
void StoreRescale(uint row, uint row_thread, float rescale) {
  [[unroll]] for (uint column = 0; column < kN; column += kThreadsPerRow)
    rescales[row * kN + column + row_thread] = rescale;
}

void InitAccumulators() {
  [[unroll]] for (uint chunk = 0; chunk < kChunkCount; ++chunk) {
    [[unroll]] for (uint row_block = 0; row_block < kRowBlockCount; ++row_block)
      accumulators[chunk][row_block] = Accumulator(0);
  }
}

// Decodes 64 dimensions of a key block's K or V into `staging_tile`, with zeros for unreadable
// blocks and for dimensions past the end.
void StageKvTile(bool is_key, uint key_block_start, uint first_dim) {
  barrier();
  for (uint index = THREAD_INDEX; index < kKeyBlockSize * 8; index += kThreadCount) {
    // Consecutive threads read consecutive addresses in the page.
    const uint key = index / 128 * 16 + index / 2 % 16;
    const uint vector_index = index / 32 % 4 * 2 + index % 2;
    const uint dim = first_dim + vector_index * 8;
    mat2x4 values = mat2x4(0);
    if (IsBlockReadable(key_block_start + key) &&
        dim < (is_key ? k_layout.padded_dim : v_padded_dim)) {
      values = LoadEightValues(is_key ? kKType : kVType, is_key ? k_layout : v_layout,
                               GetSlotBlockAddress(key_block_start + key), key % kBlockTokens, dim,
                               is_key ? key_scales[key] : value_scales[key]);
    }
    staging_tile[key * kStagingStride + vector_index] =
        uvec4(packHalf2x16(values[0].xy), packHalf2x16(values[0].zw), packHalf2x16(values[1].xy),
              packHalf2x16(values[1].zw));
  }
  barrier();
}

// Writes Q·Kᵀ for one key block to `scores`.
void ComputeDotProducts(uint key_block_start) {
  const uint key = gl_SubgroupID * kN;
  const bool has_keys = kShouldStageKeys || IsBlockReadable(key_block_start + key);
  const Address page_data =
      kShouldStageKeys || !has_keys
          ? Address(0)
          : OffsetAddress(GetSlotBlockAddress(key_block_start + key), k_layout.values_offset);
  F16Array queries = F16Array(GetPackedQueryAddress(item.tile_index));
  Accumulator dots[kRowBlockCount];
  [[unroll]] for (uint row_block = 0; row_block < kRowBlockCount; ++row_block)
    dots[row_block] = Accumulator(0);
  for (uint first_dim = 0; first_dim < k_layout.padded_dim && has_keys;
       first_dim += kKeyBlockSize) {
    if (kShouldStageKeys) StageKvTile(true, key_block_start, first_dim);
    for (uint dim_offset = 0; dim_offset < kKeyBlockSize; dim_offset += kK) {
      if (first_dim + dim_offset >= k_layout.padded_dim) continue;
      MatrixB keys;
      if (kShouldStageKeys) {
        coopMatLoad(keys, staging_tile, key * kStagingStride + dim_offset / 8, kStagingStride,
                    COLUMN_MAJOR);
      } else {
        coopMatLoad(keys, F16Array(page_data).at,
                    GetElementIndex(false, key % kBlockTokens, first_dim + dim_offset), 16,
                    COLUMN_MAJOR);
      }
      [[unroll]] for (uint row_block = 0; row_block < kRowBlockCount; ++row_block) {
        MatrixA query_block;
        coopMatLoad(query_block, queries.at,
                    (first_dim + dim_offset) * kTileRows + row_block * kM * kK, kK, ROW_MAJOR);
        dots[row_block] = coopMatMulAdd(query_block, keys, dots[row_block]);
      }
    }
  }
  [[unroll]] for (uint row_block = 0; row_block < kRowBlockCount; ++row_block) {
    coopMatStore(dots[row_block], scores, row_block * kM * kScoreStride + key, kScoreStride,
                 ROW_MAJOR);
  }
}

// Rescales the accumulators and adds P·V for one key block. The block is summed from zero and then
// added, because some matrix units round toward zero, and that bias would grow over a long context.
void AccumulateValues(uint key_block_start) {
  const uint column = gl_SubgroupID * kN;
  [[unroll]] for (uint chunk = 0; chunk < kChunkCount; ++chunk) {
    if (kShouldStageValues) StageKvTile(false, key_block_start, GetChunkFirstDim(chunk));
    const uint dim = GetChunkFirstDim(chunk) + column;
    if (dim >= v_padded_dim) continue;
    Accumulator block_sums[kRowBlockCount];
    [[unroll]] for (uint row_block = 0; row_block < kRowBlockCount; ++row_block)
      block_sums[row_block] = Accumulator(0);
    for (uint key = 0; key < kKeyBlockSize; key += kK) {
      MatrixB values;
      if (kShouldStageValues) {
        coopMatLoad(values, staging_tile, key * kStagingStride + column / 8, kStagingStride,
                    ROW_MAJOR);
      } else {
        if (!IsBlockReadable(key_block_start + key)) continue;
        F16Array page_data = F16Array(
            OffsetAddress(GetSlotBlockAddress(key_block_start + key), v_layout.values_offset));
        const uint element_index = GetElementIndex(kHasTransposedValues, key % kBlockTokens, dim);
        if (kHasTransposedValues) {
          coopMatLoad(values, page_data.at, element_index, 16, COLUMN_MAJOR);
        } else {
          coopMatLoad(values, page_data.at, element_index, 16, ROW_MAJOR);
        }
      }
      [[unroll]] for (uint row_block = 0; row_block < kRowBlockCount; ++row_block) {
        MatrixA probability_block;
        coopMatLoad(probability_block, probabilities, row_block * kM * kScoreStride + key,
                    kScoreStride, ROW_MAJOR);
        block_sums[row_block] = coopMatMulAdd(probability_block, values, block_sums[row_block]);
      }
    }
    [[unroll]] for (uint row_block = 0; row_block < kRowBlockCount; ++row_block) {
      Accumulator rescale;
      coopMatLoad(rescale, rescales, row_block * kM * kN, kN, ROW_MAJOR);
      accumulators[chunk][row_block] =
          accumulators[chunk][row_block] * rescale + block_sums[row_block];
    }
  }
}

// Writes one chunk's accumulators to `scores`.
void StoreAccumulators(uint chunk) {
  [[unroll]] for (uint row_block = 0; row_block < kRowBlockCount; ++row_block) {
    coopMatStore(accumulators[chunk][row_block], scores,
                 row_block * kM * kScoreStride + gl_SubgroupID * kN, kScoreStride, ROW_MAJOR);
  }
  barrier();
}
