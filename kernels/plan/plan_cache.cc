#include "kernels/plan/plan_cache.h"

#include <utility>

namespace attnd {
namespace {

// This bounds a cache's memory at a few megabytes per slot.
constexpr size_t kMaxCachedEntries = 4096;

}  // namespace

bool BuildPlanKey(const LayerSpec& layer, std::span<const BatchEntry> entries,
                  std::vector<int64_t>& key) {
  if (entries.size() > kMaxCachedEntries) return false;
  key = {layer.q_heads,
         layer.kv_heads,
         layer.qk_dim,
         layer.v_dim,
         layer.window,
         layer.chunk,
         std::to_underlying(layer.k_type),
         std::to_underlying(layer.v_type),
         layer.v_from_k ? 1 : 0};
  for (const BatchEntry& entry : entries) {
    if (entry.table_version == 0 || !entry.key_ranges.empty() || entry.mask.words != nullptr)
      return false;
    // The pointer selects a layer group or a row within the table. Entries share keys only if they
    // have the same layer offset, so the offsets matter only relative to each other.
    key.insert(key.end(), {static_cast<int64_t>(entry.table_version),
                           reinterpret_cast<intptr_t>(entry.pages.data()), entry.first_page,
                           entry.layer_offset - entries[0].layer_offset, entry.length,
                           entry.q.shape.tokens, entry.k.shape.tokens});
  }
  return true;
}

}  // namespace attnd
