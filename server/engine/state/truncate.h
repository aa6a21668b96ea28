// Rollback of sequences: truncating all layers or one layer, or keeping one path of a tree.
#pragma once

#include <vector>

#include "server/engine/state/sequence_state.h"

namespace attnd {

// Applies every entry of `call`, or none if one is invalid or needs a page that is not available.
// `sequences` holds each entry's sequence. The tree pages of entries with a `path` must be
// resident.
absl::Status ApplyTruncations(const TruncateCall& call,
                              const std::vector<SequenceState*>& sequences,
                              OffloadManager& offload);

}  // namespace attnd
