// Prevents the prefix cache from storing different tokens under the token IDs of a failed step.
//
// A sequence can have IDs for tokens that it has not stored yet. If the step that should store them
// fails, the caller may retry it or continue with other tokens, and the server cannot tell which.
// So the client compares the next append with the failed one. If they differ, it tells the server
// to stop caching the sequence from that position. The IDs stay registered, so that later IDs keep
// their positions.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "attnd/client.h"

namespace attnd {

struct FailedAppend {
  // A hash of the layer index, K and V. If it is unset, no later step counts as a retry.
  std::optional<size_t> hash;
};

// Records a failed append to `layer`. It does nothing, and does not call `compute_hash`, unless the
// sequence has IDs for unstored tokens and no other layer is longer than `layer`.
void RecordFailedAppend(ClientSequence& sequence, int64_t layer,
                        absl::FunctionRef<std::optional<size_t>()> compute_hash);
// Calls RecordFailedAppend for each sequence of a step that has K or V. `token_counts` has one
// value for each sequence, or is empty if the step's tensors are invalid or must not be read.
void RecordFailedStep(const StepArgs& args, std::span<const int64_t> token_counts,
                      std::span<ClientSequence* const> sequences);

// If a failed append is recorded, tells the server to stop caching the sequence's new tokens.
absl::Status StopCachingAfterFailure(ClientSequence& sequence);
// Calls StopCachingAfterFailure for each sequence whose new tokens differ from those of its failed
// append. The step must have been validated, and must not have been sent yet.
absl::Status StopCachingUnlessRetry(const StepArgs& args, std::span<const int64_t> token_counts,
                                    std::span<ClientSequence* const> sequences);

}  // namespace attnd
