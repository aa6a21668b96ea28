// The attnd server: defines its flags, and connects the engine, the transports and the metrics.
#include <memory>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/time/time.h"
#include "common/flags/byte_size.h"
#include "common/flags/command_line.h"
#include "common/net/address.h"
#include "common/status.h"
#include "server/engine_factory.h"
#include "server/logging.h"
#include "server/metrics/metrics.h"
#include "server/tenant_setup.h"
#include "server/transport/grpc/grpc_server.h"
#include "server/transport/process_limits.h"
#include "server/transport/shutdown.h"
#include "spdlog/spdlog.h"

namespace attnd {
namespace {

// Collects every occurrence of --models. Abseil keeps only the last one.
std::vector<std::string>& GetModelPaths() {
  static std::vector<std::string> paths;
  return paths;
}

}  // namespace
}  // namespace attnd

ABSL_FLAG(std::string, listen, "127.0.0.1:7411", "Address for gRPC: HOST:PORT or unix:PATH");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:7412",
          "Address for Prometheus metrics at /metrics; empty to disable");
ABSL_FLAG(std::string, health_listen, "",
          "Additional address for gRPC health probes, without TLS; empty to disable");
ABSL_FLAG(std::string, shared_memory, "auto",
          "Socket through which local clients get shared memory: auto, off, or an absolute path");
ABSL_FLAG(attnd::AutoByteSize, shared_memory_size, {},
          "Maximum shared memory for one client's tensors; auto is 1GiB if memory allows");
ABSL_FLAG(attnd::AutoByteSize, shared_memory_total, {},
          "Maximum shared memory in use by all clients, beyond which calls fall back to gRPC; auto "
          "is 2GiB if memory allows");
ABSL_FLAG(std::string, tls_cert, "", "PEM file with the server's certificate chain; enables TLS");
ABSL_FLAG(std::string, tls_key, "", "PEM file with the server's private key");
ABSL_FLAG(std::string, tls_client_ca, "",
          "PEM file with CA certificates; requires clients to present a certificate signed by one");
ABSL_FLAG(std::string, tokens, "",
          "File with lines of TENANT TOKEN [QUOTA]; requires every call to present an auth token");
ABSL_FLAG(bool, insecure, false,
          "Allow a non-loopback listen address without both TLS and auth tokens");
ABSL_FLAG(std::string, backend, "auto", "Attention backend: auto, cpu, vulkan or reference");
ABSL_FLAG(std::string, device, "",
          "Vulkan device: its index in `attnctl devices`, or a substring of its name");
ABSL_FLAG(std::string, kernels, "",
          "Kernel variant: a CPU instruction set, or matrix or scalar for Vulkan; empty for the "
          "fastest");
ABSL_FLAG(attnd::ByteSize, cache_size, {int64_t{8} << 30},
          "Device memory for the KV cache of all models");
ABSL_FLAG(std::string, host_cache_size, "auto",
          "Host memory for an offloaded KV cache, whose active pages are copied to the device: a "
          "size, auto or off");
ABSL_FLAG(attnd::AutoByteSize, queue_size, {},
          "Memory budget for running calls, beyond which new calls are rejected; auto is 1GiB if "
          "memory allows");
ABSL_FLAG(absl::Duration, queue_time, absl::FromChrono(attnd::Scheduler::Options().queue_time),
          "Reject a step whose estimated queue delay exceeds this, if at least 128 steps are ahead "
          "of it");
ABSL_FLAG(int64_t, page_tokens, 0,
          "Tokens per KV cache page: a power of two, or 0 for the backend's default");
ABSL_FLAG(int, threads, 0, "Attention threads; 0 for one per core that the process may use");
ABSL_FLAG(bool, batch_invariant, false,
          "Make outputs bitwise independent of batching, micro-batching and --threads");
ABSL_FLAG(std::vector<std::string>, models, {},
          "Comma-separated JSON files of models to create at start-up; may be repeated")
    .OnUpdate([] { attnd::GetModelPaths().append_range(absl::GetFlag(FLAGS_models)); });
ABSL_FLAG(std::string, log_format, "text", "Log format: text or json");
ABSL_FLAG(absl::Duration, shutdown_timeout, absl::Seconds(20),
          "Maximum time that shutdown waits for running calls");
ABSL_FLAG(absl::Duration, lease, absl::Seconds(60),
          "Time after which a sequence that is neither used nor renewed is released");

namespace attnd {
namespace {

absl::Status ValidateDurationFlags() {
  if (const absl::Duration timeout = absl::GetFlag(FLAGS_shutdown_timeout);
      timeout < absl::ZeroDuration() || timeout > absl::Hours(24)) {
    return InvalidArgumentError("shutdown_timeout is %s; expected 0 to 24h",
                                absl::FormatDuration(timeout));
  }
  if (const absl::Duration queue_time = absl::GetFlag(FLAGS_queue_time);
      queue_time < absl::ZeroDuration() || queue_time > absl::Hours(24)) {
    return InvalidArgumentError("queue_time is %s; expected 0 to 24h",
                                absl::FormatDuration(queue_time));
  }
  if (const absl::Duration lease = absl::GetFlag(FLAGS_lease);
      lease < absl::Milliseconds(100) || lease > absl::Hours(24 * 365)) {
    return InvalidArgumentError("lease is %s; expected 100ms to 8760h",
                                absl::FormatDuration(lease));
  }
  return absl::OkStatus();
}

absl::StatusOr<RequestedMemorySizes> ReadMemoryFlags() {
  const std::string host_cache_size = absl::GetFlag(FLAGS_host_cache_size);
  AutoByteSize host_tier_size{0};
  if (std::string error;
      host_cache_size != "off" && !AbslParseFlag(host_cache_size, &host_tier_size, &error)) {
    return InvalidArgumentError("host_cache_size is %s; expected auto, off or a size such as 32GiB",
                                EscapeForMessage(host_cache_size));
  }
  return RequestedMemorySizes{.host_tier_bytes = host_tier_size.bytes,
                              .has_shared_memory = absl::GetFlag(FLAGS_shared_memory) != "off",
                              .queue_bytes = absl::GetFlag(FLAGS_queue_size).bytes,
                              .region_bytes = absl::GetFlag(FLAGS_shared_memory_size).bytes,
                              .total_region_bytes = absl::GetFlag(FLAGS_shared_memory_total).bytes};
}

// Also constructs `metrics`, whose labels depend on the backend. It must outlive the engine.
absl::StatusOr<EngineWithMemoryPlan> CreateEngineFromFlags(std::unique_ptr<Metrics>& metrics) {
  ATTND_ASSIGN_OR_RETURN(const RequestedMemorySizes memory_sizes, ReadMemoryFlags());
  const auto on_backend_created = [&metrics](const BackendInfo& backend) {
    LogBackend(backend);
    metrics = std::make_unique<Metrics>(backend);
  };
  const auto on_batch = [&metrics](const Batch& batch) { metrics->RecordBatch(batch); };
  const auto on_expiry = [&metrics](int64_t sequence_count) {
    metrics->RecordExpiredSequences(sequence_count);
    spdlog::warn("the leases of {} sequences expired", sequence_count);
  };
  return CreateEngine(
      {.backend_name = absl::GetFlag(FLAGS_backend),
       .backend_options = {.pool_bytes = absl::GetFlag(FLAGS_cache_size).bytes,
                           .page_tokens = absl::GetFlag(FLAGS_page_tokens),
                           .thread_count = absl::GetFlag(FLAGS_threads),
                           .device = absl::GetFlag(FLAGS_device),
                           .kernels = absl::GetFlag(FLAGS_kernels),
                           .batch_invariant = absl::GetFlag(FLAGS_batch_invariant)},
       .memory_sizes = memory_sizes,
       .engine_options = {.lease = absl::ToChronoMilliseconds(absl::GetFlag(FLAGS_lease)),
                          .scheduler = {.on_batch = on_batch,
                                        .queue_time = absl::ToChronoMilliseconds(
                                            absl::GetFlag(FLAGS_queue_time))},
                          .on_expiry = on_expiry,
                          .on_model_created = LogModelCreation},
       .on_device_skipped = LogSkippedDevice,
       .on_backend_created = on_backend_created});
}

// Returns after a shutdown signal, or if start-up fails.
absl::Status RunServer() {
  ShutdownHandler shutdown;
  ConfigureServerProcess();
  ATTND_RETURN_IF_ERROR(ValidateDurationFlags());

  std::unique_ptr<Metrics> metrics;
  ATTND_ASSIGN_OR_RETURN(const EngineWithMemoryPlan created, CreateEngineFromFlags(metrics));
  Engine& engine = *created.engine;
  LogMemoryPlan(created.memory_plan);
  ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<AuthTokenFile> auth_tokens,
                         SetUpTenants(engine, GetModelPaths(), absl::GetFlag(FLAGS_tokens)));

  ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<GrpcServer> server,
                         GrpcServer::Start({.address = absl::GetFlag(FLAGS_listen),
                                            .allow_insecure = absl::GetFlag(FLAGS_insecure),
                                            .tls = {.ca = absl::GetFlag(FLAGS_tls_client_ca),
                                                    .cert = absl::GetFlag(FLAGS_tls_cert),
                                                    .key = absl::GetFlag(FLAGS_tls_key)},
                                            .auth_tokens = auth_tokens.get(),
                                            .health_address = absl::GetFlag(FLAGS_health_listen),
                                            .shm_socket = absl::GetFlag(FLAGS_shared_memory),
                                            .limits = created.memory_plan.limits,
                                            .on_lost_device = [&] { shutdown.ReportLostDevice(); }},
                                           engine, *metrics));
  std::unique_ptr<MetricsEndpoint> metrics_endpoint;
  if (const std::string address = absl::GetFlag(FLAGS_metrics_listen); !address.empty()) {
    ATTND_ASSIGN_OR_RETURN(metrics_endpoint, MetricsEndpoint::Start(address, *metrics, engine));
    spdlog::info("metrics on http://{}/metrics", ReplacePort(address, metrics_endpoint->port()));
  }
  if (!server->health_address().empty()) spdlog::info("health on {}", server->health_address());
  spdlog::info("listening on {}", server->address());

  shutdown.WaitAndDrain(*server, absl::ToChronoMilliseconds(absl::GetFlag(FLAGS_shutdown_timeout)));
  return absl::OkStatus();
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  const std::vector<std::string> positional_arguments = attnd::ParseCommandLine(
      argc, argv, "stores a language model's KV cache and computes attention over it");
  absl::Status status = attnd::StartLogging(absl::GetFlag(FLAGS_log_format));
  if (!positional_arguments.empty()) {
    status = attnd::InvalidArgumentError("unexpected argument %s; see --help",
                                         attnd::EscapeForMessage(positional_arguments[0]));
  }
  if (status.ok()) status = attnd::RunServer();
  if (!status.ok()) spdlog::error("{}", std::string(status.message()));
  return status.ok() ? 0 : 1;
}
