#include "kernels/core/batch.h"

namespace attnd {
namespace {

// Returns the default positions of some query tokens: Q ends where the sequence ends.
Range GetQueryPositions(const BatchEntry& entry, Range token_range) {
  const int64_t first_position = entry.length - entry.q.shape.tokens;
  return {first_position + token_range.begin, first_position + token_range.end};
}

}  // namespace

QueryKeyRange BatchEntry::GetKeyRange(const LayerSpec& layer, int64_t token_index) const {
  if (!key_ranges.empty()) return key_ranges[token_index];
  const Range position = GetQueryPositions(*this, {token_index, token_index + 1});
  return {position.begin, layer.GetVisibleKeys(position)};
}

Range BatchEntry::GetVisibleKeys(const LayerSpec& layer, Range token_range) const {
  if (token_range.size() == 0) return {};
  if (key_ranges.empty()) return layer.GetVisibleKeys(GetQueryPositions(*this, token_range));
  Range keys;
  for (const QueryKeyRange& key_range : key_ranges.subspan(token_range.begin, token_range.size()))
    keys = keys.BoundingRange(key_range.keys);
  return keys;
}

int64_t BatchEntry::CountVisiblePairs(const LayerSpec& layer, Range token_range) const {
  if (key_ranges.empty()) return layer.CountVisiblePairs(GetQueryPositions(*this, token_range));
  int64_t pair_count = 0;
  for (const QueryKeyRange& key_range : key_ranges.subspan(token_range.begin, token_range.size()))
    pair_count += key_range.keys.size();
  return pair_count;
}

}  // namespace attnd
