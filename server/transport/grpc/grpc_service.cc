#include "server/transport/grpc/grpc_service.h"

#include "common/status.h"
#include "proto/codec/grpc_bytes.h"
#include "proto/codec/request_parser.h"

namespace attnd {

using google::protobuf::Message;
using grpc::ByteBuffer;

absl::Status ParseGrpcRequest(ByteBuffer& bytes, Message& request, const CallContext& context) {
  absl::Status status;
  {
    // ParseRequest reads the bytes twice: to validate and measure them, and then to parse them.
    // Copying a ByteBuffer shares its slices.
    ByteBuffer bytes_copy = bytes;
    grpc::ProtoBufferReader validation_reader(&bytes);
    grpc::ProtoBufferReader parse_reader(&bytes_copy);
    status = ParseRequest(validation_reader, parse_reader, request,
                          [&](int64_t size) { return context.ReserveMemory(size); });
  }
  bytes.Clear();
  return status;
}

ByteBuffer SerializeGrpcReply(const Message& response, Payload& payload, FieldPath output_path) {
  if (payload.out_bytes == 0) return SerializeToBuffer(response);
  const grpc::Slice slices[] = {
      {response.SerializeAsString() + EncodeFieldHeaders(output_path, payload.out_bytes)},
      {payload.out.release(), static_cast<size_t>(payload.out_bytes),
       [](void* values) { delete[] static_cast<std::byte*>(values); }}};
  return {slices, std::size(slices)};
}

const GrpcService::Method* GrpcService::FindMethod(const std::string& path) const {
  const auto entry = methods_by_path_.find(path);
  return entry == methods_by_path_.end() ? nullptr : &entry->second;
}

void GrpcService::AddMethod(const char* name, UnaryHandler handler) {
  methods_by_path_[absl::StrCat(kServicePath, name)] = {name, std::move(handler)};
}

template <class Request, class Response, class Handler>
void GrpcService::AddUnaryMethod(const char* name, Handler handler) {
  AddMethod(name, [handler](ByteBuffer& bytes, UnaryCall& call) -> absl::StatusOr<ByteBuffer> {
    Request request;
    Response response;
    ATTND_RETURN_IF_ERROR(ParseGrpcRequest(bytes, request, call.context));
    ATTND_RETURN_IF_ERROR(handler(request, call, response));
    // kOutputPath starts at StreamResponse, one level above a unary call's response.
    return SerializeGrpcReply(response, call.payload, FieldPath(kOutputPath).subspan(1));
  });
}

template <class Request>
void GrpcService::AddModelMethod(const char* name) {
  AddUnaryMethod<Request, v1::ModelsResponse>(
      name, [this](auto& request, auto& call, auto& response) {
        return handlers_.RunModelCall(Decode(request), call.context, response);
      });
}

template <class Request>
void GrpcService::AddSequenceMethod(const char* name,
                                    Request* (v1::StreamRequest::*mutable_field)()) {
  AddUnaryMethod<Request, v1::SequencesResponse>(
      name, [this, mutable_field](auto& request, auto& call, auto& response) {
        v1::StreamRequest stream_request;
        (stream_request.*mutable_field)()->Swap(&request);
        return handlers_.RunSequenceCall(stream_request, call.context, response);
      });
}

void GrpcService::AddStepMethod(const char* name, Phase phase) {
  AddUnaryMethod<v1::StepRequest, v1::StepResponse>(
      name, [this, phase](auto& request, auto& call, auto& response) {
        return handlers_.RunStep(request, phase, call.context, call.receive_time, response,
                                 call.payload);
      });
}

GrpcService::GrpcService(Handlers& handlers, RequestMemoryBudget& memory_budget,
                         const AuthTokenFile* auth_tokens, ShmServer* shm_server)
    : handlers_(handlers), memory_budget_(memory_budget), auth_tokens_(auth_tokens) {
  AddUnaryMethod<v1::GetInfoRequest, v1::GetInfoResponse>(
      "GetInfo", [this](auto&, auto&, auto& response) { return handlers_.GetInfo(response); });
  AddUnaryMethod<v1::GetMetricsRequest, v1::GetMetricsResponse>(
      "GetMetrics",
      [this](auto&, auto&, auto& response) { return handlers_.GetMetrics(response); });
  AddUnaryMethod<v1::ListSequencesRequest, v1::ListSequencesResponse>(
      "ListSequences", [this](auto& request, auto& call, auto& response) {
        return handlers_.ListSequences(request, call.context, response);
      });
  AddUnaryMethod<v1::RemoveSequencesRequest, v1::SequencesResponse>(
      "RemoveSequences", [this](auto& request, auto& call, auto&) {
        return handlers_.RemoveSequences(request, call.context);
      });
  AddUnaryMethod<v1::OpenChannelRequest, v1::OpenChannelResponse>(
      "OpenChannel", [shm_server](auto&, auto& call, auto& response) {
        // If shared memory is off, the response is empty. An error would be counted in the metrics.
        if (shm_server != nullptr) shm_server->OfferChannel(call.authenticator, response);
        return absl::OkStatus();
      });
  AddModelMethod<v1::CreateModelsRequest>("CreateModels");
  AddModelMethod<v1::GetModelsRequest>("GetModels");
  AddModelMethod<v1::DeleteModelsRequest>("DeleteModels");
  AddSequenceMethod("OpenSequences", &v1::StreamRequest::mutable_open);
  AddSequenceMethod("ForkSequences", &v1::StreamRequest::mutable_fork);
  AddSequenceMethod("TruncateSequences", &v1::StreamRequest::mutable_truncate);
  AddSequenceMethod("ReserveTokens", &v1::StreamRequest::mutable_reserve);
  AddSequenceMethod("GetSequences", &v1::StreamRequest::mutable_get);
  AddSequenceMethod("RenewSequences", &v1::StreamRequest::mutable_renew);
  AddSequenceMethod("ReleaseSequences", &v1::StreamRequest::mutable_release);
  AddSequenceMethod("ExtendTokens", &v1::StreamRequest::mutable_extend);
  AddSequenceMethod("OutlineSequence", &v1::StreamRequest::mutable_outline);
  const auto run_kv_transfer = [this](auto& request, auto& call, auto& response) {
    return handlers_.RunKvTransfer(Decode(request), call.context, response);
  };
  AddUnaryMethod<v1::ExportTokensRequest, v1::RecordsResponse>("ExportTokens", run_kv_transfer);
  AddUnaryMethod<v1::ImportTokensRequest, v1::RecordsResponse>("ImportTokens", run_kv_transfer);
  for (const auto& [operation, name] : kPrefixMethods) {
    AddUnaryMethod<v1::PrefixRequest, v1::PrefixResponse>(
        name, [this, operation](auto& request, auto& call, auto& response) {
          return handlers_.RunPrefixCall(operation, request, call.context, response);
        });
  }
  const auto run_block_pool_call = [this](auto& request, auto& call, auto& response) {
    return handlers_.RunBlockPoolCall(Decode(request), call.context, response);
  };
  AddUnaryMethod<v1::BlockPoolLayout, v1::BlockPoolResponse>("GetMaxBlockCount",
                                                             run_block_pool_call);
  AddUnaryMethod<v1::ReserveBlockPoolRequest, v1::BlockPoolResponse>("ReserveBlockPool",
                                                                     run_block_pool_call);
  AddUnaryMethod<v1::CopySlotsRequest, v1::BlockPoolResponse>("CopySlots", run_block_pool_call);
  AddStepMethod("Prefill", Phase::kPrefill);
  AddStepMethod("Decode", Phase::kDecode);
  AddUnaryMethod<v1::AttentionRequest, v1::StepResponse>(
      "Attention", [this](auto& request, auto& call, auto& response) {
        return handlers_.RunAttention(request, call.context, call.receive_time, response,
                                      call.payload);
      });
  AddMethod("Stream", nullptr);
}

}  // namespace attnd
