// The unit of work that a backend executes: appends and attention for several sequences, in one
// layer.
//
// A token's slot is its index in its sequence's cache, counted from the first token ever stored.
// The slot equals the token's position, except in a speculation tree.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/key_mask.h"
#include "kernels/core/layer.h"
#include "kernels/core/tensor.h"
#include "kernels/numerics/key_transform.h"

namespace attnd {

// The byte offset of a page within the backend's pool.
using PageAddress = int64_t;

// The position of one query token, and the slots of the keys that it may attend to.
struct QueryKeyRange {
  int64_t position = 0;  // Used for ALiBi.
  Range keys;
};

// The positions of the keys in a speculation tree. The key in slot first_slot + i has the position
// nodes[i].position.
struct TreeKeyPositions {
  int64_t first_slot = 0;
  std::span<const QueryKeyRange> nodes;
};

// One sequence's work in a batch. K and V are appended as the sequence's last tokens, and then Q
// attends to the cache. K and V, or Q, may have zero tokens. A layer with v_from_k has no V.
struct BatchEntry {
  // The block table. pages[i] holds the slots that start at (first_page + i) × page_tokens.
  std::span<const PageAddress> pages;
  int64_t first_page = 0;
  int64_t layer_offset = 0;  // The byte offset of this layer within each page.
  int64_t length = 0;        // The sequence's length in tokens after K and V are appended.
  TensorView k;
  TensorView v;
  TensorView q;
  MutableTensorView out;
  float* lse = nullptr;  // An optional output of shape [query tokens, q_heads].

  // One per query token. If this is empty, the queries are the sequence's last tokens, and they
  // attend causally within the layer's window and chunk.
  std::span<const QueryKeyRange> key_ranges;
  MaskView mask;  // Masks out some keys within the key ranges, and may bias the others.
  TreeKeyPositions tree_positions;
  // For a quantised K cache, the transform that is applied to every key of this sequence.
  KeyTransform key_transform;
  // If this is not null, the backend sets it to true when a row of `out` is NaN. Several entries
  // may point to the same flag.
  bool* has_nan_row = nullptr;
  // Whether every slot of `pages` holds a token of this layer's format, or zero bytes. An append
  // may then start at any slot, and leaves all other slots unchanged.
  bool are_pages_initialized = false;
  // Identifies the contents of the block table that `pages` points into, so that plans can be
  // reused (plan/plan_cache.h). Relocating pages need not change it. 0 means unknown.
  uint64_t table_version = 0;

  Range appended_positions() const { return {length - k.shape.tokens, length}; }
  Range query_tokens() const { return {0, q.shape.tokens}; }

  // These take indices into Q, and ignore `mask`.
  QueryKeyRange GetKeyRange(const LayerSpec& layer, int64_t token_index) const;
  // Returns the smallest range that contains the key ranges of all the given query tokens.
  Range GetVisibleKeys(const LayerSpec& layer, Range token_range) const;
  Range GetAllVisibleKeys(const LayerSpec& layer) const {
    return GetVisibleKeys(layer, query_tokens());
  }
  // Returns the number of (query token, key) pairs within the key ranges.
  int64_t CountVisiblePairs(const LayerSpec& layer, Range token_range) const;
};

// Lets short work preempt a long batch that is already running. A backend may ignore it. Only the
// thread that submitted the batch may call its methods.
class Preemption {
 public:
  // Returns whether any work is waiting to preempt the batch.
  virtual bool IsRequested() const = 0;
  // Runs that work. It may call the backend reentrantly, but must not access pages that the
  // preempted batch writes, and must not submit a preemptible batch.
  virtual void RunPendingWork() = 0;

 protected:
  ~Preemption() = default;
};

// Backends do not validate a batch. The caller guarantees that:
//   - tensor shapes match `layer`, and K and V are finite;
//   - no entry writes a page that another entry reads or writes;
//   - unless are_pages_initialized is set, each page is filled in slot order from its first slot.
//     Slots that have not been written may then hold arbitrary bytes.
struct Batch {
  LayerSpec layer;
  std::vector<BatchEntry> entries;
  Preemption* preemption = nullptr;  // Null if the batch is not preemptible.
};

}  // namespace attnd
