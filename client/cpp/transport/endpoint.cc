#include "client/cpp/transport/endpoint.h"

#include <unistd.h>

#include "absl/strings/ascii.h"
#include "client/cpp/errors.h"
#include "client/cpp/transport/grpc_stream.h"
#include "common/mutex.h"
#include "common/net/address.h"
#include "common/status.h"
#include "grpcpp/create_channel.h"
#include "proto/codec/codec.h"
#include "proto/codec/grpc_bytes.h"

namespace attnd {
namespace {

// With Endpoint::kUnresponsiveTimeout, a dead connection is detected within 7 s.
constexpr std::chrono::milliseconds kKeepaliveInterval{2000};
// This limits the DNS lookups and connection attempts of a caller that retries in a tight loop.
constexpr std::chrono::milliseconds kMinChannelLifetime{100};

grpc::ChannelArguments MakeChannelArguments(const ConnectOptions& options) {
  grpc::ChannelArguments arguments;
  if (!options.server_name.empty())
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, options.server_name);
  arguments.SetMaxReceiveMessageSize(-1);
  for (const auto& [name, value] : kBulkTransferSettings) arguments.SetInt(name, value);
  // Tensors must not go through an http_proxy that the user has set for downloads.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A new channel connects immediately, instead of sharing another channel's reconnect backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Despite its name, this is the timeout of a connection attempt.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, Endpoint::kUnresponsiveTimeout.count());
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveInterval.count());
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, Endpoint::kUnresponsiveTimeout.count());
  arguments.SetInt(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return arguments;
}

class GrpcEndpoint final : public Endpoint {
 public:
  GrpcEndpoint(std::string address, const ConnectOptions& options, std::string token,
               std::shared_ptr<grpc::ChannelCredentials> credentials)
      : address_(std::move(address)),
        timeout_(options.timeout),
        token_(std::move(token)),
        credentials_(std::move(credentials)),
        arguments_(MakeChannelArguments(options)) {}

  absl::Status CallUnary(const std::string& method, const google::protobuf::MessageLite& request,
                         google::protobuf::MessageLite& response) override {
    ATTND_RETURN_IF_ERROR(CancellationScope::CheckCancellation());
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + timeout_);
    grpc::CompletionQueue completion_queue;
    const std::string path = method.starts_with('/') ? method : kServicePath + method;
    const auto call = GetStub().PrepareUnaryCall(AddAuthToken(context, token_), path,
                                                 SerializeToBuffer(request), &completion_queue);
    grpc::ByteBuffer reply;
    grpc::Status status;
    call->StartCall();
    call->Finish(&reply, &status, this);
    void* tag = nullptr;
    bool ok = false;
    if (absl::Status wait_status = WaitCancellably(
            [&](TimePoint deadline) { return GetNextEvent(completion_queue, deadline, tag, ok); });
        !wait_status.ok()) {
      context.TryCancel();
      completion_queue.Next(&tag, &ok);
      return wait_status;
    }
    if (!status.ok()) {
      return AddAddressToError(
          {static_cast<absl::StatusCode>(status.error_code()), status.error_message()});
    }
    return ParseFromBuffer(reply, response) ? absl::OkStatus() : MalformedReplyError();
  }

  std::unique_ptr<GrpcStream> OpenStream() override {
    grpc::GenericStub stub = GetStub();
    return std::make_unique<GrpcStream>(stub, timeout_, token_);
  }

  void DiscardConnection() override {
    const MutexLock lock(mutex_);
    if (std::chrono::steady_clock::now() >= min_replacement_time_) channel_.reset();
  }

  void PollSockets() override {
    grpc::CompletionQueue completion_queue;
    void* tag = nullptr;
    bool ok = false;
    GetNextEvent(completion_queue, std::chrono::steady_clock::now() + std::chrono::milliseconds(1),
                 tag, ok);
  }

  absl::Status AddAddressToError(const absl::Status& status) const override {
    if (!absl::IsUnavailable(status)) return status;
    return absl::UnavailableError(
        absl::StrCat("cannot reach attnd at ", EscapeForMessage(address_), ": ", status.message()));
  }

 private:
  // Replaces a disconnected channel, which would wait for its backoff and cache its addresses for
  // 30 s. A new channel resolves the name and connects immediately.
  grpc::GenericStub GetStub() ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    const grpc_connectivity_state state =
        channel_ == nullptr ? GRPC_CHANNEL_IDLE : channel_->GetState(/*try_to_connect=*/false);
    const TimePoint now = std::chrono::steady_clock::now();
    if (state != GRPC_CHANNEL_READY && state != GRPC_CHANNEL_CONNECTING &&
        now >= min_replacement_time_) {
      channel_ = grpc::CreateCustomChannel(address_, credentials_, arguments_);
      min_replacement_time_ = now + kMinChannelLifetime;
    }
    return grpc::GenericStub(channel_);
  }

  const std::string address_;
  const std::chrono::milliseconds timeout_;
  const std::string token_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  const grpc::ChannelArguments arguments_;

  Mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  // The channel is not replaced before this time.
  TimePoint min_replacement_time_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Open(const std::string& address,
                                                         const ConnectOptions& options) {
  static const pid_t grpc_owner_pid = getpid();
  if (getpid() != grpc_owner_pid) return ForkedProcessError();
  constexpr std::chrono::milliseconds kMaxTimeout = std::chrono::days(365);
  ATTND_RETURN_IF_ERROR(
      CheckRange("timeout, in ms,", options.timeout.count(), 1, kMaxTimeout.count()));
  // A token that was read from a file usually ends with a newline.
  std::string token(absl::StripAsciiWhitespace(options.token));
  if (!options.token.empty()) {
    ATTND_RETURN_IF_ERROR(ValidateAuthToken(token));
    if (!options.tls && !IsLocalAddress(address)) {
      return InvalidArgumentError("the auth token would be sent to %s unencrypted; expected TLS",
                                  EscapeForMessage(address));
    }
  }
  std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
  if (options.tls) {
    ATTND_ASSIGN_OR_RETURN(const TlsFiles pem_contents, ReadTlsFiles(*options.tls));
    credentials = grpc::SslCredentials({pem_contents.ca, pem_contents.key, pem_contents.cert});
  }
  return std::make_unique<GrpcEndpoint>(address, options, std::move(token), std::move(credentials));
}

}  // namespace attnd
