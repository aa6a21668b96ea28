// Encodes and decodes the stateless Attention call.
#include "common/status.h"
#include "proto/codec/tensor_codec.h"

namespace attnd {
namespace {

// On the wire a mask is [batch, heads, queries, keys], as in PyTorch, but a view has tokens first.
BatchedTensorView SwapTokensAndHeads(BatchedTensorView batch) {
  std::swap(batch.first.shape.tokens, batch.first.shape.heads);
  std::swap(batch.first.token_stride, batch.first.head_stride);
  return batch;
}

absl::StatusOr<BatchedTensorView> DecodeBatch(bool is_present, const v1::Tensor& tensor,
                                              const char* name, ShmRegionView region) {
  if (!is_present) return InvalidArgumentError("%s is missing", name);
  return Decode(tensor, name, {"batch", "tokens", "heads", "dim"}, region);
}

}  // namespace

void Encode(const AttentionArgs& args, OutgoingCall& call) {
  using Request = v1::AttentionRequest;
  Request& request = *call.request.mutable_attention();
  AddInput(args.q, /*has_batch_axis=*/true, *request.mutable_q(), Request::kQFieldNumber, call);
  AddInput(args.k, /*has_batch_axis=*/true, *request.mutable_k(), Request::kKFieldNumber, call);
  AddInput(args.v, /*has_batch_axis=*/true, *request.mutable_v(), Request::kVFieldNumber, call);
  if (args.mask)
    AddInput(SwapTokensAndHeads(*args.mask), /*has_batch_axis=*/true, *request.mutable_mask(),
             Request::kMaskFieldNumber, call);
  request.set_causal(args.causal);
  request.set_window_left(args.window_left);
  request.set_window_right(args.window_right);
  request.mutable_q_lengths()->Add(args.q_lengths.begin(), args.q_lengths.end());
  request.mutable_kv_lengths()->Add(args.kv_lengths.begin(), args.kv_lengths.end());
  if (args.scale) request.set_scale(*args.scale);
  if (args.softcap) request.set_softcap(*args.softcap);
  request.mutable_alibi_slopes()->Add(args.alibi_slopes.begin(), args.alibi_slopes.end());
  request.mutable_sinks()->Add(args.sinks.begin(), args.sinks.end());
  EncodeOutputSpec(args.output, request, call);
}

absl::StatusOr<AttentionArgs> Decode(const v1::AttentionRequest& request, ShmRegionView region) {
  AttentionArgs args{.causal = request.causal(),
                     .q_lengths = {request.q_lengths().begin(), request.q_lengths().end()},
                     .kv_lengths = {request.kv_lengths().begin(), request.kv_lengths().end()},
                     .alibi_slopes = {request.alibi_slopes().begin(), request.alibi_slopes().end()},
                     .sinks = {request.sinks().begin(), request.sinks().end()}};
  ATTND_ASSIGN_OR_RETURN(args.q, DecodeBatch(request.has_q(), request.q(), "q", region));
  ATTND_ASSIGN_OR_RETURN(args.k, DecodeBatch(request.has_k(), request.k(), "k", region));
  ATTND_ASSIGN_OR_RETURN(args.v, DecodeBatch(request.has_v(), request.v(), "v", region));
  if (request.has_mask()) {
    const auto mask = Decode(request.mask(), "mask", {"batch", "heads", "queries", "keys"}, region);
    ATTND_RETURN_IF_ERROR(mask.status());
    args.mask = SwapTokensAndHeads(*mask);
  }
  if (request.has_window_left()) args.window_left = request.window_left();
  if (request.has_window_right()) args.window_right = request.window_right();
  if (request.has_scale()) args.scale = request.scale();
  if (request.has_softcap()) args.softcap = request.softcap();
  return args;
}

absl::StatusOr<StepOutput> AllocateOutput(const v1::AttentionRequest& request, Shape shape,
                                          v1::StepResponse& response, Payload& payload) {
  return AllocateOutput(OutputSpec::FromRequest(request, shape), response, payload);
}

}  // namespace attnd
