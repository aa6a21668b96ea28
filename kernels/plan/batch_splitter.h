// Splits long work into micro-batches, so that a scheduler can interleave other work between them.
#pragma once

#include <span>
#include <vector>

#include "kernels/core/batch.h"
#include "kernels/plan/cascade.h"

namespace attnd {

// Collects batch entries and returns them in micro-batches of about a given cost, splitting long
// entries by token, as in chunked prefill. Costs are in the units of cost_model.h.
class BatchSplitter {
 public:
  // `layer` must outlive the splitter. `byte_cost` is charged per byte of Q, K, V and output, for
  // backends that transfer those to and from a device.
  explicit BatchSplitter(const LayerSpec& layer, double byte_cost = 0)
      : layer_(layer), byte_cost_(byte_cost) {}

  void ReserveEntries(size_t entry_count) {
    entries_.reserve(entry_count);
    queue_.reserve(entry_count);
  }
  // If `entry` has both K and Q, they must be for the same tokens.
  void AddEntry(const BatchEntry& entry);
  // Inserts a barrier: entries that are added later go in later micro-batches.
  void EndBatch() { ++batch_index_; }
  // Groups the entries that have a common prefix, moves them to the end of their batch, and counts
  // the cost of reading the prefix once. Other entries keep their order. Call it after the last
  // AddEntry and before the first TakeMicroBatch.
  void GroupByPrefix(CascadeFinder& finder);

  const LayerSpec& layer() const { return layer_; }
  // The entries as they were added, except any that had no tokens.
  std::span<const BatchEntry> entries() const { return entries_; }
  bool is_exhausted() const { return next_index_ == queue_.size(); }
  double remaining_cost() const { return remaining_cost_; }

  // Adds the next micro-batch to `batch`: work that costs about `budget`, or all that remains
  // before the next barrier if that is less.
  void TakeMicroBatch(double budget, Batch& batch);

 private:
  struct QueuedEntry {
    int64_t entry_index = 0;
    Range remaining_tokens;
    int64_t appended_token_count = 0;
    double total_cost = 0;  // The cost of all of the entry's tokens, without cascade_saving.
    int64_t batch_index = 0;

    // The remaining fields are set for entries with a shared prefix. Those have too few query
    // tokens ever to be split.
    double cascade_saving = 0;
    int64_t last_level = -1;
    int64_t main_level = -1;      // The last cascade level that holds a large fraction of its keys.
    bool joins_previous = false;  // Whether it must be in the previous entry's micro-batch.
  };

  void GroupBatchByPrefix(std::span<QueuedEntry> batch, CascadeFinder& finder);
  void FormCascadeGroups(std::span<QueuedEntry> members) const;
  double EstimateCost(const BatchEntry& entry, Range token_range) const;
  int64_t CountTokensInBudget(const QueuedEntry& queued, double budget) const;
  BatchEntry TakeTokens(QueuedEntry& queued, int64_t token_count) const;

  const LayerSpec& layer_;
  const double byte_cost_;
  std::vector<BatchEntry> entries_;
  std::vector<QueuedEntry> queue_;
  int64_t batch_index_ = 0;
  size_t next_index_ = 0;  // The first element of queue_ that has tokens remaining.
  double remaining_cost_ = 0;
};

}  // namespace attnd
