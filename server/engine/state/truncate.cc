#include "server/engine/state/truncate.h"

#include "common/status.h"
#include "proto/api/entry_error.h"
#include "proto/api/step_validation.h"
#include "server/engine/state/page_allocation.h"

namespace attnd {
namespace {

absl::Status CheckTruncationFields(const TruncateCall::Entry& entry, const ModelState& model) {
  if (entry.version == 0) return InvalidArgumentError("version is missing");
  ATTND_RETURN_IF_ERROR(CheckRange("length", entry.length, 0, kMaxSequenceTokens));
  return entry.layer ? CheckLayerIndex(*entry.layer, model.layers.size()) : absl::OkStatus();
}

// Adds an error unless `path` descends from a root of a tree that every layer has stored.
void CheckTreePath(int64_t entry_index, const std::vector<int64_t>& path,
                   const SequenceState& sequence, EntryErrorList& errors) {
  if (!sequence.tree) {
    return errors.Add({entry_index, Reason::kBadValue},
                      "path is set, but the sequence has no tree pending");
  }
  const SpeculationTree& tree = *sequence.tree;
  if (sequence.cache.is_mid_pass())
    return errors.Add({entry_index, Reason::kMidPass}, tree.FormatPendingMessage());
  int64_t parent = -1;
  for (const int64_t node : path) {
    if (node < 0 || node >= std::ssize(tree.parents) || tree.parents[node] != parent) {
      return errors.Add(
          {entry_index, Reason::kBadValue},
          absl::StrFormat("path has %d; expected a node whose parent is %d", node, parent));
    }
    parent = node;
  }
}

// Adds an error if the sequence's current state does not allow the truncation.
void CheckTruncationState(int64_t entry_index, const TruncateCall::Entry& entry,
                          const SequenceState& sequence, EntryErrorList& errors) {
  const PagedSequence& cache = sequence.cache;
  if (entry.version != sequence.version) {
    return errors.Add(
        {entry_index, Reason::kWrongPosition, cache.lengths()[entry.layer.value_or(0)],
         sequence.version},
        absl::StrFormat("version is %d; the sequence's is %d", entry.version, sequence.version));
  }
  if (entry.path) return CheckTreePath(entry_index, *entry.path, sequence, errors);
  const int64_t min_length =
      entry.layer ? Max(cache.pass_begin(), cache.GetFirstStoredPosition(*entry.layer))
                  : cache.min_truncate();
  if (entry.length < min_length) {
    return errors.Add(
        {entry_index, Reason::kRecycled},
        absl::StrFormat("length is %d; expected at least %d (%s)", entry.length, min_length,
                        entry.layer ? "the start of the last forward pass"
                                    : "min_truncate: a sliding window freed earlier tokens"));
  }
  const std::optional<SpeculationTree>& tree = sequence.tree;
  if (tree && entry.length > tree->FindChainEnd() && entry.length < tree->end())
    errors.Add({entry_index, Reason::kTreePending}, tree->FormatPendingMessage());
}

// Moves the nodes of `path` to the tree's first slots in every layer, and drops the other nodes.
// The pages are writable: the tree's forward pass made them private, and a pending tree prevents
// forking and publishing.
absl::Status KeepTreePath(const std::vector<int64_t>& path, const SpeculationTree& tree,
                          SequenceState& sequence, Backend& backend) {
  // The nodes that are already in their final slots are a prefix of the path.
  std::vector<int64_t> source_slots;
  for (int64_t depth = 0; depth < std::ssize(path); ++depth) {
    if (path[depth] != depth) source_slots.push_back(tree.begin + path[depth]);
  }
  const int64_t new_length = tree.begin + std::ssize(path);
  const ModelState& model = *sequence.model;
  std::vector<TokenMoves> moves;
  for (int64_t layer = 0; !source_slots.empty() && layer < std::ssize(model.layers); ++layer) {
    if (model.spec.layers[layer].kv_from_layer) continue;
    moves.push_back({&model.layers[layer], sequence.device_table.MakeBatchEntry(layer),
                     new_length - std::ssize(source_slots), source_slots});
    sequence.calibrator.MoveTokens(layer, moves.back());
  }
  ATTND_RETURN_IF_ERROR(
      CallAndWait([&](auto done) { backend.MoveTokens(moves, std::move(done)); }));
  sequence.cache.TruncatePass(new_length);
  sequence.hash_chain.Truncate(tree.begin);
  sequence.tree.reset();
  return absl::OkStatus();
}

void TruncateToLength(const TruncateCall::Entry& entry, SequenceState& sequence) {
  if (entry.layer) {
    sequence.hash_chain.MarkUnpublishedFrom(entry.length);
    // Layers that read this layer's cache are truncated with it.
    const std::vector<Layer>& layers = sequence.model->spec.layers;
    for (int64_t layer = *entry.layer; layer < std::ssize(layers); ++layer) {
      if (layer == entry.layer || layers[layer].kv_from_layer == entry.layer)
        sequence.cache.TruncateLayer(layer, entry.length);
    }
  } else {
    sequence.cache.Truncate(entry.length);
    sequence.hash_chain.Truncate(entry.length);
  }
  if (!sequence.tree) return;
  // After a rollback of one layer, the tree stays pending if another layer still stores all of it,
  // even if it has no branches.
  const int64_t pass_end = sequence.cache.pass_end();
  const bool is_stored_by_other_layer = entry.layer && pass_end == sequence.tree->end();
  if (pass_end <= sequence.tree->FindChainEnd() && !is_stored_by_other_layer) sequence.tree.reset();
}

}  // namespace

absl::Status ApplyTruncations(const TruncateCall& call,
                              const std::vector<SequenceState*>& sequences,
                              OffloadManager& offload) {
  EntryErrorList errors;
  std::vector<int64_t> pending_indices;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const TruncateCall::Entry& entry = call.entries[index];
    const SequenceState& sequence = *sequences[index];
    ATTND_RETURN_IF_ERROR(
        PrefixErrorPath("entries", index, CheckTruncationFields(entry, *sequence.model)));
    const bool is_retry = !call.request_id.empty() &&
                          call.request_id == sequence.truncate_request_id &&
                          entry.version + 1 == sequence.version;
    if (is_retry) continue;
    CheckTruncationState(index, entry, sequence, errors);
    pending_indices.push_back(index);
  }
  ATTND_RETURN_IF_ERROR(errors.ToStatus());

  // A layer that is rolled back will be written again, in pages that may since have been published.
  // Copying those can fail, so it is done before any length changes.
  for (const int64_t index : pending_indices) {
    const TruncateCall::Entry& entry = call.entries[index];
    if (entry.layer)
      ATTND_RETURN_IF_ERROR(MakePagesWritable({index, sequences[index], entry.length}, offload));
  }
  for (const int64_t index : pending_indices) {
    const TruncateCall::Entry& entry = call.entries[index];
    SequenceState& sequence = *sequences[index];
    if (entry.path && sequence.tree) {
      ATTND_RETURN_IF_ERROR(KeepTreePath(*entry.path, *sequence.tree, sequence, offload.backend()));
    } else {
      TruncateToLength(entry, sequence);
    }
    ++sequence.version;
    sequence.truncate_request_id = call.request_id;
    sequence.recent_appends.clear();
  }
  return absl::OkStatus();
}

}  // namespace attnd
