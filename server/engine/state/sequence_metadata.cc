#include "server/engine/state/sequence_metadata.h"

#include "common/status.h"
#include "server/engine/state/page_allocation.h"
#include "server/engine/state/prefixes.h"

namespace attnd {

absl::StatusOr<SequenceOutline> ExportMetadata(SequenceState& sequence) {
  EntryErrorList errors;
  sequence.CheckBetweenPasses("move a sequence", /*entry_index=*/0, errors);
  ATTND_RETURN_IF_ERROR(errors.ToStatus());
  const BlockHashChain& chain = sequence.hash_chain;
  SequenceOutline metadata{
      .length = sequence.cache.pass_end(),
      .spans = chain.GetSpansBetween(0, kMaxSequenceTokens),
      .prefix = {{chain.ids().begin(), chain.ids().end()}, sequence.salt},
      .key_calibrations = sequence.calibrator.ExportCalibrations(*sequence.model)};
  for (int64_t layer = 0; layer < std::ssize(sequence.model->layers); ++layer)
    metadata.first_tokens.push_back(sequence.cache.GetFirstStoredPosition(layer));
  return metadata;
}

absl::Status CheckMetadata(const ModelState& model, const SequenceOutline& metadata) {
  ATTND_RETURN_IF_ERROR(CheckRange("outline.length", metadata.length, 0, kMaxSequenceTokens));
  if (metadata.first_tokens.size() != model.layers.size()) {
    return InvalidArgumentError(
        "outline.first_tokens has %d values; expected one for each of %d layers",
        metadata.first_tokens.size(), model.layers.size());
  }
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    const int64_t window = model.layout.groups[model.layout.layers[layer].group].window;
    // An earlier shard of a split context may have freed all tokens of a sliding-window layer.
    ATTND_RETURN_IF_ERROR(CheckRange(absl::StrCat("outline.first_tokens[", layer, "]"),
                                     metadata.first_tokens[layer], 0,
                                     window < kMaxSequenceTokens ? metadata.length : 0));
  }
  int64_t previous_end = 0;
  for (const auto [begin, end] : metadata.spans) {
    if (begin < previous_end || end <= begin || begin > metadata.length) {
      return InvalidArgumentError(
          "outline.spans has %d to %d; expected spans in order that are non-empty, do not overlap, "
          "and begin at or before position %d",
          begin, end, metadata.length);
    }
    previous_end = end;
  }
  return CheckKeyCalibrations(model, metadata.key_calibrations);
}

PrefixCache::Hit FindPrefixForImport(const ModelState& model, const BlockHashChain& chain,
                                     const SequenceOutline& metadata) {
  const KeyTransforms transforms = CollectKeyTransforms(metadata.key_calibrations);
  // From the first span on, token IDs may not determine K and V. The hit therefore ends before the
  // exported spans, and is discarded if the cached pages have spans of their own.
  const int64_t max_tokens = metadata.spans.empty() ? metadata.length : metadata.spans[0].begin;
  PrefixCache::Hit hit = FindPrefixForOpen(model, chain, max_tokens, &transforms);
  if (!hit.spans.empty()) hit = FindPrefixForOpen(model, chain, /*max_tokens=*/0);
  hit.key_transforms = transforms;
  return hit;
}

absl::Status BeginImport(const SequenceOutline& metadata, SequenceState& sequence,
                         OffloadManager& offload) {
  PagedSequence& cache = sequence.cache;
  for (const Range& span : metadata.spans) sequence.hash_chain.AddSpan(span);
  // A sequence that holds a whole page may publish it, so its transforms must not change again.
  if (metadata.length < KeyCalibrator::kCalibrationTokens)
    sequence.calibrator.ImportEarlyTokens(metadata.key_calibrations);
  if (metadata.length == cache.pass_end()) return absl::OkStatus();
  cache.SkipToImportWindow(metadata.length, metadata.first_tokens);
  ATTND_RETURN_IF_ERROR(AllocateSequencePages({{0, &sequence, metadata.length}},
                                              PagedSequence::Purpose::kForwardPass, offload));
  // A layer that reads another layer's cache has nothing to import.
  const std::vector<Layer>& layers = sequence.model->spec.layers;
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    if (layers[layer].kv_from_layer) cache.AdvanceLayer(layer, metadata.length);
  }
  return absl::OkStatus();
}

}  // namespace attnd
