// Reuses the result of planning a batch for the other layers of its forward pass.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/core/batch.h"

namespace attnd {

// Sets `key` to everything in a batch that cascade levels and plans depend on, in a few words per
// entry however long the block tables are. Returns false if an entry has no table_version, or has
// key ranges or a mask, or if there are too many entries to keep their plan.
bool BuildPlanKey(const LayerSpec& layer, std::span<const BatchEntry> entries,
                  std::vector<int64_t>& key);

// Holds a value, such as a Plan, for each of the latest few batch shapes. It is not thread-safe.
template <class Value>
class PlanCache {
 public:
  // Returns the result of `compute`, which is not called if an equivalent batch was seen recently.
  // The reference is valid until the next call.
  const Value& GetOrCompute(const LayerSpec& layer, std::span<const BatchEntry> entries,
                            absl::FunctionRef<Value()> compute) {
    if (!BuildPlanKey(layer, entries, key_)) return uncached_value_ = compute();
    for (const Slot& slot : slots_) {
      if (slot.key == key_) return slot.value;
    }
    Slot& oldest = slots_[insertion_count_++ % slots_.size()];
    oldest.value = compute();
    oldest.key.swap(key_);
    return oldest.value;
  }

 private:
  struct Slot {
    std::vector<int64_t> key;
    Value value{};
  };

  // A forward pass needs a slot for each layer shape and micro-batch. A pass with more than this
  // takes tens of milliseconds per layer, beside which planning is negligible.
  std::array<Slot, 16> slots_;
  size_t insertion_count_ = 0;
  std::vector<int64_t> key_;
  Value uncached_value_{};
};

}  // namespace attnd
