// Finds shared prefixes for cascade attention. When several entries of a batch hold a prefix in the
// same pages, their queries attend to it together, so that its keys are read from memory once. Each
// query's partial result is then merged with the result over the rest of its keys.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/batch.h"
#include "kernels/core/cascade_options.h"
#include "kernels/plan/plan_cache.h"

namespace attnd {

// One node of the batch's prefix tree: a range of keys that several entries share. None of those
// entries has a mask, a speculation tree or an append within the range.
struct CascadeLevel {
  Range keys;
  // The indices of two or more batch entries, sorted by their first visible key. From that key to
  // the end of `keys`, each entry has the same pages as those listed before it.
  std::vector<int64_t> entry_indices;
  int64_t query_token_count = 0;  // The total over those entries.
  // The keys that the entries would read separately within `keys`, minus keys.size().
  int64_t saved_key_count = 0;
};

// Returns the levels that are worth sharing, in depth-first order. The levels of one entry are in
// key order, and cover all of its visible keys up to the end of its last level. If the entries
// share nothing, the cost is about that of sorting them.
std::vector<CascadeLevel> FindCascadeLevels(const LayerSpec& layer,
                                            std::span<const BatchEntry> entries,
                                            const CascadeOptions& options);

// Finds cascade levels once for all layers of a forward pass. It is not thread-safe.
class CascadeFinder {
 public:
  explicit CascadeFinder(const CascadeOptions& options) : options_(options) {}

  // Returns the result of FindCascadeLevels, which is valid until the next call.
  const std::vector<CascadeLevel>& FindLevels(const LayerSpec& layer,
                                              std::span<const BatchEntry> entries);

 private:
  const CascadeOptions options_;
  PlanCache<std::vector<CascadeLevel>> cache_;
};

// Returns how many fewer keys the batch reads with cascade attention than without it.
int64_t CountKeysSavedByCascade(const Batch& batch, const CascadeOptions& options);

}  // namespace attnd
