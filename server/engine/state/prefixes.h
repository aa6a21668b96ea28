// Prefix cache lookups, and the registration of a sequence's token IDs.
#pragma once

#include <span>
#include <vector>

#include "server/engine/state/sequence_state.h"

namespace attnd {

// Validates `prefix` and returns its block hashes. They also cover the tenant, the model's name and
// fingerprint, and the salt, so prefixes that differ in any of those share no pages.
absl::StatusOr<BlockHashChain> BuildHashChain(const ModelState& model, const Prefix& prefix);

// Returns the cached pages that a new sequence starts with. The hit excludes the last token, whose
// logits the client must compute, and is empty if it would exceed the tenant's quota.
PrefixCache::Hit FindPrefixForOpen(const ModelState& model, const BlockHashChain& chain,
                                   int64_t max_tokens = kMaxTokenIds,
                                   const KeyTransforms* required_transforms = nullptr);

// Returns whether the tenant's quota allows references to the idle pages of `hit`.
bool IsWithinQuota(const ModelState& model, const PrefixCache::Hit& hit);

// Rejects token IDs for a model with no fingerprint, whose pages are never cached.
absl::Status CheckPrefixCacheEnabled(const ModelState& model, std::span<const uint32_t> ids);

// Registers the token IDs of every entry of `call`, or of none, and publishes the pages that become
// cacheable. `sequences` holds each entry's sequence.
absl::Status RegisterTokenIds(const ExtendCall& call, const std::vector<SequenceState*>& sequences);

}  // namespace attnd
