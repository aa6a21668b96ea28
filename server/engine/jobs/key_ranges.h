// Computes the keys that each query attends to, for patterns other than default causal attention.
#pragma once

#include <vector>

#include "kernels/core/batch.h"
#include "proto/api/service.h"

namespace attnd {

struct EntryKeyRanges {
  std::vector<QueryKeyRange> queries;  // One per token of the entry.
  KeyMask tree_mask;  // For a speculation tree, limits each node to itself and its ancestors.
};

// `entry` must be valid, and `slots` are the cache indices of its tokens. The result is empty if
// the entry uses the default pattern.
EntryKeyRanges ComputeEntryKeyRanges(const LayerSpec& layer, const StepEntry& entry, Range slots);

// Returns the key range of each query in one row of a valid stateless call, ignoring its mask.
// Padding queries get empty ranges.
std::vector<QueryKeyRange> ComputeRowKeyRanges(const AttentionArgs& args, int64_t row);

// Returns the number of keys, excluding padding, in one row of a valid stateless call.
int64_t GetRowKeyCount(const AttentionArgs& args, int64_t row);

}  // namespace attnd
