// Converts between attnd.v1 messages and the structs of proto/api. Decoding checks only for errors
// that the structs cannot represent: missing fields, unknown types, and shapes that do not match
// the number of bytes.
#pragma once

#include <memory>
#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "attnd/v1/attnd.pb.h"
#include "proto/api/service.h"

namespace attnd {

inline constexpr char kServicePath[] = "/attnd.v1.AttentionService/";
inline constexpr char kErrorTrailer[] = "attnd-error-bin";
// The gRPC method of each prefix operation, in the order of the enum's values.
inline constexpr std::pair<PrefixCall::Operation, const char*> kPrefixMethods[] = {
    {PrefixCall::Operation::kMatch, "MatchPrefix"},
    {PrefixCall::Operation::kPin, "PinPrefix"},
    {PrefixCall::Operation::kUnpin, "UnpinPrefix"}};
// The field numbers that lead from a StreamResponse to the values of its output tensor.
inline constexpr int kOutputPath[] = {v1::StreamResponse::kStepFieldNumber,
                                      v1::StepResponse::kOutFieldNumber,
                                      v1::Tensor::kDataFieldNumber};

// Allocates a call's messages from an inline buffer first, which saves a small call about 1 µs.
class CallArena {
 public:
  CallArena() : arena_(block_, sizeof block_) {}

  template <class Message>
  Message& CreateMessage() {
    return *google::protobuf::Arena::CreateMessage<Message>(&arena_);
  }

 private:
  alignas(8) char block_[4096];
  google::protobuf::Arena arena_;
};

// Fails for an unspecified or unknown type. `field` is the name to use in the error.
absl::StatusOr<DataType> Decode(v1::DataType type, absl::string_view field);

void Encode(const absl::Status& status, v1::Error& message);
absl::Status Decode(const v1::Error& error);

void Encode(const ServerInfo& info, v1::GetInfoResponse& message);
ServerInfo Decode(const v1::GetInfoResponse& response);

void Encode(const ModelSpec& spec, v1::Model& message);
absl::StatusOr<ModelSpec> Decode(const v1::Model& model);
absl::StatusOr<ModelCall> Decode(const v1::CreateModelsRequest& request);
absl::StatusOr<ModelCall> Decode(const v1::GetModelsRequest& request);
absl::StatusOr<ModelCall> Decode(const v1::DeleteModelsRequest& request);
void Encode(const std::vector<ModelInfo>& models, v1::ModelsResponse& message);
absl::StatusOr<std::vector<ModelInfo>> Decode(const v1::ModelsResponse& response);

using Spans = google::protobuf::RepeatedPtrField<v1::Span>;
void Encode(const std::vector<Range>& spans, Spans& message);
std::vector<Range> Decode(const Spans& spans);
void Encode(const Prefix& prefix, v1::Prefix& message);
Prefix Decode(const v1::Prefix& prefix);
void Encode(const SequenceCall& call, v1::StreamRequest& message);
absl::StatusOr<SequenceCall> DecodeSequenceCall(const v1::StreamRequest& request);
void Encode(const std::vector<SequenceInfo>& sequences, v1::SequencesResponse& message);
std::vector<SequenceInfo> Decode(const v1::SequencesResponse& response);

void Encode(const BlockPoolCall& call, v1::StreamRequest& message);
GetMaxBlockCountCall Decode(const v1::BlockPoolLayout& request);
ReserveBlockPoolCall Decode(const v1::ReserveBlockPoolRequest& request);
CopySlotsCall Decode(const v1::CopySlotsRequest& request);
// Returns nullopt if `request` holds another kind of call.
std::optional<BlockPoolCall> DecodeBlockPoolCall(const v1::StreamRequest& request);
void Encode(const BlockPoolInfo& info, v1::BlockPoolResponse& message);
BlockPoolInfo Decode(const v1::BlockPoolResponse& response);
void Encode(const PoolStep& step, v1::PoolStep& message);
PoolStep Decode(const v1::PoolStep& step);

// Sets the fields that an ExportTokensRequest and an ImportTokensRequest have in common.
template <class Request>
void EncodeKvLocation(const KvTransferCall& call, Request& message) {
  message.set_model(call.model);
  message.set_sequence(call.sequence);
  message.set_version(call.version);
  message.set_layer(call.layer);
  message.set_position(call.position);
}
KvTransferCall Decode(const v1::ExportTokensRequest& request);
// The result's `records` points into `request`, which must outlive it.
KvTransferCall Decode(const v1::ImportTokensRequest& request);

// A request that a client is about to send. The message has each tensor's type and shape, and the
// transport adds the values.
struct OutgoingCall {
  struct Input {
    BatchedTensorView values;
    v1::Tensor* message;          // The tensor's message inside `request`.
    int field_number;             // The tensor's field number in the call's message.
    bool must_be_copied = false;  // Whether to copy values that are already in shared memory.
  };

  v1::StreamRequest& request;
  absl::InlinedVector<Input, 5> inputs;
  StepOutput output;  // Empty if the call has no output.
};

void Encode(const Step& step, OutgoingCall& call);
void Encode(const AttentionArgs& args, OutgoingCall& call);
// Copies `values` contiguously to `destination`, which must hold values.bytes().
void PackTensor(const BatchedTensorView& values, std::byte* destination);

// A client's shared-memory region. It is empty for a call that arrived over gRPC.
using ShmRegionView = std::span<std::byte>;

// The result's tensors point into `request` or `region`. Its output is unset; see AllocateOutput.
absl::StatusOr<Step> Decode(const v1::StepRequest& request, Phase phase, ShmRegionView region);
absl::StatusOr<AttentionArgs> Decode(const v1::AttentionRequest& request, ShmRegionView region);

// The server's storage for the tensors of one call that are outside its messages.
struct Payload {
  ShmRegionView region;
  const v1::Place* out_place = nullptr;
  const v1::Place* lse_place = nullptr;
  // Over gRPC, this holds the values of the reply's `out`, which the transport sends in place.
  std::unique_ptr<std::byte[]> out;
  int64_t out_bytes = 0;
};

// Allocates an output of `shape` with the requested type, or locates it in payload.region. The
// request must have been decoded successfully, and must have Q.
absl::StatusOr<StepOutput> AllocateOutput(const v1::StepRequest& request, Shape shape,
                                          v1::StepResponse& response, Payload& payload);
absl::StatusOr<StepOutput> AllocateOutput(const v1::AttentionRequest& request, Shape shape,
                                          v1::StepResponse& response, Payload& payload);

}  // namespace attnd
