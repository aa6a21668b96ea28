// Validates the arguments of the stateless Attention call.
#include "common/status.h"
#include "proto/api/step_validation.h"

namespace attnd {
namespace {

absl::Status CheckBroadcast(const char* field, int64_t size, int64_t full_size) {
  if (size == 1 || size == full_size) return absl::OkStatus();
  return InvalidArgumentError("%s is %d; expected 1 or %d", field, size, full_size);
}

absl::Status CheckLengths(const char* field, const std::vector<int64_t>& lengths,
                          int64_t batch_size, int64_t max_length) {
  if (!lengths.empty() && std::ssize(lengths) != batch_size) {
    return InvalidArgumentError("%s has %d values; expected one for each of %d rows", field,
                                lengths.size(), batch_size);
  }
  for (size_t row = 0; row < lengths.size(); ++row) {
    if (lengths[row] >= 0 && lengths[row] <= max_length) continue;
    return InvalidArgumentError("%s[%d] is %d; expected 0 to %d", field, row, lengths[row],
                                max_length);
  }
  return absl::OkStatus();
}

absl::Status CheckMask(const BatchedTensorView& mask, const BatchedTensorView& q, int64_t keys) {
  const TensorView& row = mask.first;
  if (row.type != DataType::kBool && !IsFloat(row.type)) {
    return InvalidArgumentError("mask's type is %s; expected bool, f32, f16 or bf16",
                                GetTypeName(row.type));
  }
  ATTND_RETURN_IF_ERROR(CheckBroadcast("mask's batch", mask.batch_size, q.batch_size));
  ATTND_RETURN_IF_ERROR(
      CheckBroadcast("mask's count of heads", row.shape.heads, q.first.shape.heads));
  ATTND_RETURN_IF_ERROR(
      CheckBroadcast("mask's count of queries", row.shape.tokens, q.first.shape.tokens));
  if (row.shape.dim != keys)
    return InvalidArgumentError("mask has %d keys; expected %d", row.shape.dim, keys);
  if (row.memory != Memory::kHost || (row.data == nullptr && mask.bytes() > 0)) {
    return InvalidArgumentError("mask has no data in host memory");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LayerSpec> CheckAttentionShapes(const AttentionArgs& args) {
  const Shape q = args.q.first.shape;
  const Shape k = args.k.first.shape;
  const int64_t batch_size = args.q.batch_size;
  const int64_t v_dim = args.v.first.shape.dim;
  ATTND_RETURN_IF_ERROR(CheckRange("q's batch", batch_size, 0, kMaxStepEntries));
  ATTND_RETURN_IF_ERROR(CheckRange("q's count of tokens", q.tokens, 0, kMaxCustomPatternQueries));
  ATTND_RETURN_IF_ERROR(CheckRange("k's count of tokens", k.tokens, 0, kMaxSequenceTokens));
  ATTND_RETURN_IF_ERROR(CheckBroadcast("k's batch", args.k.batch_size, batch_size));
  ATTND_RETURN_IF_ERROR(CheckBroadcast("v's batch", args.v.batch_size, batch_size));
  ATTND_RETURN_IF_ERROR(CheckFloatType("k's type", args.k.first.type));
  ATTND_RETURN_IF_ERROR(CheckFloatType("v's type", args.v.first.type));
  ATTND_ASSIGN_OR_RETURN(LayerSpec layer, LayerSpec::Resolve({.q_heads = q.heads,
                                                              .kv_heads = k.heads,
                                                              .qk_dim = q.dim,
                                                              .v_dim = v_dim,
                                                              .scale = args.scale,
                                                              .softcap = args.softcap,
                                                              .alibi_slopes = args.alibi_slopes,
                                                              .sinks = args.sinks,
                                                              .v_type = args.v.first.type},
                                                             args.k.first.type));
  ATTND_RETURN_IF_ERROR(CheckRange("q's batch × tokens × heads", batch_size * q.tokens * q.heads, 0,
                                   kMaxCustomPatternQueries));
  if (batch_size > 0) {
    ATTND_RETURN_IF_ERROR(CheckTensor("a row of q", args.q.first, q));
    ATTND_RETURN_IF_ERROR(CheckTensor("a row of k", args.k.first, {k.tokens, k.heads, q.dim}));
    ATTND_RETURN_IF_ERROR(CheckTensor("a row of v", args.v.first, {k.tokens, k.heads, v_dim}));
  }
  ATTND_RETURN_IF_ERROR(CheckRange("window_left", args.window_left, -1, kMaxSequenceTokens));
  ATTND_RETURN_IF_ERROR(CheckRange("window_right", args.window_right, -1, kMaxSequenceTokens));
  ATTND_RETURN_IF_ERROR(CheckLengths("q_lengths", args.q_lengths, batch_size, q.tokens));
  ATTND_RETURN_IF_ERROR(CheckLengths("kv_lengths", args.kv_lengths, batch_size, k.tokens));
  if (args.mask) ATTND_RETURN_IF_ERROR(CheckMask(*args.mask, args.q, k.tokens));
  return layer;
}

}  // namespace attnd
