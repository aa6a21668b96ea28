#include "client/cpp/transport/grpc_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/net/credentials.h"
#include "common/status.h"
#include "proto/codec/grpc_bytes.h"
#include "proto/codec/zero_copy_field.h"

namespace attnd {
namespace {

// The pipeline has one call being sent, one being computed, and one being received.
constexpr int64_t kMaxCallsInFlight = 3;
// While replies arrive within this time, the thread spins instead of sleeping, because waking an
// idle core can take 20 µs.
constexpr std::chrono::microseconds kSpinDuration{100};
// The reply to a larger request is not expected within kSpinDuration.
constexpr size_t kMaxSpinRequestBytes = 64 << 10;
// A step that was queued for longer than this shows that other clients keep the device busy.
constexpr std::chrono::milliseconds kOverloadQueueDelay{100};
// A stream's final status arrives together with its end, so a short timeout is enough.
constexpr std::chrono::milliseconds kFinalStatusTimeout{1000};

bool IndicatesOverload(const v1::StreamResponse& response) {
  return response.error().code() == grpc::RESOURCE_EXHAUSTED ||
         std::chrono::nanoseconds(response.step().queue_ns()) > kOverloadQueueDelay;
}

// Serializes the request and appends each input tensor's data, which is the only copy of the
// inputs. gRPC cannot borrow the caller's memory, because after a timeout it keeps its reference
// for as long as the server stalls.
grpc::ByteBuffer SerializeRequest(const OutgoingCall& call) {
  absl::InlinedVector<std::string, 5> field_headers;
  size_t total_bytes = call.request.ByteSizeLong();
  for (const OutgoingCall::Input& input : call.inputs) {
    const int field_path[] = {call.request.call_case(), input.field_number,
                              v1::Tensor::kDataFieldNumber};
    total_bytes +=
        field_headers.emplace_back(EncodeFieldHeaders(field_path, input.values.bytes())).size() +
        input.values.bytes();
  }
  const grpc::Slice slice(total_bytes);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the slice is not shared yet.
  auto* const buffer = const_cast<uint8_t*>(slice.begin());
  uint8_t* cursor = call.request.SerializeWithCachedSizesToArray(buffer);
  for (size_t index = 0; index < field_headers.size(); ++index) {
    cursor = std::ranges::copy(field_headers[index], cursor).out;
    PackTensor(call.inputs[index].values, reinterpret_cast<std::byte*>(cursor));
    cursor += call.inputs[index].values.bytes();
  }
  return {&slice, 1};
}

// Parses a reply, and copies its output tensor from gRPC's buffers directly to `output`. Returns
// false if the reply is malformed or its tensors have unexpected sizes.
bool ParseReply(grpc::ByteBuffer& bytes, v1::StreamResponse& response, const StepOutput& output) {
  grpc::ProtoBufferReader reader(&bytes);
  google::protobuf::io::CodedInputStream input(&reader);
  const MutableTensorView& out = output.out;
  bool has_output = out.bytes() == 0;
  const auto read_output = [&](int field_bytes) {
    has_output = field_bytes == out.bytes();
    if (!has_output || out.dense()) return has_output && input.ReadRaw(out.data, field_bytes);
    for (int64_t row = 0; row < out.shape.tokens * out.shape.heads; ++row) {
      if (!input.ReadRaw(out.At(row / out.shape.heads, row % out.shape.heads),
                         static_cast<int>(out.shape.dim * GetElementSize(out.type))))
        return false;
    }
    return true;
  };
  if (!reader.status().ok() || !ParseWithoutField(input, response, kOutputPath, read_output))
    return false;
  if (response.has_error()) return true;
  const std::string& lse = response.step().lse().data();
  if (!has_output || std::ssize(lse) != output.lse_bytes()) return false;
  if (!lse.empty()) std::memcpy(output.lse, lse.data(), lse.size());
  return true;
}

}  // namespace

grpc::ClientContext* AddAuthToken(grpc::ClientContext& context, const std::string& token) {
  if (!token.empty()) context.AddMetadata(kAuthorizationKey, kBearerPrefix + token);
  return &context;
}

bool GetNextEvent(grpc::CompletionQueue& completion_queue, TimePoint deadline, void*& tag,
                  bool& ok) {
  const auto time_left = deadline - std::chrono::steady_clock::now();
  return completion_queue.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + time_left) ==
         grpc::CompletionQueue::GOT_EVENT;
}

GrpcStream::GrpcStream(grpc::GenericStub& stub, std::chrono::milliseconds timeout,
                       const std::string& token)
    : timeout_(timeout),
      call_(stub.PrepareCall(AddAuthToken(context_, token), absl::StrCat(kServicePath, "Stream"),
                             &completion_queue_)) {
  call_->StartCall(&is_writing_);
}

GrpcStream::~GrpcStream() {
  context_.TryCancel();
  if (!is_finishing_) call_->Finish(&final_status_, &is_finishing_);
  completion_queue_.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (completion_queue_.Next(&tag, &ok)) {
  }
}

absl::Status GrpcStream::RunCalls(CallBatch& calls) {
  int64_t sent_count = calls.success_count;
  int64_t received_count = sent_count;
  StepOutput outputs[kMaxCallsInFlight];
  while (!calls.is_finished() || received_count < sent_count || is_writing_) {
    CallArena arena;
    // Pipelining to an overloaded server gains nothing, and fills its buffers.
    const int64_t max_in_flight = is_server_overloaded_ ? 1 : kMaxCallsInFlight;
    if (!is_writing_ && !calls.is_finished() && sent_count < calls.call_count &&
        sent_count - received_count < max_in_flight) {
      ATTND_RETURN_IF_ERROR(CancellationScope::CheckCancellation());
      OutgoingCall call{arena.CreateMessage<v1::StreamRequest>()};
      calls.encode_call(sent_count, call);
      outputs[sent_count++ % kMaxCallsInFlight] = call.output;
      call.request.set_timeout_us(std::chrono::microseconds(timeout_).count());
      call.request.set_replies_read(read_reply_count_);
      const grpc::ByteBuffer bytes = SerializeRequest(call);
      if (bytes.Length() > kMaxSpinRequestBytes) should_spin_ = false;
      call_->Write(bytes, &is_writing_);
      is_writing_ = true;
    }
    if (!is_reading_ && received_count < sent_count) {
      call_->Read(&reply_buffer_, &is_reading_);
      is_reading_ = true;
    }

    void* tag = nullptr;
    bool ok = false;
    ATTND_RETURN_IF_ERROR(WaitForEvent(tag, ok));
    *static_cast<bool*>(tag) = false;
    if (!ok) return FinishBrokenStream();
    if (tag == &is_reading_) {
      auto& response = arena.CreateMessage<v1::StreamResponse>();
      if (!ParseReply(reply_buffer_, response, outputs[received_count++ % kMaxCallsInFlight]))
        return MalformedReplyError();
      reply_buffer_.Clear();
      ++read_reply_count_;
      if (!response.has_sequences()) is_server_overloaded_ = IndicatesOverload(response);
      calls.RecordReply(response);
    }
  }
  return absl::OkStatus();
}

absl::Status GrpcStream::WaitForEvent(void*& tag, bool& ok) {
  const auto start_time = std::chrono::steady_clock::now();
  bool has_event = false;
  while (!has_event && should_spin_ &&
         std::chrono::steady_clock::now() < start_time + kSpinDuration) {
    has_event = completion_queue_.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
                grpc::CompletionQueue::GOT_EVENT;
  }
  if (!has_event) {
    ATTND_RETURN_IF_ERROR(WaitForReply(
        [&](TimePoint deadline) { return GetNextEvent(completion_queue_, deadline, tag, ok); },
        timeout_));
  }
  if (tag == &is_reading_)
    should_spin_ = std::chrono::steady_clock::now() < start_time + kSpinDuration;
  return absl::OkStatus();
}

absl::Status GrpcStream::FinishBrokenStream() {
  is_finishing_ = true;
  call_->Finish(&final_status_, &is_finishing_);
  const auto deadline = std::chrono::system_clock::now() + std::min(timeout_, kFinalStatusTimeout);
  void* tag = nullptr;
  // gRPC withholds the status while any reply is unread.
  for (bool ok = false; tag != &is_finishing_;) {
    if (!std::exchange(is_reading_, true)) call_->Read(&reply_buffer_, &is_reading_);
    if (completion_queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) break;
    if (tag == &is_reading_ && ok) is_reading_ = false;
  }
  if (tag == &is_finishing_ && final_status_.error_code() == grpc::UNAUTHENTICATED) {
    return absl::UnauthenticatedError(final_status_.error_message());
  }
  // An error trailer shows that attnd itself rejected the stream, before it read any request.
  if (tag == &is_finishing_ && final_status_.error_code() == grpc::RESOURCE_EXHAUSTED) {
    const auto& trailers = context_.GetServerTrailingMetadata();
    const auto trailer = trailers.find(kErrorTrailer);
    if (v1::Error error;
        trailer != trailers.end() &&
        error.ParseFromArray(trailer->second.data(), static_cast<int>(trailer->second.size())))
      return Decode(error);
  }
  // Otherwise the calls in flight may or may not have run, which is what UNAVAILABLE means.
  return absl::UnavailableError(tag == &is_finishing_ && !final_status_.ok()
                                    ? final_status_.error_message()
                                    : "the server closed the stream");
}

}  // namespace attnd
