// Encodes and decodes Prefill and Decode requests.
#include "common/status.h"
#include "proto/codec/tensor_codec.h"

namespace attnd {
namespace {

void EncodeEntry(const StepEntry& entry, v1::StepEntry& message) {
  message.set_sequence(entry.sequence);
  message.set_position(entry.position);
  message.set_version(entry.version);
  message.set_tokens(entry.tokens);
  message.set_total_tokens(entry.total_tokens);
  const auto& [parents, spans, query_positions, key_offset] = entry.layout;
  message.mutable_parents()->Add(parents.begin(), parents.end());
  Encode(spans, *message.mutable_spans());
  message.mutable_query_positions()->Add(query_positions.begin(), query_positions.end());
  message.set_key_offset(key_offset);
}

StepEntry DecodeEntry(const v1::StepEntry& entry) {
  TokenLayout layout{
      .parents = {entry.parents().begin(), entry.parents().end()},
      .spans = Decode(entry.spans()),
      .query_positions = {entry.query_positions().begin(), entry.query_positions().end()},
      .key_offset = entry.key_offset()};
  const int64_t tokens = entry.has_tokens() ? entry.tokens() : 1;
  return {entry.sequence(),
          entry.position(),
          entry.version(),
          tokens,
          entry.has_total_tokens() ? entry.total_tokens() : tokens,
          std::move(layout)};
}

// Maps one input tensor of a Step to its field in StepRequest.
struct InputField {
  const char* name;
  int number;
  std::optional<TensorView> Step::* view;
  bool (v1::StepRequest::*has)() const;
  const v1::Tensor& (v1::StepRequest::*get)() const;
  v1::Tensor* (v1::StepRequest::*add)();
};

using Request = v1::StepRequest;
constexpr InputField kInputs[] = {
    {"q", Request::kQFieldNumber, &Step::q, &Request::has_q, &Request::q, &Request::mutable_q},
    {"k", Request::kKFieldNumber, &Step::k, &Request::has_k, &Request::k, &Request::mutable_k},
    {"v", Request::kVFieldNumber, &Step::v, &Request::has_v, &Request::v, &Request::mutable_v},
    {"q_rope", Request::kQRopeFieldNumber, &Step::q_rope, &Request::has_q_rope, &Request::q_rope,
     &Request::mutable_q_rope},
    {"k_rope", Request::kKRopeFieldNumber, &Step::k_rope, &Request::has_k_rope, &Request::k_rope,
     &Request::mutable_k_rope}};

}  // namespace

void Encode(const Step& step, OutgoingCall& call) {
  v1::StepRequest& request = step.phase == Phase::kPrefill ? *call.request.mutable_prefill()
                                                           : *call.request.mutable_decode();
  request.set_model(step.model);
  request.set_layer(step.layer);
  request.set_request_id(step.request_id);
  for (const StepEntry& entry : step.entries) EncodeEntry(entry, *request.add_entries());
  if (step.pool) Encode(*step.pool, *request.mutable_pool());
  for (const InputField& input : kInputs) {
    const std::optional<TensorView>& view = step.*input.view;
    if (!view) continue;
    AddInput({*view}, /*has_batch_axis=*/false, *(request.*input.add)(), input.number, call);
    call.inputs.back().must_be_copied =
        step.may_publish && input.view != &Step::q && input.view != &Step::q_rope;
  }
  if (step.q) EncodeOutputSpec(step.output, request, call);
  request.mutable_sinks()->Add(step.sinks.begin(), step.sinks.end());
  request.set_omit_sink(step.omit_sink);
}

absl::StatusOr<Step> Decode(const v1::StepRequest& request, Phase phase, ShmRegionView region) {
  if (!request.has_layer()) return InvalidArgumentError("layer is missing");
  if (!request.has_q() &&
      (request.return_lse() || request.out_type() != v1::DATA_TYPE_UNSPECIFIED)) {
    return InvalidArgumentError("q is missing; return_lse and out_type require it");
  }
  Step step{.phase = phase,
            .model = request.model(),
            .layer = request.layer(),
            .request_id = request.request_id(),
            .sinks = {request.sinks().begin(), request.sinks().end()},
            .omit_sink = request.omit_sink()};
  if (request.has_pool()) step.pool = Decode(request.pool());
  step.entries.reserve(request.entries_size());
  for (const v1::StepEntry& entry : request.entries()) {
    if (!entry.has_position())
      return InvalidArgumentError("entries[%d].position is missing", step.entries.size());
    step.entries.push_back(DecodeEntry(entry));
  }
  for (const InputField& input : kInputs) {
    if (!(request.*input.has)()) continue;
    ATTND_ASSIGN_OR_RETURN(
        const BatchedTensorView values,
        Decode((request.*input.get)(), input.name, {"tokens", "heads", "dim"}, region));
    step.*input.view = values.first;
  }
  return step;
}

absl::StatusOr<StepOutput> AllocateOutput(const v1::StepRequest& request, Shape shape,
                                          v1::StepResponse& response, Payload& payload) {
  return AllocateOutput(OutputSpec::FromRequest(request, shape), response, payload);
}

}  // namespace attnd
