#include "kernels/vulkan/page_codec.h"

#include <cmath>
#include <cstring>

#include "kernels/core/kv_serialization.h"
#include "kernels/core/tensor.h"

namespace attnd::vulkan {
namespace {

using gpu::descriptor::kBlockTokens;

// Calls visit(page_data, serialized_offset, size) for each byte range of `head` that is contiguous
// in both layouts. A bf16 head's scale is not visited, because the serialized form has none.
template <class Visitor>
void ForEachByteRange(const gpu::descriptor::KvLayout& layout, const SerializedHead& head,
                      std::byte* block, Visitor visit) {
  const int64_t token = head.token % kBlockTokens;
  const int64_t row_bytes = kBlock * GetBitWidth(head.format.type) / 8;
  int64_t offset = 0;
  for (int64_t tile = 0; tile < layout.padded_dim / kBlock; ++tile, offset += row_bytes) {
    std::byte* const rows = block + layout.values_offset + offset * kBlockTokens;
    if (layout.is_transposed == 0) {
      visit(rows + token * row_bytes, offset, row_bytes);
      continue;
    }
    for (int64_t dim = 0; dim < kBlock; ++dim)
      visit(rows + dim * row_bytes + token * 2, offset + dim * 2, 2);
  }
  for (int64_t group = 0; group < head.format.group_count; ++group)
    visit(block + layout.scales_offset + (group * kBlockTokens + token) * 4, offset + group * 4, 4);
}

// Calls visit(head, layout, block, bf16_scale) for each K and V head of the first `token_count`
// tokens. `bf16_scale` points to the head's scale in the page, and is null for other types.
template <class Visitor>
void ForEachHead(const LayerSpec& layer, const gpu::descriptor::StageParams& params,
                 std::byte* page, int64_t token_count, Visitor visit) {
  ForEachSerializedHead(layer, token_count, [&](const SerializedHead& head) {
    const gpu::descriptor::KvLayout& layout = head.is_key ? params.k : params.v;
    std::byte* const block =
        page + (head.token / kBlockTokens * layer.kv_heads + head.kv_head) * params.block_bytes;
    auto* const scales = reinterpret_cast<float*>(block + layout.scales_offset);
    visit(head, layout, block,
          head.format.type == DataType::kBf16 ? scales + head.token % kBlockTokens : nullptr);
  });
}

// Must match ComputeF16Scale in shaders/pages.glsl.
float ComputeF16Scale(float max_magnitude) {
  return std::ldexp(1.0F,
                    std::max(static_cast<int>(FloatToBits(max_magnitude) >> 23) - 127 - 14, -110));
}

template <class Source, class Destination>
void ScaleAndConvert(const std::byte* source, int64_t count, float factor, std::byte* destination) {
  float values[kMaxHeadDim];
  ConvertValues(reinterpret_cast<const Source*>(source), count, values);
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
  ConvertValues(values, count, reinterpret_cast<Destination*>(destination));
}

}  // namespace

void SerializePage(const LayerSpec& layer, const KernelConfig& config, std::byte* page,
                   int64_t token_count, std::byte* serialized) {
  ForEachHead(layer, config.layer_params(), page, token_count,
              [&](const SerializedHead& head, const gpu::descriptor::KvLayout& layout,
                  std::byte* block, const float* bf16_scale) {
                std::byte* const serialized_head = serialized + head.byte_offset;
                ForEachByteRange(layout, head, block,
                                 [&](const std::byte* page_data, int64_t offset, int64_t size) {
                                   std::memcpy(serialized_head + offset, page_data, size);
                                 });
                if (bf16_scale != nullptr)
                  ScaleAndConvert<F16, Bf16>(serialized_head, layout.padded_dim, *bf16_scale,
                                             serialized_head);
              });
}

void DeserializePage(const LayerSpec& layer, const KernelConfig& config,
                     const std::byte* serialized, int64_t token_count, std::byte* page) {
  alignas(F16) std::byte rescaled[kMaxHeadDim * sizeof(F16)];
  ForEachHead(
      layer, config.layer_params(), page, token_count,
      [&](const SerializedHead& head, const gpu::descriptor::KvLayout& layout, std::byte* block,
          float* bf16_scale) {
        const std::byte* serialized_head = serialized + head.byte_offset;
        if (bf16_scale != nullptr) {
          *bf16_scale = ComputeF16Scale(ComputeMaxMagnitude(
              TensorView::Dense(serialized_head, DataType::kBf16, {1, 1, layout.padded_dim})));
          ScaleAndConvert<Bf16, F16>(serialized_head, layout.padded_dim, 1 / *bf16_scale, rescaled);
          serialized_head = rescaled;
        }
        ForEachByteRange(layout, head, block,
                         [&](std::byte* page_data, int64_t offset, int64_t size) {
                           std::memcpy(page_data, serialized_head + offset, size);
                         });
      });
}

}  // namespace attnd::vulkan
