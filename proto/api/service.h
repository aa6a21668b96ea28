// The interface that the engine, a connection to a server, and a cluster of servers all implement.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/api/limits.h"
#include "proto/api/requests.h"
#include "proto/api/steps.h"

namespace attnd {

// A call either takes effect as a whole or changes nothing. Thread-safe.
class Service {
 public:
  virtual ~Service() = default;

  virtual absl::StatusOr<ServerInfo> GetInfo() = 0;
  virtual absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) = 0;
  virtual absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) = 0;
  // Returns the number of tokens that were matched, pinned or unpinned.
  virtual absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall& call) = 0;
  // Returns the serialized KV for an export, and an empty string for an import.
  virtual absl::StatusOr<std::string> TransferKv(const KvTransferCall& call) = 0;
  virtual absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& call) = 0;

  // Runs steps in order. A step after a failed one may have run, unless the two share a sequence
  // or a block pool.
  virtual StepsResult RunSteps(std::span<const Step> steps) = 0;

  // Computes attention over the tensors in `args`, with no model and no cache.
  virtual absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) = 0;
};

}  // namespace attnd
