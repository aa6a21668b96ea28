#include "client/cpp/steps/send_step.h"

#include "absl/strings/str_cat.h"
#include "client/cpp/errors.h"
#include "client/cpp/steps/request_chunks.h"
#include "proto/api/entry_error.h"
#include "proto/api/step_validation.h"

namespace attnd {
namespace {

// Converts the entry indices in a chunk's error to those of the original step.
absl::Status MapChunkErrors(const absl::Status& status, int64_t first_entry_index) {
  std::vector<Fault> entry_errors = FaultsOf(status);
  if (first_entry_index == 0 || entry_errors.empty()) return status;
  for (Fault& error : entry_errors) error.entry += first_entry_index;
  return AttachEntryErrors(
      {status.code(), absl::StrCat("in the request chunk that starts at sequences[",
                                   first_entry_index, "], ", status.message())},
      entry_errors);
}

}  // namespace

absl::StatusOr<StepTimes> SendStep(Service& service, TransportHooks& transport_hooks,
                                   const Layer& layer, Step step,
                                   std::span<ClientSequence* const> sequences) {
  const int64_t layer_index = step.layer;
  // The layer's length in each sequence after the step, or 0 if the step does not change it.
  std::vector<int64_t> new_lengths;
  new_lengths.reserve(step.entries.size());
  for (const StepEntry& entry : step.entries) {
    const bool advances_length = entry.tokens > 0 && AdvancesLayerLength(step, entry, layer);
    new_lengths.push_back(advances_length ? entry.position + entry.tokens : 0);
  }
  const int64_t chunk_bytes = transport_hooks.GetChunkBytes(step);
  const RequestChunks chunks = SplitStep(std::move(step), layer, chunk_bytes);
  const StepsResult result = service.RunSteps(chunks.steps);

  // Entry errors come from a server or a cluster, which has rolled back the failed chunk itself.
  const bool is_outcome_unknown =
      IsOutcomeUnknown(result.status) && FaultsOf(result.status).empty();
  const bool may_have_appended = result.success_count > 0 || is_outcome_unknown;
  for (size_t index = 0; may_have_appended && index < new_lengths.size(); ++index) {
    ClientSequence& sequence = *sequences[index];
    MutexLock lock(sequence.mutex);
    const int64_t old_length = sequence.lengths[layer_index];
    if (new_lengths[index] <= old_length) continue;
    if (result.status.ok()) {
      sequence.lengths[layer_index] = new_lengths[index];
      continue;
    }
    lock.Unlock();
    sequence.SetPendingChange(TruncateCall::Entry{.length = old_length, .layer = layer_index});
    // If the server may be unreachable, the rollback waits until the sequence's next use.
    if (!is_outcome_unknown) sequence.FlushPendingChange().IgnoreError();
  }
  if (result.status.ok()) return result.times;
  return MapChunkErrors(result.status, chunks.first_entry_indices[result.success_count]);
}

}  // namespace attnd
