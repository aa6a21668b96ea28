#include "proto/api/step_validation.h"

#include "common/status.h"

namespace attnd {
namespace {

absl::Status CheckTree(const StepEntry& entry) {
  const std::vector<int64_t>& parents = entry.layout.parents;
  ATTND_RETURN_IF_ERROR(CheckRange("parents' count", std::ssize(parents), 0, kMaxTreeNodes));
  if (std::ssize(parents) != entry.tokens || entry.total_tokens != entry.tokens) {
    return InvalidArgumentError(
        "parents has %d values; expected one for each of %d tokens, all in this step",
        parents.size(), entry.total_tokens);
  }
  for (int64_t node = 0; node < entry.tokens; ++node) {
    if (parents[node] >= -1 && parents[node] < node) continue;
    return InvalidArgumentError("parents[%d] is %d; expected -1 or an earlier node", node,
                                parents[node]);
  }
  return absl::OkStatus();
}

absl::Status CheckLayout(const StepEntry& entry, bool appends_kv) {
  const auto& [parents, spans, query_positions, key_offset] = entry.layout;
  const int64_t end = entry.position + (appends_kv ? entry.total_tokens : 0);
  ATTND_RETURN_IF_ERROR(CheckRange("key_offset", key_offset, 0, kMaxSequenceTokens - end));
  if (int{!parents.empty()} + int{!spans.empty()} + int{!query_positions.empty()} > 1) {
    return InvalidArgumentError(
        "parents, spans and query_positions exclude each other; expected at most one");
  }
  if (!parents.empty()) return CheckTree(entry);
  for (size_t i = 0; i < spans.size(); ++i) {
    const int64_t earliest = i == 0 ? 0 : spans[i - 1].end;
    if (earliest <= spans[i].begin && spans[i].begin <= spans[i].end &&
        spans[i].end <= entry.tokens)
      continue;
    return InvalidArgumentError("spans[%d] is %d to %d; expected a range within %d to %d", i,
                                spans[i].begin, spans[i].end, earliest, entry.tokens);
  }
  if (query_positions.empty()) return absl::OkStatus();
  if (appends_kv)
    return InvalidArgumentError("query_positions is given with k; expected it with q alone");
  if (std::ssize(query_positions) != entry.tokens) {
    return InvalidArgumentError("query_positions has %d values; expected one for each of %d tokens",
                                query_positions.size(), entry.tokens);
  }
  for (const int64_t position : query_positions) {
    ATTND_RETURN_IF_ERROR(CheckRange("a query position", position, 0, kMaxSequenceTokens - 1));
  }
  return absl::OkStatus();
}

absl::Status CheckEntry(const StepEntry& entry, bool appends_kv) {
  if (entry.version == 0) return InvalidArgumentError("version is missing; a new sequence's is 1");
  ATTND_RETURN_IF_ERROR(CheckRange("position", entry.position, 0, kMaxSequenceTokens));
  const int64_t max_token_count = kMaxSequenceTokens - entry.position;
  ATTND_RETURN_IF_ERROR(CheckRange("tokens", entry.tokens, 0, max_token_count));
  ATTND_RETURN_IF_ERROR(
      CheckRange("total_tokens", entry.total_tokens, entry.tokens, max_token_count));
  return entry.layout.is_default() ? absl::OkStatus() : CheckLayout(entry, appends_kv);
}

// Returns the entries' total number of tokens.
absl::StatusOr<int64_t> CheckEntries(const Step& step) {
  ATTND_RETURN_IF_ERROR(
      CheckRange("the number of entries", std::ssize(step.entries), 1, kMaxStepEntries));
  int64_t token_count = 0;
  for (size_t i = 0; i < step.entries.size(); ++i) {
    ATTND_RETURN_IF_ERROR(
        PrefixErrorPath("entries", i, CheckEntry(step.entries[i], step.k.has_value())));
    token_count += step.entries[i].tokens;
  }
  return token_count;
}

// Returns the number of tokens in the step's tensors, which the engine compares with the plan.
absl::StatusOr<int64_t> CheckPoolFields(const Step& step, const PoolStep& pool) {
  if (!step.entries.empty())
    return InvalidArgumentError("entries and pool are both given; expected one of them");
  if (pool.plan_id == 0) return InvalidArgumentError("pool.plan_id is 0; expected a nonzero id");
  ATTND_RETURN_IF_ERROR(
      CheckRange("pool.first_token", pool.first_token.value_or(0), 0, kMaxSequenceTokens));
  ATTND_RETURN_IF_ERROR(
      CheckRange("the number of tokens", step.CountTensorTokens(), 0, kMaxSequenceTokens));
  return step.CountTensorTokens();
}

// Checks that the step has the tensors and sinks that its layer requires, and no others.
absl::Status CheckRequiredInputs(const Step& step, const Layer& layer) {
  if (layer.kv_from_layer && (step.k || step.v)) {
    return InvalidArgumentError(
        "k or v is given; the layer reads layer %d's cache; expected q alone",
        *layer.kv_from_layer);
  }
  if (layer.v_from_k && step.v)
    return InvalidArgumentError("v is given; the layer has v_from_k; expected none");
  if (!layer.v_from_k && step.k.has_value() != step.v.has_value()) {
    return InvalidArgumentError("%s is missing; expected k and v together", step.k ? "v" : "k");
  }
  if (!step.q && !step.k)
    return InvalidArgumentError("q, k and v are missing; expected q, or k and v, or all three");
  if (step.q_rope && !step.q) return InvalidArgumentError("q is missing; q_rope needs it");
  if (step.k_rope && !step.k) return InvalidArgumentError("k is missing; k_rope needs it");
  if (!layer.sinks_per_step && !step.sinks.empty()) {
    return InvalidArgumentError("sinks is given; expected it only for a layer with sinks_per_step");
  }
  if (layer.sinks_per_step && step.q && step.sinks.empty() && !step.omit_sink) {
    return InvalidArgumentError("sinks is missing; the layer has sinks_per_step");
  }
  return CheckPerHeadValues("sinks", step.sinks, layer.q_heads);
}

// Checks Q or K. If `rope` is set, it holds the last values of each head, and `tensor` the rest.
absl::Status CheckSplitTensor(const char* name, const TensorView& tensor, const char* rope_name,
                              const std::optional<TensorView>& rope, Shape expected_shape) {
  if (!rope) return CheckTensor(name, tensor, expected_shape);
  if (rope->type != tensor.type) {
    return InvalidArgumentError("%s has type %s; expected %s's, %s", rope_name,
                                GetTypeName(rope->type), name, GetTypeName(tensor.type));
  }
  const int64_t dim = rope->shape.dim;
  ATTND_RETURN_IF_ERROR(
      CheckRange(absl::StrCat(rope_name, "'s head size"), dim, 1, expected_shape.dim - 1));
  ATTND_RETURN_IF_ERROR(
      CheckTensor(rope_name, *rope, {expected_shape.tokens, expected_shape.heads, dim}));
  return CheckTensor(name, tensor,
                     {expected_shape.tokens, expected_shape.heads, expected_shape.dim - dim});
}

}  // namespace

Range GetSlotRange(const Step& step, const StepEntry& entry, const Layer& layer) {
  const int64_t first =
      entry.position - (AdvancesLayerLength(step, entry, layer) ? 0 : entry.total_tokens);
  return {first, first + entry.tokens};
}

bool AdvancesLayerLength(const Step& step, const StepEntry& entry, const Layer& layer) {
  return step.k || (layer.kv_from_layer && entry.layout.query_positions.empty());
}

absl::Status CheckTensor(const char* name, const TensorView& tensor, Shape expected_shape) {
  if (!IsFloat(tensor.type)) return CheckFloatType(absl::StrCat(name, "'s type"), tensor.type);
  if (tensor.shape != expected_shape) {
    return InvalidArgumentError("%s has shape %s; expected %s, as [tokens, heads, dim]", name,
                                tensor.shape.ToString(), expected_shape.ToString());
  }
  if (tensor.memory != Memory::kHost)
    return InvalidArgumentError("%s is on a device; expected host memory", name);
  if (tensor.data == nullptr && expected_shape.size() > 0)
    return InvalidArgumentError("%s has no data", name);
  return absl::OkStatus();
}

absl::Status CheckLayerIndex(int64_t layer_index, size_t layer_count) {
  return CheckRange("layer", layer_index, 0, static_cast<int64_t>(layer_count) - 1);
}

absl::StatusOr<Shape> CheckStepShapes(const Step& step, const Layer& layer) {
  ATTND_RETURN_IF_ERROR(CheckRequiredInputs(step, layer));
  ATTND_ASSIGN_OR_RETURN(const int64_t tokens,
                         step.pool ? CheckPoolFields(step, *step.pool) : CheckEntries(step));
  const int64_t v_dim = layer.v_dim.value_or(layer.qk_dim);
  if (step.q) {
    ATTND_RETURN_IF_ERROR(CheckSplitTensor("q", *step.q, "q_rope", step.q_rope,
                                           {tokens, layer.q_heads, layer.qk_dim}));
  }
  if (step.k) {
    ATTND_RETURN_IF_ERROR(CheckSplitTensor("k", *step.k, "k_rope", step.k_rope,
                                           {tokens, layer.kv_heads, layer.qk_dim}));
  }
  if (step.v) ATTND_RETURN_IF_ERROR(CheckTensor("v", *step.v, {tokens, layer.kv_heads, v_dim}));
  return Shape{tokens, layer.q_heads, v_dim};
}

bool CheckEntryPosition(const Step& step, int64_t entry_index, SequencePosition actual,
                        bool allows_any_position, EntryErrorList& errors) {
  const StepEntry& entry = step.entries[entry_index];
  if (entry.version == actual.version && (allows_any_position || entry.position == actual.length))
    return true;
  errors.Add(
      {entry_index, Reason::kWrongPosition, actual.length, actual.version},
      absl::StrFormat("position is %d at version %d; layer %d holds %d tokens at version %d",
                      entry.position, entry.version, step.layer, actual.length, actual.version));
  return false;
}

}  // namespace attnd
