// Divides a step on sharded sequences into requests for individual servers. It makes no calls.
//
// Each token is *owned* by the shard whose range contains its position. An *owner request* sends a
// shard the Q, K and V of the tokens that it owns. A query also attends to the keys of earlier
// shards, so a *cross-shard request* sends each of those shards only Q, with explicit positions.
#pragma once

#include <span>
#include <vector>

#include "client/cpp/cluster/sharded_sequence.h"

namespace attnd {

// One step on one server. "The full step" is the caller's step, before it is divided.
struct ShardRequest {
  struct Entry {
    int64_t full_entry_index;  // The index of the corresponding entry in the full step.
    ClientSequence* shard_sequence;
    StepEntry step_entry;  // What is sent to the server.
    int64_t first_token;   // An index into the full step's tensors.
    // Whether the entry exists only to advance the shard's layer length.
    bool discards_output = false;
  };

  ServerPtr server;
  bool is_owner_request = false;
  int64_t token_count = 0;
  std::vector<Entry> entries;
};

struct StepRoute {
  // Each server's requests must run in order. Its owner request, if it has one, is the first.
  std::vector<std::vector<ShardRequest>> requests_by_server;
  // Whether any query attends to keys in more than one shard.
  bool needs_merge = false;
};

// `sequences` correspond to the step's entries, and must already have shards for all the tokens
// that it appends. Returns INVALID_ARGUMENT if a span or a tree crosses a shard boundary.
absl::StatusOr<StepRoute> RouteStep(const Step& step, const ModelSpec& model,
                                    std::span<ShardedSequence* const> sequences);

}  // namespace attnd
