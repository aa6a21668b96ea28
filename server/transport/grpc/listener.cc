#include "server/transport/grpc/listener.h"

#include <chrono>
#include <utility>

#include "common/random_id.h"
#include "common/status.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/health_check_service_interface.h"
#include "proto/codec/grpc_bytes.h"

namespace attnd {
namespace {

// The health port accepts unauthenticated clients, so its requests must be small.
constexpr int kMaxHealthRequestBytes = 4096;
// Idle streams would block a shutdown that has no deadline.
constexpr std::chrono::seconds kGrpcShutdownTimeout{1};

// If a client disappears without closing its connection, its streams are released within 30 s. The
// timeout exceeds the 5 s for which an idle gRPC client may not poll its socket. Clients may ping
// once a second, with a margin for jitter; by default gRPC disconnects those that ping that often.
constexpr std::pair<const char*, int> kKeepaliveSettings[] = {
    {GRPC_ARG_KEEPALIVE_TIME_MS, 10'000},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000},
    {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 250}};

// gRPC reports credentials that it cannot load only for a port that it binds itself, so this starts
// a temporary server on an abstract Unix socket.
bool CanGrpcLoadCredentials(const std::shared_ptr<grpc::ServerCredentials>& credentials) {
  grpc::CallbackGenericService empty_service;  // A server needs at least one service.
  const std::unique_ptr<grpc::Server> server =
      grpc::ServerBuilder()
          .AddListeningPort("unix-abstract:attnd-" + GenerateRandomId(), credentials)
          .RegisterCallbackGenericService(&empty_service)
          .BuildAndStart();
  return server != nullptr;
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> LoadServerCredentials(
    const TlsFiles& paths) {
  ATTND_ASSIGN_OR_RETURN(const TlsFiles pem, ReadTlsFiles(paths));
  if (pem.cert.empty()) {
    if (!pem.ca.empty())
      return InvalidArgumentError("tls_client_ca is set; expected tls_cert and tls_key with it");
    return grpc::InsecureServerCredentials();
  }
  grpc::SslServerCredentialsOptions options(
      pem.ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                     : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = pem.ca;
  options.pem_key_cert_pairs = {{pem.key, pem.cert}};
  auto credentials = grpc::SslServerCredentials(options);
  if (!CanGrpcLoadCredentials(credentials)) {
    return InvalidArgumentError("gRPC cannot use tls_cert %s and its key; see the log",
                                EscapeForMessage(paths.cert));
  }
  return credentials;
}

void ConfigureTransport(int max_request_bytes, int64_t buffer_bytes, grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(max_request_bytes);
  for (const auto& [name, value] : kBulkTransferSettings) builder.AddChannelArgument(name, value);
  for (const auto& [name, value] : kKeepaliveSettings) builder.AddChannelArgument(name, value);
  // Tensors do not compress, and a compressed message could inflate far past the size limit.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  // gRPC buffers a whole message before it checks the size, and also reads ahead on each stream.
  // Only a resource quota bounds that memory: near the quota gRPC shrinks its flow-control windows,
  // and beyond it gRPC cancels arbitrary streams. It keeps reading while it cancels them, and
  // malloc retains what they free, so the quota leaves a quarter of `buffer_bytes` as a margin.
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(buffer_bytes / 4 * 3));
}

}  // namespace

GrpcListener::~GrpcListener() {
  if (server_ != nullptr)
    server_->Shutdown(std::chrono::system_clock::now() + kGrpcShutdownTimeout);
}

absl::Status GrpcListener::Start(const std::string& address, const TlsFiles& tls_paths,
                                 GrpcService* service, int64_t buffer_bytes) {
  ATTND_ASSIGN_OR_RETURN(const auto credentials, LoadServerCredentials(tls_paths));
  grpc::EnableDefaultHealthCheckService(true);
  ATTND_ASSIGN_OR_RETURN(socket_, ListenSocket::Open(address));
  grpc::ServerBuilder builder;
  connection_handler_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
  builder.RegisterAsyncGenericService(&generic_service_);
  queue_ = builder.AddCompletionQueue();
  ConfigureTransport(service != nullptr ? kMaxMessageBytes : kMaxHealthRequestBytes, buffer_bytes,
                     builder);
  server_ = builder.BuildAndStart();
  if (server_ == nullptr)
    return absl::UnavailableError(absl::StrCat("cannot start gRPC on ", EscapeForMessage(address)));
  server_->GetHealthCheckService()->SetServingStatus(GrpcService::kName, true);
  call_server_.emplace(generic_service_, *queue_, service);
  address_ = socket_->address();
  return absl::OkStatus();
}

void GrpcListener::AppendPorts(bool can_use_reserved_descriptors,
                               std::vector<Acceptor::Port>& ports) const {
  if (server_ == nullptr) return;
  const auto on_connection = [this](int listen_fd, int connection_fd) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters{
        .listener_fd = listen_fd, .fd = connection_fd};
    connection_handler_->HandleNewConnection(&parameters);
  };
  for (const FileDescriptor& descriptor : socket_->descriptors())
    ports.push_back({descriptor.get(), on_connection, can_use_reserved_descriptors});
}

void GrpcListener::SetServing(bool is_serving) {
  if (server_ != nullptr) server_->GetHealthCheckService()->SetServingStatus(is_serving);
}

void GrpcListener::ReportStopping() {
  if (server_ != nullptr) server_->GetHealthCheckService()->Shutdown();
}

}  // namespace attnd
