// The requests and replies of attnd/v1/attnd.proto that carry tensors, as structs that need no
// Protobuf. That file documents each field. The tensors are views of the caller's memory.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/range.h"
#include "kernels/core/tensor.h"
#include "proto/api/block_pools.h"

namespace attnd {

enum class Phase : uint8_t { kPrefill, kDecode, kStateless };

// An entry's attention pattern. The default is causal attention over consecutive positions.
struct TokenLayout {
  std::vector<int64_t> parents;
  std::vector<Range> spans;
  std::vector<int64_t> query_positions;
  int64_t key_offset = 0;

  bool is_default() const {
    return parents.empty() && spans.empty() && query_positions.empty() && key_offset == 0;
  }
};

// One sequence's part of a step.
struct StepEntry {
  std::string sequence;
  int64_t position = 0;
  uint64_t version = 0;
  int64_t tokens = 0;
  int64_t total_tokens = 0;
  TokenLayout layout;
};

// The buffers that receive the results of a step that has Q.
struct StepOutput {
  MutableTensorView out;
  float* lse = nullptr;  // [tokens, q_heads], or null if the LSE is not requested.

  int64_t lse_bytes() const { return lse == nullptr ? 0 : out.shape.tokens * out.shape.heads * 4; }
  StepOutput SliceTokens(int64_t first, int64_t count) const {
    return {out.Tokens(first, count), lse == nullptr ? nullptr : lse + first * out.shape.heads};
  }
};

// One layer's attention for a ragged batch of sequences, or of the rows of a block pool's plan.
struct Step {
  Phase phase = Phase::kDecode;
  std::string model;
  int64_t layer = 0;
  std::string request_id;
  std::vector<StepEntry> entries;
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  StepOutput output;
  std::optional<TensorView> q_rope;
  std::optional<TensorView> k_rope;
  std::vector<float> sinks;
  bool omit_sink = false;
  // Whether K and V can enter the prefix cache. The server must then not read them in the caller's
  // memory, which may be overwritten after a timeout while the step is still waiting.
  bool may_publish = false;
  std::optional<PoolStep> pool;  // If this is set, `entries` is empty.

  // Returns the number of tokens in Q, or else in K.
  int64_t CountTensorTokens() const {
    if (q) return q->shape.tokens;
    return k ? k->shape.tokens : 0;
  }
  // Returns a step with a range of the tokens of each tensor, and with no entries and no pool.
  Step SliceTensors(int64_t first_token, int64_t token_count) const {
    Step chunk{.phase = phase,
               .model = model,
               .layer = layer,
               .request_id = request_id,
               .sinks = sinks,
               .omit_sink = omit_sink,
               .may_publish = may_publish};
    for (const auto input : {&Step::q, &Step::k, &Step::v, &Step::q_rope, &Step::k_rope}) {
      if (const std::optional<TensorView>& tensor = this->*input)
        chunk.*input = tensor->Tokens(first_token, token_count);
    }
    if (q) chunk.output = output.SliceTokens(first_token, token_count);
    return chunk;
  }

  // Returns the total size of the input and output tensors.
  int64_t tensor_bytes() const {
    int64_t bytes = q ? output.out.bytes() : 0;
    for (const auto* input : {&q, &k, &v, &q_rope, &k_rope})
      bytes += *input ? (*input)->bytes() : 0;
    return bytes;
  }
};

// The arguments of the stateless call.
struct AttentionArgs {
  BatchedTensorView q;
  BatchedTensorView k;
  BatchedTensorView v;
  StepOutput output;  // [batch × queries, q_heads, v_dim]
  bool causal = false;
  int64_t window_left = -1;
  int64_t window_right = -1;
  std::optional<BatchedTensorView> mask;  // Each batch entry is [queries or 1, q_heads or 1, keys].
  std::vector<int64_t> q_lengths;
  std::vector<int64_t> kv_lengths;
  std::optional<float> scale;
  std::optional<float> softcap;
  std::vector<float> alibi_slopes;
  std::vector<float> sinks;

  int64_t input_bytes() const {
    return q.bytes() + k.bytes() + v.bytes() + (mask ? mask->bytes() : 0);
  }
  Shape output_shape() const {
    return {q.batch_size * q.first.shape.tokens, q.first.shape.heads, v.first.shape.dim};
  }
};

struct StepTimes {
  std::chrono::nanoseconds queue{0};
  std::chrono::nanoseconds kernel{0};
};

struct StepsResult {
  absl::Status status;        // The error of the first step that failed.
  int64_t success_count = 0;  // The number of steps before that one.
  StepTimes times;            // The sum over the steps that succeeded.

  void AddSuccess(const StepTimes& step) {
    ++success_count;
    times.queue += step.queue;
    times.kernel += step.kernel;
  }
};

}  // namespace attnd
