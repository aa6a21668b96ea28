// Benchmark workloads: the description of one attention step, and its command-line syntax.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "attnd/client.h"

namespace attnd {

// One step of one layer, which a benchmark repeats. docs/reference/workloads.md lists the settings.
struct Workload {
  enum class CallKind : uint8_t {
    kStep,       // Appends K and V to the cache, and computes attention.
    kAppend,     // Only appends K and V.
    kStateless,  // Computes attention over the caller's K and V, with no cache.
  };

  std::string name;
  CallKind call_kind = CallKind::kStep;
  int64_t sequence_count = 1;
  int64_t cached_tokens = 0;         // The length of each sequence before the step.
  int64_t first_cached_tokens = 0;   // If positive, replaces cached_tokens for sequence 0.
  int64_t shared_prefix_tokens = 0;  // The cached tokens that are forked from a common parent.
  int64_t idle_sequence_count = 0;   // Sequences outside the batch, which hold one page each.
  int64_t new_tokens = 1;            // The tokens that the step adds to each sequence.
  // Added to channel 0 of every key, so that a quantized cache calibrates a key transform.
  int64_t key_bias = 0;
  // If set, lengths are spread evenly from 0 to twice cached_tokens and twice new_tokens.
  bool is_ragged = false;
  bool is_tree = false;  // Whether the new tokens form a binary speculation tree.
  // If set, a stateless call passes a causal mask of this type instead of the `causal` flag.
  std::optional<DataType> mask_type;
  // Steps cycle through this many copies of the tensors and sequences. 0 means enough copies to
  // exceed the CPU's caches.
  int64_t copy_count = 0;
  Layer layer = {.q_heads = 32, .kv_heads = 8, .qk_dim = 128};
  DataType kv_type = DataType::kBf16;
  // Setting either of these selects a load test. The rate is the total over all clients; if it is
  // 0, each client sends its next step as soon as the previous one returns.
  int64_t client_count = 0;
  int64_t steps_per_second = 0;

  // Returns the positions of a sequence's new tokens. The range starts at its cached length.
  Range GetQueryPositions(int64_t sequence_index) const;
  // The type of Q, K, V and the output.
  DataType tensor_type() const { return IsFloat(kv_type) ? kv_type : DataType::kBf16; }
};

// Parses a standard workload's name followed by any KEY=VALUE overrides, such as
// "decode-batch,type=f16,sequences=4".
absl::StatusOr<Workload> ParseWorkload(const std::string& spec);

std::span<const Workload> GetStandardWorkloads();

}  // namespace attnd
