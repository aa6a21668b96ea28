#include "benchmarks/echo.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "attnd/v1/attnd.pb.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/impl/codegen/proto_utils.h"

namespace attnd {
namespace {

// Waits for the only pending operation on `queue`, and returns whether it succeeded.
bool WaitForOperation(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool has_succeeded = false;
  return queue.Next(&tag, &has_succeeded) && has_succeeded;
}

// Answers one request. Its shape[0] is the number of bytes to send back.
bool EchoOneMessage(grpc::GenericServerAsyncReaderWriter& stream, grpc::CompletionQueue& queue,
                    v1::Tensor& request, v1::Tensor& reply) {
  using Serializer = grpc::SerializationTraits<v1::Tensor>;  // As in generated stubs.
  grpc::ByteBuffer request_bytes;
  stream.Read(&request_bytes, &stream);
  if (!WaitForOperation(queue) || !Serializer::Deserialize(&request_bytes, &request).ok())
    return false;
  reply.mutable_data()->assign(request.data(), 0, request.shape(0));
  grpc::ByteBuffer reply_bytes;
  bool is_buffer_owned = false;
  if (!Serializer::Serialize(reply, &reply_bytes, &is_buffer_owned).ok()) return false;
  stream.Write(reply_bytes, &stream);
  return WaitForOperation(queue);
}

// Writes the server's port to `port_pipe`, serves one stream, and exits.
[[noreturn]] void RunEchoServer(int port_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterAsyncGenericService(&service).SetMaxReceiveMessageSize(-1);
  const std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || write(port_pipe, &port, sizeof port) <= 0) _exit(1);

  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream(&context);
  service.RequestCall(&context, &stream, queue.get(), queue.get(), &stream);
  v1::Tensor request;
  v1::Tensor reply;
  bool is_open = WaitForOperation(*queue);
  while (is_open) is_open = EchoOneMessage(stream, *queue, request, reply);
  _exit(0);
}

class GrpcEchoClient final : public EchoClient {
 public:
  explicit GrpcEchoClient(int port) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    grpc::TemplatedGenericStub<v1::Tensor, v1::Tensor> stub(grpc::CreateCustomChannel(
        "127.0.0.1:" + std::to_string(port), grpc::InsecureChannelCredentials(), arguments));
    stream_ = stub.PrepareCall(&context_, "/Echo/Stream", &queue_);
    stream_->StartCall(this);
    WaitForOperation(queue_);  // If the call did not start, the first write fails.
    request_.add_shape(0);
  }

  absl::Status RunRoundTrip(const std::string& input, std::string& output) override {
    request_.set_shape(0, std::ssize(output));
    request_.set_data(input);
    stream_->Write(request_, this);
    if (!WaitForOperation(queue_)) return absl::UnavailableError("cannot write to the echo server");
    stream_->Read(&reply_, this);
    if (!WaitForOperation(queue_)) return absl::UnavailableError("the echo server sent no reply");
    output = reply_.data();
    return absl::OkStatus();
  }

 private:
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;  // Keeps the channel alive.
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::Tensor, v1::Tensor>> stream_;
  v1::Tensor request_;
  v1::Tensor reply_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<EchoClient>> EchoClient::StartServerAndConnect() {
  int pipe_fds[2];
  if (pipe(pipe_fds) != 0) return absl::ErrnoToStatus(errno, "pipe");
  const auto [read_fd, write_fd] = pipe_fds;
  if (fork() == 0) RunEchoServer(write_fd);
  close(write_fd);
  int port = 0;
  const bool has_started = read(read_fd, &port, sizeof port) > 0;
  close(read_fd);
  if (!has_started) return absl::UnavailableError("the echo server did not start");
  return std::make_unique<GrpcEchoClient>(port);
}

}  // namespace attnd
