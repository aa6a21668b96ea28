// Runs one step on sharded sequences: it sends the shard requests, merges their results, and rolls
// back after a failure.
#pragma once

#include <span>

#include "client/cpp/cluster/sharded_sequence.h"

namespace attnd {

// The step is atomic across all the servers that it uses. It must be valid and must not be a
// request chunk. `sequences` correspond to its entries, and the caller must hold their lock.
absl::StatusOr<StepTimes> RunShardedStep(const Step& step,
                                         std::span<ShardedSequence* const> sequences,
                                         ServerSet& servers);

}  // namespace attnd
