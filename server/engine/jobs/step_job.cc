#include "server/engine/jobs/step_job.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "common/status.h"
#include "proto/api/step_validation.h"
#include "server/engine/state/page_allocation.h"

namespace attnd {
namespace {

Job::Properties GetStepProperties(const Step& step) {
  Job::Properties properties{.queued_bytes = step.tensor_bytes() +
                                             std::ssize(step.entries) * int64_t{sizeof(StepEntry)}};
  properties.sequences.reserve(step.entries.size());
  for (const StepEntry& entry : step.entries) properties.sequences.emplace_back(entry.sequence);
  if (!step.request_id.empty()) {
    properties.idempotency_key =
        absl::HashOf(step.request_id, step.layer, step.entries[0].position);
  }
  return properties;
}

// Records the tree or spans of an appended entry, which restrict later calls and prefix caching.
void RecordAttentionPattern(const StepEntry& entry, SequenceState& sequence) {
  const int64_t position = entry.position;
  if (!entry.layout.parents.empty()) sequence.tree = {position, entry.layout.parents};
  if (sequence.model->spec.fingerprint.empty()) return;
  for (const Range& span : entry.layout.spans)
    sequence.hash_chain.AddSpan({position + span.begin, position + span.end});
  // A later shard of a split context depends on tokens that are not in its hash chain, so none of
  // its pages may be cached.
  if (entry.layout.key_offset != 0) sequence.hash_chain.AddSpan({position, INT64_MAX});
}

// Erases the records of earlier forward passes, whose steps can no longer be retried.
void EraseStaleAppendRecords(SequenceState& sequence) {
  std::vector<SequenceState::AppendRecord>& records = sequence.recent_appends;
  const int64_t pass_begin = sequence.cache.pass_begin();
  const auto is_stale = [&](const SequenceState::AppendRecord& record) {
    return record.position < pass_begin;
  };
  if (!records.empty() && is_stale(records.front())) std::erase_if(records, is_stale);
}

}  // namespace

StepJob::StepJob(const Step& step, const ModelState& model, const LayerSpec& layer,
                 SequenceTable& table)
    : BatchedJob(GetStepProperties(step), layer, table.offload()),
      step_(step),
      model_(model),
      layer_config_(model.spec.layers[step.layer]),
      table_(table) {}

absl::Status StepJob::Prepare() {
  if (!step_.q) return absl::OkStatus();
  int64_t key_range_count = 0;
  for (size_t index = 0; index < step_.entries.size(); ++index) {
    const StepEntry& entry = step_.entries[index];
    if (entry.layout.is_default()) continue;
    key_range_count += entry.tokens;
    ATTND_RETURN_IF_ERROR(CheckRange(
        "the count of tokens in entries with parents, spans, query_positions or key_offset",
        key_range_count, 0, kMaxCustomPatternQueries));
    const Range slots = GetSlotRange(step_, entry, layer_config_);
    if (slots.begin < 0 && !(entry.layout.parents.empty() && entry.layout.spans.empty())) {
      return InvalidArgumentError(
          "entries[%d] has %d queries and %d keys; a tree or span needs a key for each query",
          index, entry.total_tokens, entry.position);
    }
    key_ranges_.resize(step_.entries.size());
    key_ranges_[index] = ComputeEntryKeyRanges(layer(), entry, slots);
  }
  return absl::OkStatus();
}

absl::Status StepJob::Start() {
  EntryErrorList errors;
  entry_states_.reserve(step_.entries.size());
  for (int64_t index = 0; index < std::ssize(step_.entries); ++index) {
    const StepEntry& entry = step_.entries[index];
    SequenceState* sequence = table_.FindModelSequence(model_, entry.sequence, index, errors);
    if (sequence != nullptr && CheckPosition(index, *sequence, errors) &&
        CheckTree(index, *sequence, errors) && CheckWindow(index, *sequence, errors)) {
      entry_states_.push_back({.sequence = sequence,
                               .should_append = step_.k && !IsRetry(entry, *sequence),
                               .previous_pass_end = sequence->cache.pass_end()});
    }
  }
  ATTND_RETURN_IF_ERROR(errors.ToStatus());

  // The first step to reach past pass_end begins a forward pass, and allocates for all layers.
  std::vector<EntryPageRequest> page_requests;
  for (int64_t index = 0; index < std::ssize(entry_states_); ++index) {
    const EntryState& state = entry_states_[index];
    const int64_t end = step_.entries[index].position + step_.entries[index].total_tokens;
    if (state.should_append && end > state.previous_pass_end)
      page_requests.push_back({index, state.sequence, end});
  }
  ATTND_RETURN_IF_ERROR(
      AllocateSequencePages(page_requests, PagedSequence::Purpose::kForwardPass, offload()));
  for (const EntryPageRequest& request : page_requests) EraseStaleAppendRecords(*request.sequence);

  for (size_t index = 0; index < entry_states_.size(); ++index) {
    const StepEntry& entry = step_.entries[index];
    const EntryState& state = entry_states_[index];
    const int64_t written_count = state.should_append ? entry.tokens : 0;
    residency_request().AddTable(state.sequence->device_table, step_.layer,
                                 {entry.position, entry.position + written_count});
  }
  return absl::OkStatus();
}

bool StepJob::CheckPosition(int64_t index, const SequenceState& sequence,
                            EntryErrorList& errors) const {
  const StepEntry& entry = step_.entries[index];
  const std::vector<int64_t>& lengths = sequence.cache.lengths();
  const std::optional<int64_t> source_layer = layer_config_.kv_from_layer;
  const bool allows_any_position = source_layer || IsRetry(entry, sequence);
  if (!CheckEntryPosition(step_, index, {lengths[step_.layer], sequence.version},
                          allows_any_position, errors)) {
    return false;
  }
  const int64_t end = GetSlotRange(step_, entry, layer_config_).begin + entry.total_tokens;
  if (source_layer && end > lengths[*source_layer]) {
    errors.Add(
        {index, Reason::kMidPass},
        absl::StrFormat("the step reaches %d tokens; layer %d, whose cache it reads, holds %d", end,
                        *source_layer, lengths[*source_layer]));
    return false;
  }
  return true;
}

bool StepJob::CheckTree(int64_t index, const SequenceState& sequence,
                        EntryErrorList& errors) const {
  const StepEntry& entry = step_.entries[index];
  const PagedSequence& cache = sequence.cache;
  const int64_t first_slot = GetSlotRange(step_, entry, layer_config_).begin;
  if (sequence.tree) {
    const bool is_no_op = entry.tokens == 0 && first_slot + entry.total_tokens <= cache.pass_end();
    if (is_no_op || *sequence.tree == SpeculationTree{first_slot, entry.layout.parents})
      return true;
    errors.Add({index, Reason::kTreePending}, sequence.tree->FormatPendingMessage());
    return false;
  }
  if (!step_.k || entry.layout.parents.empty()) return true;
  const auto [min_length, max_length] = std::ranges::minmax(cache.lengths());
  if (min_length == first_slot && max_length == first_slot &&
      cache.pass_end() <= first_slot + entry.tokens) {
    return true;
  }
  errors.Add(
      {index, Reason::kMidPass},
      absl::StrFormat("a tree needs a forward pass of its own, but a layer has %d of %d tokens",
                      min_length, cache.pass_end()));
  return false;
}

bool StepJob::CheckWindow(int64_t index, const SequenceState& sequence,
                          EntryErrorList& errors) const {
  const StepEntry& entry = step_.entries[index];
  const PagedSequence& cache = sequence.cache;
  const int64_t first_stored = cache.GetFirstStoredPosition(step_.layer);
  // An earlier shard of a split context may have freed all pages of a sliding-window layer.
  const bool has_no_page = step_.k
                               ? cache.IsNextPageFreed(step_.layer)
                               : first_stored > 0 && cache.GetBlockTable(step_.layer).pages.empty();
  if (has_no_page && entry.tokens > 0) {
    errors.Add({index, Reason::kRecycled},
               absl::StrFormat("the sliding window has freed all %d tokens of layer %d",
                               first_stored, step_.layer));
    return false;
  }
  if (!step_.q || first_stored == 0) return true;
  BatchEntry queries{.length = GetSlotRange(step_, entry, layer_config_).end,
                     .q = {.shape = {entry.tokens}}};
  if (!key_ranges_.empty()) queries.key_ranges = key_ranges_[index].queries;
  const Range keys = queries.GetVisibleKeys(layer(), queries.query_tokens());
  if (keys.size() == 0 || keys.begin >= first_stored) return true;
  errors.Add({index, Reason::kRecycled},
             absl::StrFormat(
                 "a query attends to position %d, but the sliding window freed positions below %d",
                 keys.begin, first_stored));
  return false;
}

bool StepJob::IsRetry(const StepEntry& entry, const SequenceState& sequence) const {
  return step_.k && entry.position < sequence.cache.lengths()[step_.layer] &&
         !step_.request_id.empty() &&
         std::ranges::contains(sequence.recent_appends, MakeAppendRecord(entry));
}

SequenceState::AppendRecord StepJob::MakeAppendRecord(const StepEntry& entry) const {
  return {absl::Hash<std::string>()(step_.request_id), step_.layer, entry.position, entry.tokens};
}

absl::Status StepJob::BuildBatchEntries() {
  Backend& backend = offload().backend();
  const int64_t storing_layer = layer_config_.kv_from_layer.value_or(step_.layer);
  std::vector<BatchEntry> rewrites;
  splitter().ReserveEntries(entry_states_.size());
  int64_t first_token = 0;
  for (int64_t index = 0; index < std::ssize(entry_states_); ++index) {
    BatchEntry batch_entry = MakeBatchEntry(index, first_token);
    KeyCalibrator& calibrator = entry_states_[index].sequence->calibrator;
    if (IsQuantized(layer().k_type) && batch_entry.k.shape.tokens > 0) {
      const std::optional<BatchEntry> rewrite = calibrator.CalibrateLayer(
          step_.layer, layer(), batch_entry, backend.info().cascade_options.is_batch_invariant);
      if (rewrite) rewrites.push_back(*rewrite);
    }
    batch_entry.key_transform = calibrator.transforms().GetView(storing_layer, layer());
    AddCheckedEntry(batch_entry);
    first_token += step_.entries[index].tokens;
  }
  if (rewrites.empty()) return absl::OkStatus();
  // The rewrites run now, so that pages match their key transforms even if the step is cancelled.
  const Batch batch{layer(), std::move(rewrites)};
  return CallAndWait([&](auto done) { backend.Submit(batch, std::move(done)); });
}

BatchEntry StepJob::MakeBatchEntry(int64_t index, int64_t first_token) const {
  const StepEntry& entry = step_.entries[index];
  const EntryState& state = entry_states_[index];
  const Range slots = GetSlotRange(step_, entry, layer_config_);
  BatchEntry result = state.sequence->device_table.MakeBatchEntry(step_.layer);
  result.length = entry.layout.query_positions.empty() ? slots.end : entry.position;
  if (state.should_append && step_.k) result.k = step_.k->Tokens(first_token, entry.tokens);
  if (state.should_append && step_.v) result.v = step_.v->Tokens(first_token, entry.tokens);
  if (!step_.q) return result;
  const StepOutput output = step_.output.SliceTokens(first_token, entry.tokens);
  result.q = step_.q->Tokens(first_token, entry.tokens);
  result.out = output.out;
  result.lse = output.lse;
  if (key_ranges_.empty()) return result;
  result.key_ranges = key_ranges_[index].queries;
  result.mask = key_ranges_[index].tree_mask.view();
  if (!entry.layout.parents.empty()) result.tree_positions = {slots.begin, result.key_ranges};
  return result;
}

absl::Status StepJob::Finish(absl::Status status) {
  if (status.ok()) status = CheckScoreOverflow();
  for (size_t index = 0; index < entry_states_.size(); ++index) {
    const EntryState& state = entry_states_[index];
    table_.RenewLease(*state.sequence);
    if (status.ok()) {
      CommitEntry(step_.entries[index], state);
    } else if (state.should_append) {
      state.sequence->cache.RollBackPass(state.previous_pass_end);
    }
  }
  residency_request().Release();
  return status;
}

void StepJob::CommitEntry(const StepEntry& entry, const EntryState& state) {
  SequenceState& sequence = *state.sequence;
  const int64_t end = entry.position + entry.tokens;
  if (sequence.unreported_prefix_usage)
    prefix_usage_ += table_.RecordPrefixUsage(sequence, entry.position);
  if (entry.tokens > 0 && AdvancesLayerLength(step_, entry, layer_config_))
    sequence.cache.AdvanceLayer(step_.layer, end);
  // The pattern is recorded before publishing, because trees and spans make pages uncacheable.
  if (state.should_append) {
    RecordAttentionPattern(entry, sequence);
    sequence.calibrator.CommitLength(step_.layer, end);
  }
  sequence.PublishPages();
  sequence.device_table.SetNextLayerExpected(sequence.cache.is_mid_pass());
  if (!state.should_append || step_.request_id.empty()) return;
  const bool has_changed = entry.tokens > 0 || sequence.cache.pass_end() > state.previous_pass_end;
  if (has_changed) sequence.recent_appends.push_back(MakeAppendRecord(entry));
}

}  // namespace attnd
