#include "benchmarks/unary.h"

#include <cstring>
#include <variant>

#include "client/cpp/transport/endpoint.h"
#include "client/cpp/transport/transport_hooks.h"
#include "common/status.h"
#include "proto/codec/codec.h"

namespace attnd {
namespace {

// Returns the message in the `call` oneof, which is also the request of the matching unary RPC.
google::protobuf::Message& GetCallMessage(v1::StreamRequest& request) {
  const google::protobuf::Reflection& reflection = *v1::StreamRequest::GetReflection();
  return *reflection.MutableMessage(
      &request, reflection.GetOneofFieldDescriptor(
                    request, v1::StreamRequest::descriptor()->FindOneofByName("call")));
}

// Returns the name of the unary RPC for `call`, or null if the benchmarks do not use it.
const char* GetUnaryMethodName(const SequenceCall& call) {
  if (std::holds_alternative<GetCall>(call)) return "GetSequences";
  if (std::holds_alternative<TruncateCall>(call)) return "TruncateSequences";
  if (std::holds_alternative<RenewCall>(call)) return "RenewSequences";
  if (std::holds_alternative<ReleaseCall>(call)) return "ReleaseSequences";
  return nullptr;
}

absl::Status MakeUnsupportedCallError() {
  return absl::UnimplementedError("the unary benchmark client does not implement this call");
}

class UnaryService final : public Service, public TransportHooks {
 public:
  UnaryService(Client stream_client, std::unique_ptr<Endpoint> endpoint)
      : stream_client_(std::move(stream_client)), endpoint_(std::move(endpoint)) {}

  absl::StatusOr<ServerInfo> GetInfo() override { return stream_client_.GetInfo(); }

  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) override {
    if (call.names.size() != 1) return MakeUnsupportedCallError();
    if (call.operation == ModelCall::Operation::kDelete) {
      ATTND_RETURN_IF_ERROR(stream_client_.DeleteModel(call.names[0]));
      return std::vector<ModelInfo>();
    }
    ATTND_ASSIGN_OR_RETURN(const Model model, stream_client_.GetModel(call.names[0]));
    return std::vector<ModelInfo>{{model.spec()}};
  }

  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
    const char* const method_name = GetUnaryMethodName(call);
    if (method_name == nullptr) return MakeUnsupportedCallError();
    v1::StreamRequest request;
    Encode(call, request);
    v1::SequencesResponse response;
    ATTND_RETURN_IF_ERROR(endpoint_->CallUnary(method_name, GetCallMessage(request), response));
    return Decode(response);
  }

  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall&) override {
    return MakeUnsupportedCallError();
  }
  absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall&) override {
    return MakeUnsupportedCallError();
  }

  absl::StatusOr<std::string> TransferKv(const KvTransferCall&) override {
    return MakeUnsupportedCallError();
  }

  StepsResult RunSteps(std::span<const Step> steps) override {
    StepsResult result;
    for (const Step& step : steps) {
      const auto times = SendTensorCall(step.phase == Phase::kPrefill ? "Prefill" : "Decode", step);
      if (!times.ok()) return {times.status(), result.success_count, result.times};
      result.AddSuccess(*times);
    }
    return result;
  }

  absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override {
    return SendTensorCall("Attention", args);
  }

  int64_t GetChunkBytes(const Step&) override { return kMaxMessageBytes; }

 private:
  // Copies the inputs into the request, and the response's output into the caller's tensor.
  template <class Args>
  absl::StatusOr<StepTimes> SendTensorCall(const char* method_name, const Args& args) {
    v1::StreamRequest request;
    OutgoingCall call{request};
    Encode(args, call);
    for (const OutgoingCall::Input& input : call.inputs) {
      std::string& data = *input.message->mutable_data();
      data.resize(input.values.bytes());
      PackTensor(input.values, reinterpret_cast<std::byte*>(data.data()));
    }
    v1::StepResponse response;
    ATTND_RETURN_IF_ERROR(endpoint_->CallUnary(method_name, GetCallMessage(request), response));
    const std::string& out = response.out().data();
    if (std::ssize(out) != call.output.out.bytes()) {
      return absl::InternalError(absl::StrFormat("the output has %d bytes; expected %d", out.size(),
                                                 call.output.out.bytes()));
    }
    if (!out.empty()) std::memcpy(call.output.out.data, out.data(), out.size());
    return StepTimes{std::chrono::nanoseconds(response.queue_ns()),
                     std::chrono::nanoseconds(response.kernel_ns())};
  }

  const Client stream_client_;  // Serves GetInfo and the model calls, which are not timed.
  const std::unique_ptr<Endpoint> endpoint_;
};

}  // namespace

absl::StatusOr<Client> ConnectWithUnaryCalls(const std::string& address) {
  ATTND_ASSIGN_OR_RETURN(Client stream_client, Client::Connect(address, {.shared_memory = false}));
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Endpoint> endpoint, Endpoint::Open(address, {}));
  return Client::Over(
      std::make_shared<UnaryService>(std::move(stream_client), std::move(endpoint)));
}

}  // namespace attnd
