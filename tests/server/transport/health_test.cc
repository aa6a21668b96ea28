// Tests a running gRPC server: how it routes calls, and how it reports a lost device.
#include <iostream>

#include "attnd/client.h"
#include "attnd/v1/attnd.pb.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "proto/codec/grpc_bytes.h"
#include "server/transport/grpc/grpc_server.h"
#include "server/transport/shutdown.h"
#include "tests/support/mean_model.h"
#include "tests/support/wrapped_backend.h"

namespace attnd::test {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

// Sends one request to the method at `path`, and returns the call's status code.
grpc::StatusCode CallMethod(const std::string& address, const std::string& path,
                            const google::protobuf::MessageLite& request,
                            google::protobuf::MessageLite& response) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStub stub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  grpc::CompletionQueue queue;
  const auto call = stub.PrepareUnaryCall(&context, path, SerializeToBuffer(request), &queue);
  grpc::ByteBuffer reply;
  grpc::Status status;
  call->StartCall();
  call->Finish(&reply, &status, /*tag=*/&status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  EXPECT_EQ(status.ok() && ParseFromBuffer(reply, response), status.ok());
  return status.error_code();
}

HealthCheckResponse::ServingStatus CheckHealth(const std::string& address,
                                               const std::string& service) {
  HealthCheckRequest request;
  request.set_service(service);
  HealthCheckResponse response;
  EXPECT_EQ(CallMethod(address, "/grpc.health.v1.Health/Check", request, response), grpc::OK);
  return response.status();
}

TEST(Routing, BothPortsServeHealthAndReflectionAndRejectUnknownMethods) {
  Engine engine(MakeSmallBackend(), {});
  Metrics metrics(engine.backend_info());
  const auto server = ValueOrDie(GrpcServer::Start(
      {.address = "127.0.0.1:0", .health_address = "127.0.0.1:0"}, engine, metrics));
  for (const std::string& address : {server->address(), server->health_address()}) {
    const bool is_main_port = address == server->address();
    EXPECT_EQ(CheckHealth(address, ""), HealthCheckResponse::SERVING);

    grpc::reflection::v1::ServerReflectionRequest request;
    request.set_list_services("");
    grpc::reflection::v1::ServerReflectionResponse response;
    EXPECT_EQ(CallMethod(address, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
                         request, response),
              grpc::OK);
    EXPECT_EQ(response.list_services_response().service_size(), is_main_port ? 3 : 2);

    v1::GetInfoResponse info;
    EXPECT_EQ(CallMethod(address, "/attnd.v1.AttentionService/GetInfo", v1::GetInfoRequest(), info),
              is_main_port ? grpc::OK : grpc::UNIMPLEMENTED);
    EXPECT_EQ(CallMethod(address, "/attnd.v1.AttentionService/Absent", v1::GetInfoRequest(), info),
              grpc::UNIMPLEMENTED);
  }
}

TEST(Health, LostDeviceReportsNotServing) {
  if (GetSharedVulkanDevice() == nullptr)
    GTEST_SKIP() << "this build or this machine has no Vulkan device";
  const std::shared_ptr<vulkan::Device> device = ValueOrDie(vulkan::OpenDevice(""));
  Engine engine(
      ValueOrDie(MakeVulkanBackend(device, VulkanLimits::GetDefaults(device->description()),
                                   {.pool_bytes = kPoolBytes})),
      {});
  Metrics metrics(engine.backend_info());
  const auto server = ValueOrDie(GrpcServer::Start({"127.0.0.1:0"}, engine, metrics));
  const Model model =
      ValueOrDie(ValueOrDie(Client::Connect(server->address())).CreateModel(MakeMeanModel()));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  EXPECT_THAT(ValueOrDie(RunPrefill(model, {&sequence}, {2, 4})), ElementsNear({2, 3}));
  EXPECT_EQ(CheckHealth(server->address(), ""), HealthCheckResponse::SERVING);

  device->should_drop_submissions = true;
  EXPECT_TRUE(FailsWith(RunPrefill(model, {&sequence}, {6}), absl::StatusCode::kDataLoss));
  for (const char* service : {"", "attnd.v1.AttentionService"}) {
    EXPECT_EQ(CheckHealth(server->address(), service), HealthCheckResponse::NOT_SERVING);
  }
}

// Runs a server whose device is lost during a step. WaitAndDrain must then exit the process.
void ServeOnLostDevice() {
  struct LostBackend final : WrappedBackend {
    LostBackend() : WrappedBackend(MakeSmallBackend()) {}
    absl::Status health() const override {
      return is_lost ? absl::DataLossError("the device is lost") : absl::OkStatus();
    }
    std::atomic<bool> is_lost = false;
  };
  ShutdownHandler shutdown;
  auto backend = std::make_unique<LostBackend>();
  std::atomic<bool>& is_lost = backend->is_lost;
  Engine engine(std::move(backend), {});
  Metrics metrics(engine.backend_info());
  const auto server = ValueOrDie(GrpcServer::Start(
      {.address = "127.0.0.1:0", .on_lost_device = [&] { shutdown.ReportLostDevice(); }}, engine,
      metrics));
  const Model model =
      ValueOrDie(ValueOrDie(Client::Connect(server->address())).CreateModel(MakeMeanModel()));
  Sequence sequence = ValueOrDie(model.OpenSequence());
  is_lost = true;
  std::cerr << RunPrefill(model, {&sequence}, {1}).status() << '\n';
  shutdown.WaitAndDrain(*server, std::chrono::hours(1));
}

TEST(Health, LostDeviceExitsWithFailureStatus) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(ServeOnLostDevice(), testing::ExitedWithCode(1), "DATA_LOSS: the device is lost");
}

}  // namespace
}  // namespace attnd::test
