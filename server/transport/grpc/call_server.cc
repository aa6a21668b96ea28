#include "server/transport/grpc/call_server.h"

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/net/credentials.h"
#include "common/status.h"
#include "server/transport/stream_session.h"

namespace attnd {
namespace {

constexpr int kMaxCallCount = 1024;
// Unary calls with no tensors get extra slots, so that a full server can still renew leases,
// release sequences and report its state.
constexpr int kExtraControlCallCount = 256;
// Reflection needs no auth token, and its requests are outside the request memory budget.
constexpr int kMaxReflectionCallCount = 16;
// Clients reject more than 8 KiB of trailing metadata.
constexpr int kMaxEntryErrorsInTrailer = 128;

Clock::time_point GetCallDeadline(const grpc::ServerContext& grpc_context) {
  const auto remaining_time = grpc_context.deadline() - std::chrono::system_clock::now();
  // gRPC represents a missing deadline as the maximum time point, which would overflow here.
  return remaining_time < std::chrono::years(1) ? Clock::now() + remaining_time
                                                : Clock::time_point::max();
}

std::string GetAuthorizationHeader(const grpc::ServerContext& grpc_context) {
  const auto entry = grpc_context.client_metadata().find(kAuthorizationKey);
  if (entry == grpc_context.client_metadata().end()) return "";
  return {entry->second.data(), entry->second.size()};
}

bool CarriesTensors(absl::string_view method) {
  return method == "Stream" || method == "Prefill" || method == "Decode" || method == "Attention" ||
         method == "ExportTokens" || method == "ImportTokens";
}

}  // namespace

// The state machine of one call. It deletes itself after its last completion event.
//
// A call has one pending read, write or finish at a time. Starting that operation must be a
// thread's last access to the call, because another thread may handle its completion immediately.
// Eviction is the one exception: it finishes the call while a read is pending.
class CallServer::Call {
 public:
  // Waits for the port's next call, of any method.
  explicit Call(CallServer& server) : server_(server) {
    grpc_context_.AsyncNotifyWhenDone(&on_done_);
    server.generic_service_.RequestCall(&grpc_context_, &stream_, &server.queue_, &server.queue_,
                                        &on_accepted_);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    if (is_reflection_) --server_.reflection_call_count_;
  }

 private:
  GrpcService& service() const { return *server_.service_; }

  void RouteCall() {
    new Call(server_);
    const std::string& path = grpc_context_.method();
    if (server_.service_ != nullptr) method_ = service().FindMethod(path);
    if (method_ != nullptr) return StartServiceCall();
    if (ReflectionService::HasMethod(path)) return StartReflectionCall();
    stream_.Finish({grpc::UNIMPLEMENTED, ""}, &on_finished_);
  }

  void StartReflectionCall() {
    is_reflection_ = true;
    if (++server_.reflection_call_count_ > kMaxReflectionCallCount) {
      return stream_.Finish({grpc::RESOURCE_EXHAUSTED, "too many reflection calls are open"},
                            &on_finished_);
    }
    ReadRequest();
  }

  void StartServiceCall() {
    context_ = {GetCallDeadline(grpc_context_), [this] { return is_done_.load(); }};
    context_.reserve_memory = [this](int64_t bytes) { return reservation_->Add(bytes); };
    authenticator_ = {service().auth_tokens(), GetAuthorizationHeader(grpc_context_)};
    // Authentication precedes the first read, so that an unauthenticated client can neither hold a
    // slot nor make the server read a request.
    absl::Status status = authenticator_.Authenticate(context_);
    if (status.ok()) {
      status = slot_.Acquire(
          context_.tenant,
          kMaxCallCount + (CarriesTensors(method_->name) ? 0 : kExtraControlCallCount));
    }
    if (!status.ok()) return FinishWithError(status);
    if (!method_->unary_handler)
      session_ = std::make_unique<StreamSession>(service().handlers(), authenticator_, context_);
    ReadRequest();
  }

  void ReadRequest() {
    if (!is_reflection_) slot_.MarkIdle();
    stream_.Read(&request_, &on_read_);
  }

  // Finishing also completes the pending read. If that read returns a request, the request is
  // dropped without running, so the client can safely retry it.
  void Evict() {
    ++pending_final_event_count_;
    stream_.Finish({grpc::UNAVAILABLE, "the server closed this idle stream to admit another call"},
                   &on_finished_);
  }

  // `has_request` is false if the client has closed its side of the call.
  void HandleRead(bool has_request) {
    if (is_reflection_) return has_request ? ServeReflectionRequest() : FinishWithOk();
    if (!slot_.MarkBusy()) return HandleFinalEvent();  // The call has been evicted.
    if (session_ != nullptr) return has_request ? ServeStreamRequest() : FinishWithOk();
    if (!has_request) return FinishWithError(InvalidArgumentError("the request is missing"));
    ServeUnaryRequest();
  }

  void ServeReflectionRequest() {
    const std::optional<grpc::ByteBuffer> reply = server_.reflection_.HandleRequest(request_);
    if (!reply.has_value()) return FinishWithOk();
    stream_.Write(*reply, &on_written_);
  }

  void ServeUnaryRequest() {
    const auto& guard = inflight_guard_.emplace(service().handlers().inflight_counter());
    if (const absl::Status status = guard.status(); !status.ok()) return FinishWithError(status);
    auto& reservation = reservation_.emplace(service().memory_budget(), /*is_continuation=*/false);
    UnaryCall call{authenticator_, context_};
    const absl::StatusOr<grpc::ByteBuffer> reply = method_->unary_handler(request_, call);
    if (!reply.ok()) return FinishWithError(reply.status());
    ReserveReplyMemory(*reply, reservation);
    stream_.WriteAndFinish(*reply, {}, grpc::Status::OK, &on_finished_);
  }

  void ServeStreamRequest() {
    inflight_guard_.emplace(service().handlers().inflight_counter());
    auto& reservation =
        reservation_.emplace(service().memory_budget(), session_->IsStepInProgress());
    grpc::ByteBuffer reply;
    const absl::Status status = session_->ServeRequest(
        [&](v1::StreamRequest& request) { return ParseGrpcRequest(request_, request, context_); },
        [&](v1::StreamResponse& response, Payload& payload) {
          reply = SerializeGrpcReply(response, payload, kOutputPath);
        });
    if (!status.ok()) return FinishWithError(status);
    ReserveReplyMemory(reply, reservation);
    stream_.Write(reply, &on_written_);
  }

  void ReserveReplyMemory(const grpc::ByteBuffer& reply,
                          RequestMemoryBudget::Reservation& reservation) {
    reservation.ReplaceWithReply(static_cast<int64_t>(reply.Length()),
                                 [this] { grpc_context_.TryCancel(); });
  }

  void FinishWithOk() { stream_.Finish(grpc::Status::OK, &on_finished_); }

  // Sends the per-entry errors in a trailer, because a gRPC status has only a code and a message.
  void FinishWithError(const absl::Status& status) {
    reservation_.reset();
    v1::Error error;
    service().handlers().ReportFailure(status, error, {method_->name, context_.tenant});
    if (error.faults_size() > 0) {
      while (error.faults_size() > kMaxEntryErrorsInTrailer) error.mutable_faults()->RemoveLast();
      grpc_context_.AddTrailingMetadata(kErrorTrailer, error.SerializeAsString());
    }
    stream_.Finish({static_cast<grpc::StatusCode>(status.code()), error.message()}, &on_finished_);
  }

  void HandleFinalEvent() {
    if (--pending_final_event_count_ == 0) delete this;
  }

  CallServer& server_;
  grpc::GenericServerContext grpc_context_;
  // On the wire, a unary call is a stream with one message in each direction.
  grpc::GenericServerAsyncReaderWriter stream_{&grpc_context_};
  const GrpcService::Method* method_ = nullptr;  // Null unless the method is one of attnd's.
  bool is_reflection_ = false;
  CallContext context_;
  Authenticator authenticator_{nullptr, ""};
  std::unique_ptr<StreamSession> session_;  // Set only for the Stream method.
  grpc::ByteBuffer request_;
  // These two are held until the reply has been sent, so that shutdown waits for the reply and the
  // budget counts it.
  std::optional<InflightCounter::Guard> inflight_guard_;
  std::optional<RequestMemoryBudget::Reservation> reservation_;
  std::atomic<bool> is_done_ = false;
  // The final events are `on_finished_` and `on_done_`, plus `on_read_` after an eviction. They
  // arrive in any order.
  std::atomic<int> pending_final_event_count_ = 2;

  // If the server shuts down before a call arrives, this is the only event.
  CompletionCallback on_accepted_ = [this](bool ok) { ok ? RouteCall() : delete this; };
  CompletionCallback on_read_ = [this](bool ok) { HandleRead(ok); };
  CompletionCallback on_written_ = [this](bool ok) {
    inflight_guard_.reset();
    reservation_.reset();
    ok ? ReadRequest() : FinishWithOk();
  };
  CompletionCallback on_finished_ = [this](bool) { HandleFinalEvent(); };
  CompletionCallback on_done_ = [this](bool) {
    is_done_ = true;
    HandleFinalEvent();
  };
  CallSlots::Slot slot_{server_.slots_, [this] { Evict(); }};
};

CallServer::CallServer(grpc::AsyncGenericService& generic_service,
                       grpc::ServerCompletionQueue& queue, GrpcService* service)
    : generic_service_(generic_service),
      queue_(queue),
      service_(service),
      reflection_(service != nullptr ? std::vector<std::string>{GrpcService::kName}
                                     : std::vector<std::string>{}),
      threads_(queue) {
  new Call(*this);
}

}  // namespace attnd
