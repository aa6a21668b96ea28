// The job for one step: one layer's append and attention for a batch of sequences.
#pragma once

#include <vector>

#include "proto/api/service.h"
#include "server/engine/jobs/batched_job.h"
#include "server/engine/jobs/key_ranges.h"
#include "server/engine/state/sequence_table.h"

namespace attnd {

// Sequence lengths change only in Finish, so a step that fails part-way has appended nothing.
class StepJob final : public BatchedJob {
 public:
  // `step` must have passed CheckStepShapes, and `layer` is its layer with the step's sinks. All
  // arguments must outlive the job.
  StepJob(const Step& step, const ModelState& model, const LayerSpec& layer, SequenceTable& table);

  // Computes the entries' attention patterns. Call it before the job is queued; it reads no shared
  // state, so it runs on the caller's thread.
  absl::Status Prepare();
  // Checks positions and versions, and allocates the pages of each forward pass that begins.
  absl::Status Start() override;
  absl::Status Finish(absl::Status status) override;

  // After Finish, the prefix cache usage of the sequences for which this was the first step.
  const PrefixUsage& prefix_usage() const { return prefix_usage_; }

 private:
  struct EntryState {
    SequenceState* sequence;
    bool should_append;  // False for a step with no K, and for a retry of a completed append.
    int64_t previous_pass_end;
  };

  absl::Status BuildBatchEntries() override;
  // `first_token` is the index of the entry's first token in the step's tensors.
  BatchEntry MakeBatchEntry(int64_t index, int64_t first_token) const;
  void CommitEntry(const StepEntry& entry, const EntryState& state);

  // Each of these adds an error and returns false if entry `index` cannot run.
  bool CheckPosition(int64_t index, const SequenceState& sequence, EntryErrorList& errors) const;
  bool CheckTree(int64_t index, const SequenceState& sequence, EntryErrorList& errors) const;
  bool CheckWindow(int64_t index, const SequenceState& sequence, EntryErrorList& errors) const;

  // Returns whether an earlier attempt of this step has already appended the tokens of `entry`.
  bool IsRetry(const StepEntry& entry, const SequenceState& sequence) const;
  SequenceState::AppendRecord MakeAppendRecord(const StepEntry& entry) const;

  const Step& step_;
  const ModelState& model_;
  const Layer& layer_config_;
  SequenceTable& table_;
  std::vector<EntryKeyRanges> key_ranges_;  // One per entry, or empty if all entries are causal.
  std::vector<EntryState> entry_states_;
  PrefixUsage prefix_usage_;
};

}  // namespace attnd
