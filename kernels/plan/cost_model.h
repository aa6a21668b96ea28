// Estimates the cost of attention work in floating-point operations. The planner, the batch
// splitter and the scheduler use it to divide and compare work.
#pragma once

#include <cstdint>

#include "kernels/core/layer.h"

namespace attnd {

// Attention is memory-bound up to about this many query rows per KV head. A core performs about 16
// operations while memory delivers one byte, and for a 16-bit cache each row needs one operation
// per byte.
inline constexpr int64_t kMemoryBoundRows = 16;

// Returns the cost of `row_count` query rows attending to `key_count` keys of one KV head. Fewer
// than kMemoryBoundRows rows cost as much as kMemoryBoundRows.
double EstimateAttentionCost(const LayerSpec& layer, int64_t row_count, int64_t key_count);

// Returns the cost of appending `token_count` tokens to all KV heads.
double EstimateAppendCost(const LayerSpec& layer, int64_t token_count);

}  // namespace attnd
