#include "server/transport/grpc/grpc_server.h"

#include <optional>
#include <vector>

#include "common/log_limiter.h"
#include "common/status.h"
#include "common/system_info.h"
#include "server/transport/acceptor.h"
#include "server/transport/grpc/listener.h"
#include "server/transport/listen_socket.h"
#include "server/transport/process_limits.h"
#include "server/transport/shm/shm_server.h"
#include "spdlog/spdlog.h"

namespace attnd {
namespace {

constexpr int64_t kHealthPortBufferBytes = 16 << 20;
// Under RLIMIT_AS or RLIMIT_DATA, this covers the reserve, gRPC's threads and buffers, and a few
// calls.
constexpr int64_t kMinFreeAddressSpaceBytes = 640 << 20;

// Returns the bound for gRPC's receive buffers. gRPC aborts if it cannot allocate one, so under an
// address space limit this reserves up to a quarter of the free space for them.
absl::StatusOr<int64_t> ReserveReceiveBuffers(int64_t requested_bytes) {
  const int64_t free_bytes = GetFreeAddressSpace();
  if (free_bytes == INT64_MAX) return requested_bytes;
  if (free_bytes < kMinFreeAddressSpaceBytes) {
    return InvalidArgumentError(
        "RLIMIT_AS or RLIMIT_DATA leaves %dMiB of address space after the cache; expected at least "
        "%dMiB, so raise the limit or pass a smaller --cache_size",
        free_bytes >> 20, kMinFreeAddressSpaceBytes >> 20);
  }
  const int64_t reserved_bytes = Min(requested_bytes, free_bytes / 4);
  ReserveAddressSpace(reserved_bytes);
  return reserved_bytes;
}

class GrpcServerImpl final : public GrpcServer {
 public:
  GrpcServerImpl(Engine& engine, Metrics& metrics, const Options& options)
      : memory_budget_(options.limits.queue_bytes, options.limits.single_call_bytes),
        handlers_(engine, metrics,
                  [this, on_lost_device = options.on_lost_device](const absl::Status& status) {
                    spdlog::critical("{}; every sequence is lost", std::string(status.message()));
                    ReportStopping();
                    if (on_lost_device) on_lost_device();
                  }) {}

  absl::Status StartListening(const Options& options, int spare_core_count) {
    const TransportLimits& limits = options.limits;
    ATTND_ASSIGN_OR_RETURN(const int64_t buffer_bytes,
                           ReserveReceiveBuffers(limits.receive_buffer_bytes));
    ATTND_ASSIGN_OR_RETURN(shm_server_,
                           ShmServer::Start(options.shm_socket,
                                            {.region_bytes = limits.region_bytes,
                                             .total_region_bytes = limits.total_region_bytes,
                                             .spare_core_count = spare_core_count,
                                             .max_connection_count = limits.shm_connection_count},
                                            handlers_, memory_budget_));
    service_ = std::make_unique<GrpcService>(handlers_, memory_budget_, options.auth_tokens,
                                             shm_server_.get());
    ATTND_RETURN_IF_ERROR(
        main_listener_.Start(options.address, options.tls, service_.get(), buffer_bytes));
    if (!options.health_address.empty()) {
      ATTND_RETURN_IF_ERROR(health_listener_.Start(options.health_address, /*tls_paths=*/{},
                                                   /*service=*/nullptr, kHealthPortBufferBytes));
    }
    std::vector<Acceptor::Port> ports;
    main_listener_.AppendPorts(/*can_use_reserved_descriptors=*/false, ports);
    health_listener_.AppendPorts(/*can_use_reserved_descriptors=*/true, ports);
    acceptor_.emplace(std::move(ports), [this](bool is_accepting) { SetAccepting(is_accepting); });
    return absl::OkStatus();
  }

  bool Drain(std::chrono::milliseconds timeout) override {
    ReportStopping();
    return handlers_.inflight_counter().Drain(timeout);
  }

  const std::string& address() const override { return main_listener_.address(); }
  const std::string& health_address() const override { return health_listener_.address(); }

 private:
  void ReportStopping() {
    main_listener_.ReportStopping();
    health_listener_.ReportStopping();
  }

  void SetAccepting(bool is_accepting) {
    main_listener_.SetServing(is_accepting);
    health_listener_.SetServing(is_accepting);
    if (is_accepting) return;
    if (const auto suffix = log_limiter_.Admit())
      spdlog::error("rejecting new connections until file descriptors are free{}", *suffix);
  }

  // Destruction runs in reverse order: it stops accepting connections, ends the gRPC calls, and
  // then ends the shared-memory connections.
  LogLimiter log_limiter_{1};
  RequestMemoryBudget memory_budget_;
  Handlers handlers_;
  std::unique_ptr<ShmServer> shm_server_;
  std::unique_ptr<GrpcService> service_;
  GrpcListener health_listener_;
  GrpcListener main_listener_;
  std::optional<Acceptor> acceptor_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const Options& options,
                                                              Engine& engine, Metrics& metrics) {
  const bool is_secured = !options.tls.cert.empty() && options.auth_tokens != nullptr;
  ATTND_RETURN_IF_ERROR(
      ValidateListenAddress("listen", options.address, is_secured || options.allow_insecure));
  if (!options.health_address.empty()) {
    ATTND_RETURN_IF_ERROR(ValidateListenAddress("health_listen", options.health_address,
                                                /*allow_non_loopback=*/true));
  }
  auto server = std::make_unique<GrpcServerImpl>(engine, metrics, options);
  ATTND_RETURN_IF_ERROR(server->StartListening(
      options, GetAvailableCoreCount() - engine.backend_info().thread_count));
  return server;
}

}  // namespace attnd
