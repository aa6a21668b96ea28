// Export and import of a sequence's metadata (`outline` in the API), which is all that another
// server needs to recreate the sequence apart from its K and V.
#pragma once

#include "server/engine/state/sequence_state.h"

namespace attnd {

// Fails if the sequence has a pending tree or is in the middle of a forward pass.
absl::StatusOr<SequenceOutline> ExportMetadata(SequenceState& sequence);

// Validates metadata from a client against `model`. The functions below require valid metadata.
absl::Status CheckMetadata(const ModelState& model, const SequenceOutline& metadata);

// Returns the part of the described sequence that this server has cached, and need not import.
PrefixCache::Hit FindPrefixForImport(const ModelState& model, const BlockHashChain& chain,
                                     const SequenceOutline& metadata);

// Begins a forward pass that takes a new sequence to `metadata.length`. Importing the K and V of
// each layer completes the pass.
absl::Status BeginImport(const SequenceOutline& metadata, SequenceState& sequence,
                         OffloadManager& offload);

}  // namespace attnd
