// Chooses a layer's page layout and attention shader parameters. The result depends only on the
// layer, the device and the page size.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/core/batch.h"
#include "kernels/plan/cascade.h"
#include "kernels/vulkan/device.h"

namespace attnd::vulkan {

// Returns the best cooperative matrix shape that the attention shader can use on `device`, if any.
std::optional<MatrixShape> ChooseMatrixShape(const DeviceDescription& device);

// One specialization of the attention shader.
struct AttentionVariant {
  Shader shader;
  std::vector<uint32_t> constants;  // Specialization constants, ordered by constant_id.
  uint32_t tile_rows;
  uint32_t grid_y;  // The number of workgroups that V's dimensions are split across.
};

class KernelConfig {
 public:
  // Uses the scalar shader if `matrix_shape` is empty or K or V is stored as f32. `device` must
  // outlive this object, and `page_tokens` must be a power of two of at least 16.
  KernelConfig(const LayerSpec& layer, const DeviceDescription& device,
               std::optional<MatrixShape> matrix_shape, int64_t page_tokens);

  // The kernel parameters that do not depend on the batch.
  const gpu::descriptor::StageParams& layer_params() const { return layer_params_; }
  // The number of bytes that the layer occupies in one page.
  int64_t page_bytes() const { return page_bytes_; }

  // Returns the shader for prefill tiles, which have many rows, or decode tiles, which have few.
  AttentionVariant GetVariant(bool is_prefill, bool has_bias) const;
  // Returns whether prefill tiles would compute less than 1.5 times as many (row, key) pairs as
  // decode tiles, counting padding rows.
  bool ShouldUsePrefillTiles(const Batch& batch) const;
  bool ShouldUsePrefillTiles(std::span<const CascadeLevel> levels) const;

 private:
  // Returns the (row, key) pairs that prefill tiles compute, minus 1.5 times those of decode tiles.
  double EstimatePrefillTileOverhead(int64_t token_count, Range keys) const;
  uint32_t GetThreadCount() const;
  // Returns how many 64-dimension chunks of V one workgroup accumulates for `row_count` rows.
  uint32_t GetChunkCount(uint32_t row_count) const;

  const DeviceDescription& device_;
  std::optional<MatrixShape> matrix_shape_;
  bool has_score_modifiers_;  // Whether the layer has a softcap or ALiBi.
  // Whether the matrix shader decodes K or V into shared memory before it loads matrices.
  bool should_stage_keys_ = false;
  bool should_stage_values_ = false;
  uint32_t decode_tile_rows_ = 4;
  uint32_t prefill_tile_rows_ = 8;
  int64_t page_bytes_;
  gpu::descriptor::StageParams layer_params_{};
};

}  // namespace attnd::vulkan
