#include "kernels/vulkan/kernel_config.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "kernels/numerics/hadamard.h"
#include "kernels/vulkan/shaders/tiling.h"

namespace attnd::vulkan {
namespace {

using gpu::descriptor::kBlockTokens;

// The maximum number of f32 output accumulators that one thread keeps in registers.
constexpr uint32_t kMaxAccumulatorsPerThread = 128;

// Returns the shared memory that the matrix shader needs. Each row has f32 scores, f16
// probabilities, `n` rescale factors and a pair of softmax values per thread. The workgroup also
// has the staging tile, and the K and V scales of one key block.
uint32_t GetMatrixSharedMemoryBytes(uint32_t row_count, uint32_t n, bool has_staging_tile) {
  const uint32_t bytes_per_row = kScoreStride * (4 + 2) + n * 4 + kThreadsPerRow * 8;
  return row_count * bytes_per_row + (has_staging_tile ? kKeyBlockSize * kScoreStride * 2 : 16) +
         2 * kKeyBlockSize * 4 + 64;
}

// Fills `layout` for a head that starts at `start_offset` in its block, and returns its end offset.
uint32_t ComputeKvLayout(const KvHeadFormat& head_format, int64_t dim, uint32_t start_offset,
                         gpu::descriptor::KvLayout& layout) {
  const auto group_count =
      static_cast<uint32_t>(head_format.type == DataType::kBf16 ? 1 : head_format.group_count);
  layout = {.type = static_cast<uint32_t>(head_format.type),
            .dim = static_cast<uint32_t>(dim),
            .padded_dim = static_cast<uint32_t>(head_format.padded_dim),
            .group_size = static_cast<uint32_t>(head_format.group_size),
            .group_count = group_count,
            .scales_offset = start_offset,
            .values_offset = start_offset + group_count * kBlockTokens * 4};
  return layout.values_offset +
         head_format.padded_dim * kBlockTokens * GetBitWidth(head_format.type) / 8;
}

}  // namespace

std::optional<MatrixShape> ChooseMatrixShape(const DeviceDescription& device) {
  std::optional<MatrixShape> best;
  // Prefer shapes that fit a page's 16×16 tiles, which need no staging in shared memory. Then
  // prefer at most 16 rows, and then the largest shape.
  const auto get_rank = [](MatrixShape shape) {
    return std::tuple(shape.n <= 16 && shape.k <= 16, shape.m <= 16, shape.m * shape.n * shape.k);
  };
  for (const MatrixShape& shape : device.matrix_shapes) {
    const auto divides_key_block = [](uint32_t size) {
      return size >= 8 && kKeyBlockSize % size == 0;
    };
    if (shape.m > 0 && kKeyBlockSize % shape.m == 0 && divides_key_block(shape.n) &&
        divides_key_block(shape.k) &&
        kKeyBlockSize / shape.n * device.subgroup_size <= device.max_workgroup_threads &&
        GetMatrixSharedMemoryBytes(shape.m, shape.n, true) <= device.shared_memory_bytes &&
        (!best || get_rank(shape) > get_rank(*best))) {
      best = shape;
    }
  }
  return best;
}

KernelConfig::KernelConfig(const LayerSpec& layer, const DeviceDescription& device,
                           std::optional<MatrixShape> matrix_shape, int64_t page_tokens)
    : device_(device),
      matrix_shape_(matrix_shape),
      has_score_modifiers_(layer.softcap > 0 || !layer.alibi_slopes.empty()) {
  if (layer.k_type == DataType::kF32 || layer.v_type == DataType::kF32) matrix_shape_.reset();
  layer_params_ = {.v_from_k = layer.v_from_k,
                   .v_dim = static_cast<uint32_t>(layer.v_dim),
                   .v_padded_dim = static_cast<uint32_t>(RoundUp(layer.v_dim, kBlock)),
                   .q_heads = static_cast<uint32_t>(layer.q_heads),
                   .kv_heads = static_cast<uint32_t>(layer.kv_heads),
                   .page_shift = static_cast<uint32_t>(std::countr_zero<uint64_t>(page_tokens)),
                   .query_pack_width = matrix_shape_ ? matrix_shape_->k : 8,
                   .has_f16_queries = matrix_shape_.has_value(),
                   .scale = layer.scale,
                   .softcap = layer.softcap};
  layer_params_.query_padded_dim =
      RoundUp(layer.key_format().padded_dim, layer_params_.query_pack_width);
  layer_params_.block_bytes = ComputeKvLayout(layer.key_format(), layer.qk_dim, 0, layer_params_.k);
  if (IsQuantized(layer.k_type)) {
    layer_params_.k.rotation_block = layer.rotation_block();
    std::ranges::copy(kRotationSignBits.words, layer_params_.rotation_signs);
  }
  layer_params_.v = layer_params_.k;
  if (!layer.v_from_k)
    layer_params_.block_bytes = ComputeKvLayout(layer.value_format(), layer.v_dim,
                                                layer_params_.block_bytes, layer_params_.v);
  page_bytes_ = page_tokens / kBlockTokens * layer.kv_heads * layer_params_.block_bytes;
  if (!matrix_shape_) return;

  const bool exceeds_page_tile = matrix_shape_->n > 16 || matrix_shape_->k > 16;
  should_stage_keys_ = exceeds_page_tile || IsQuantized(layer.k_type);
  should_stage_values_ = exceeds_page_tile || IsQuantized(layer.v_type);
  layer_params_.v.is_transposed = !should_stage_values_ && !layer.v_from_k;
  decode_tile_rows_ = prefill_tile_rows_ = matrix_shape_->m;
  // More rows per tile read K less often. Stop before the output accumulators exceed the registers,
  // because a second workgroup would then have to recompute the scores.
  while (2 * prefill_tile_rows_ <= kKeyBlockSize &&
         GetChunkCount(2 * prefill_tile_rows_) * kKeyBlockSize >= layer_params_.v_padded_dim &&
         GetMatrixSharedMemoryBytes(2 * prefill_tile_rows_, matrix_shape_->n,
                                    should_stage_keys_ || should_stage_values_) <=
             device.shared_memory_bytes) {
    prefill_tile_rows_ *= 2;
  }
}

uint32_t KernelConfig::GetThreadCount() const {
  return matrix_shape_ ? kKeyBlockSize / matrix_shape_->n * device_.subgroup_size : kKeyBlockSize;
}

uint32_t KernelConfig::GetChunkCount(uint32_t row_count) const {
  // The matrix shader distributes a chunk's accumulators over all threads. In the scalar shader,
  // each thread accumulates 8 dimensions of every row.
  const uint32_t accumulators_per_chunk =
      matrix_shape_ ? CeilDiv(row_count * kKeyBlockSize, GetThreadCount()) : row_count * 8;
  const int64_t chunk_count = CeilDiv(layer_params_.v_padded_dim, kKeyBlockSize);
  return CeilDiv(
      chunk_count,
      CeilDiv(chunk_count,
              std::clamp<uint32_t>(kMaxAccumulatorsPerThread / accumulators_per_chunk, 1, 8)));
}

AttentionVariant KernelConfig::GetVariant(bool is_prefill, bool has_bias) const {
  const uint32_t row_count = is_prefill ? prefill_tile_rows_ : decode_tile_rows_;
  const uint32_t chunk_count = GetChunkCount(row_count);
  AttentionVariant variant{
      matrix_shape_ ? Shader::kAttentionMatrix : Shader::kAttentionScalar,
      {GetThreadCount(), row_count, chunk_count, layer_params_.k.type, layer_params_.v.type,
       has_score_modifiers_ || has_bias},
      row_count,
      static_cast<uint32_t>(CeilDiv(layer_params_.v_padded_dim, chunk_count * kKeyBlockSize))};
  if (matrix_shape_) {
    variant.constants.insert(
        variant.constants.end(),
        {matrix_shape_->m, matrix_shape_->n, matrix_shape_->k, should_stage_keys_,
         should_stage_values_, layer_params_.v.is_transposed});
  }
  return variant;
}

double KernelConfig::EstimatePrefillTileOverhead(int64_t token_count, Range keys) const {
  const int64_t row_count = token_count * (layer_params_.q_heads / layer_params_.kv_heads);
  return static_cast<double>(keys.size()) *
         (static_cast<double>(RoundUp(row_count, prefill_tile_rows_)) -
          1.5 * static_cast<double>(RoundUp(row_count, decode_tile_rows_)));
}

bool KernelConfig::ShouldUsePrefillTiles(const Batch& batch) const {
  double overhead = 0;
  for (const BatchEntry& entry : batch.entries) {
    overhead += EstimatePrefillTileOverhead(entry.query_tokens().size(),
                                            entry.GetAllVisibleKeys(batch.layer));
  }
  return overhead < 0;
}

bool KernelConfig::ShouldUsePrefillTiles(std::span<const CascadeLevel> levels) const {
  double overhead = 0;
  for (const CascadeLevel& level : levels)
    overhead += EstimatePrefillTileOverhead(level.query_token_count, level.keys);
  return overhead < 0;
}

}  // namespace attnd::vulkan
