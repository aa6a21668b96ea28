// Fixed KV split boundaries for batch invariance. A batch-invariant backend computes one partial
// result per segment of a row's keys, and merges those in order. The boundaries depend only on the
// layer, so the rounding does not depend on the batch or on the thread count.
#pragma once

#include <bit>

#include "kernels/core/layer.h"

namespace attnd {

// Returns the segment that contains `key`.
inline Range GetSegment(const LayerSpec& layer, int64_t key) {
  // Each segment adds the cost of about 25 keys, so the minimum size is 1024. The size grows with
  // the context length, which keeps the partial results few enough to store.
  const uint64_t context_length = Min(key, layer.max_visible_keys());
  const int64_t size = Max(1024, static_cast<int64_t>(std::bit_floor(context_length) / 16));
  return {key / size * size, RoundUp(key + 1, size)};
}

// Returns the part of `keys` that is in the same segment as keys.begin.
inline Range ClipToFirstSegment(const LayerSpec& layer, Range keys) {
  return {keys.begin, Min(keys.end, GetSegment(layer, keys.begin).end)};
}

}  // namespace attnd
