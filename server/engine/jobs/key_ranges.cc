#include "server/engine/jobs/key_ranges.h"

namespace attnd {
namespace {

// Returns the causal key range, in cache slots, of the query in `slot`. In a shard of a split
// context, the position of a slot is `key_offset` + slot, and windows depend on positions.
QueryKeyRange ComputeCausalKeyRange(const LayerSpec& layer, int64_t slot, int64_t key_offset) {
  const Range keys = layer.GetVisibleKeys({key_offset + slot, key_offset + slot + 1});
  return {slot,
          Range{keys.begin - key_offset, keys.end - key_offset}.Intersect({0, kMaxSequenceTokens})};
}

EntryKeyRanges ComputeTreeKeyRanges(const LayerSpec& layer, const TokenLayout& layout,
                                    Range slots) {
  EntryKeyRanges result{{}, KeyMask(slots.size(), slots)};
  for (int64_t node = 0; node < slots.size(); ++node) {
    const int64_t parent = layout.parents[node];
    const int64_t position = parent < 0 ? slots.begin : result.queries[parent].position + 1;
    QueryKeyRange& query =
        result.queries.emplace_back(ComputeCausalKeyRange(layer, position, layout.key_offset));
    // A node's slot is never below its position, so `keys.begin` is also a lower bound on slots.
    query.keys.end = slots.begin + node + 1;
    for (int64_t ancestor = node;
         ancestor >= 0 && result.queries[ancestor].position >= query.keys.begin;
         ancestor = layout.parents[ancestor]) {
      result.tree_mask.SetVisible(node, slots.begin + ancestor);
    }
  }
  return result;
}

}  // namespace

EntryKeyRanges ComputeEntryKeyRanges(const LayerSpec& layer, const StepEntry& entry, Range slots) {
  const TokenLayout& layout = entry.layout;
  if (layout.is_default()) return {};
  if (!layout.parents.empty()) return ComputeTreeKeyRanges(layer, layout, slots);
  const int64_t key_offset = layout.key_offset;
  EntryKeyRanges result;
  for (int64_t token = 0; token < slots.size(); ++token) {
    if (layout.query_positions.empty()) {
      result.queries.push_back(ComputeCausalKeyRange(layer, slots.begin + token, key_offset));
    } else {
      const QueryKeyRange query =
          ComputeCausalKeyRange(layer, layout.query_positions[token] - key_offset, key_offset);
      result.queries.push_back({query.position, query.keys.Intersect({0, entry.position})});
    }
  }
  // A query in a span also attends to the span's later tokens, but not beyond its own chunk.
  for (const Range& span : layout.spans) {
    for (int64_t token = span.begin; token < span.end; ++token) {
      QueryKeyRange& query = result.queries[token];
      const int64_t chunk_end = RoundUp(key_offset + query.position + 1, layer.chunk) - key_offset;
      query.keys.end = Min(slots.begin + span.end, chunk_end);
    }
  }
  return result;
}

int64_t GetRowKeyCount(const AttentionArgs& args, int64_t row) {
  return args.kv_lengths.empty() ? args.k.first.shape.tokens : args.kv_lengths[row];
}

std::vector<QueryKeyRange> ComputeRowKeyRanges(const AttentionArgs& args, int64_t row) {
  std::vector<QueryKeyRange> result(args.q.first.shape.tokens);
  const int64_t query_count = args.q_lengths.empty() ? std::ssize(result) : args.q_lengths[row];
  const int64_t key_count = GetRowKeyCount(args, row);
  const int64_t window_right = args.causal ? 0 : args.window_right;
  for (int64_t token = 0; token < query_count; ++token) {
    // As in FlashAttention, the last query is aligned with the last key.
    const int64_t position = key_count - query_count + token;
    const Range window{args.window_left < 0 ? 0 : position - args.window_left,
                       window_right < 0 ? key_count : position + window_right + 1};
    result[token] = {position, window.Intersect({0, key_count})};
  }
  return result;
}

}  // namespace attnd
