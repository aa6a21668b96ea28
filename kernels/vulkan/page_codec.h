// Converts between serialized KV (kernels/core/kv_serialization.h) and a host copy of one layer of
// a page, whose layout is defined in kernels/gpu/descriptors.h.
#pragma once

#include "kernels/vulkan/kernel_config.h"

namespace attnd::vulkan {

// Both functions convert the page's first `token_count` tokens. `page` must be aligned to 64 bytes,
// and must be zero-filled before DeserializePage.
void SerializePage(const LayerSpec& layer, const KernelConfig& config, std::byte* page,
                   int64_t token_count, std::byte* serialized);
void DeserializePage(const LayerSpec& layer, const KernelConfig& config,
                     const std::byte* serialized, int64_t token_count, std::byte* page);

}  // namespace attnd::vulkan
