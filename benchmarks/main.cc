// attnd_bench times workloads on an in-process engine, and optionally through a server, and
// compares them with the machine's roofline. It prints tab-separated values, which native.py reads.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <iostream>
#include <ranges>

#include "absl/flags/flag.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "benchmarks/roofline.h"
#include "benchmarks/unary.h"
#include "client/cli/bench/workload_runner.h"
#include "common/flags/command_line.h"
#include "common/status.h"
#include "kernels/backend_factory.h"
#include "nlohmann/json.hpp"
#include "server/engine/engine.h"

ABSL_FLAG(std::string, server, "", "Also time each workload through the server at this address");
ABSL_FLAG(bool, unary, false, "Also time --server through unary gRPC calls");
ABSL_FLAG(bool, piped, false,
          "Read one workload per line from standard input, and add its shape to its row as JSON");
ABSL_FLAG(std::string, backend, "cpu", "The in-process backend: cpu or vulkan");
ABSL_FLAG(std::string, device, "", "The same as the server's --device");
ABSL_FLAG(std::string, kernels, "", "The same as the server's --kernels");
ABSL_FLAG(int64_t, page_tokens, 0, "Tokens per page; 0 for the backend's default");
ABSL_FLAG(int, threads, 0, "The number of threads; 0 for one per core");
ABSL_FLAG(bool, batch_invariant, false, "The same as the server's --batch_invariant");
ABSL_FLAG(bool, slices, true, "Split long steps into micro-batches, as the server does");
ABSL_FLAG(int, rounds, 5, "The number of rounds; each measures the roofline and then the workload");
ABSL_FLAG(absl::Duration, duration, absl::Milliseconds(300),
          "How long each round repeats the step");

namespace attnd {
namespace {

constexpr int64_t kDevicePoolBytes = int64_t{4} << 30;

// One measurement of a workload, and of the roofline just before it.
struct RoundResult {
  StepMeasurement step;
  double peak_bytes_per_second = 0;
  double peak_flops_per_second = 0;  // 0 if it is unknown.
  int64_t copy_count = 0;
  // On a GPU, the mean device time of the attention and merge kernels. On a CPU, the step's time.
  double attention_seconds = 0;

  // The time that the step would take if only bandwidth or arithmetic limited it.
  double GetRooflineSeconds() const {
    const double compute_seconds =
        peak_flops_per_second > 0 ? step.flops / peak_flops_per_second : 0;
    return std::max(step.total_bytes / peak_bytes_per_second, compute_seconds);
  }
  double GetRooflineFraction() const { return GetRooflineSeconds() / attention_seconds; }
};

// A connection to --server over one transport.
struct TransportClient {
  std::string column_name;
  Client client;
};

// The column name and the text of each cell.
using TableRow = std::vector<std::pair<std::string, std::string>>;

std::string FormatDecimal(double value, int decimal_places) {
  return absl::StrFormat("%.*f", decimal_places, value);
}
std::string FormatAsMilliseconds(double seconds) { return FormatDecimal(seconds * 1e3, 5); }

// Runs the step once on each copy, which also faults in the memory of its pages.
absl::Status WarmUp(WorkloadRunner& runner) {
  for (int64_t i = 0; i < runner.copy_count(); ++i) {
    ATTND_RETURN_IF_ERROR(runner.RunStep().status());
    ATTND_RETURN_IF_ERROR(runner.RollBackSteps());
  }
  return absl::OkStatus();
}

// Returns the round with the median fraction of the roofline. A shared machine's speed varies over
// time, so each round measures the roofline again.
absl::StatusOr<RoundResult> MeasureMedianRound(
    const Client& client, const Backend& backend, const Workload& workload,
    const std::function<void(RoundResult&)>& measure_roofline) {
  ATTND_ASSIGN_OR_RETURN(WorkloadRunner runner, WorkloadRunner::Create(client, workload));
  const auto duration = absl::ToChronoNanoseconds(absl::GetFlag(FLAGS_duration));
  ATTND_RETURN_IF_ERROR(WarmUp(runner));
  std::vector<RoundResult> rounds(std::max(1, absl::GetFlag(FLAGS_rounds)));
  for (RoundResult& round : rounds) {
    measure_roofline(round);
    const std::optional<DeviceTimes> before = backend.device_times();
    ATTND_ASSIGN_OR_RETURN(round.step, runner.MeasureSteps(duration));
    round.copy_count = runner.copy_count();
    round.attention_seconds = round.step.step_seconds;
    if (const std::optional<DeviceTimes> after = backend.device_times(); before && after) {
      const std::chrono::duration<double> device_time = after->attention - before->attention;
      round.attention_seconds = device_time.count() / static_cast<double>(round.step.step_count);
    }
  }
  ATTND_RETURN_IF_ERROR(runner.DeleteModel());
  std::ranges::sort(rounds, {}, &RoundResult::GetRooflineFraction);
  return rounds[rounds.size() / 2];
}

// Returns no clients if --server is not set.
absl::StatusOr<std::vector<TransportClient>> ConnectOverEachTransport() {
  const std::string address = absl::GetFlag(FLAGS_server);
  std::vector<TransportClient> transports;
  if (address.empty()) return transports;
  ATTND_ASSIGN_OR_RETURN(const Client shm_client, Client::Connect(address));
  if (shm_client.SharesMemory()) transports.push_back({"shared_ms", shm_client});
  ATTND_ASSIGN_OR_RETURN(const Client stream_client,
                         Client::Connect(address, {.shared_memory = false}));
  transports.push_back({"stream_ms", stream_client});
  if (!absl::GetFlag(FLAGS_unary)) return transports;
  ATTND_ASSIGN_OR_RETURN(const Client unary_client, ConnectWithUnaryCalls(address));
  transports.push_back({"unary_ms", unary_client});
  return transports;
}

// Adds the step's time over each transport to `row`. All transports use the same sequences.
absl::Status TimeTransports(const Workload& workload, std::span<const TransportClient> transports,
                            TableRow& row) {
  if (transports.empty()) return absl::OkStatus();
  const auto duration =
      absl::ToChronoNanoseconds(absl::GetFlag(FLAGS_duration) * absl::GetFlag(FLAGS_rounds));
  ATTND_ASSIGN_OR_RETURN(WorkloadRunner runner,
                         WorkloadRunner::Create(transports[0].client, workload));
  ATTND_RETURN_IF_ERROR(WarmUp(runner));
  for (const auto& [index, transport] : std::views::enumerate(transports)) {
    if (index > 0) ATTND_RETURN_IF_ERROR(runner.SwitchClient(transport.client));
    ATTND_ASSIGN_OR_RETURN(const StepMeasurement step, runner.MeasureSteps(duration));
    row.emplace_back(transport.column_name, FormatAsMilliseconds(step.step_seconds));
  }
  return runner.DeleteModel();
}

TableRow MakeTableRow(const Workload& workload, const RoundResult& round) {
  return {{"ms", FormatAsMilliseconds(round.step.step_seconds)},
          {"kernel_ms", FormatAsMilliseconds(round.step.kernel_seconds)},
          {"attend_ms", FormatAsMilliseconds(round.attention_seconds)},
          {"of_roof", FormatDecimal(round.GetRooflineFraction(), 3)},
          {"roof_GB/s", FormatDecimal(round.peak_bytes_per_second / 1e9, 1)},
          {"roof_GFLOP/s", FormatDecimal(round.peak_flops_per_second / 1e9, 0)},
          {"roof_ms", FormatAsMilliseconds(round.GetRooflineSeconds())},
          {"workload", workload.name}};
}

// Describes the workload so that another program can do the same work. The keys are the fields of
// WorkloadShape in native.py. Booleans are 0 or 1.
std::string FormatShapeAsJson(const Workload& workload, const RoundResult& round,
                              int thread_count) {
  std::vector<int64_t> cached_lengths;
  std::vector<int64_t> query_lengths;
  for (int64_t i = 0; i < workload.sequence_count; ++i) {
    cached_lengths.push_back(workload.GetQueryPositions(i).begin);
    query_lengths.push_back(workload.GetQueryPositions(i).size());
  }
  constexpr const char* kCallKindNames[] = {"step", "append", "stateless"};
  const Layer& layer = workload.layer;
  const nlohmann::ordered_json shape = {
      {"call", kCallKindNames[static_cast<int>(workload.call_kind)]},
      {"cached", cached_lengths},
      {"new", query_lengths},
      {"shared", workload.shared_prefix_tokens},
      {"tree", int{workload.is_tree}},
      {"mask", workload.mask_type ? std::string(GetTypeName(*workload.mask_type)) : ""},
      {"type", std::string(GetTypeName(workload.kv_type))},
      {"q_heads", layer.q_heads},
      {"kv_heads", layer.kv_heads},
      {"dim", layer.qk_dim},
      {"v_dim", layer.v_dim.value_or(layer.qk_dim)},
      {"latent", int{layer.v_from_k}},
      {"window", layer.window.value_or(0)},
      {"chunk", layer.chunk.value_or(0)},
      {"softcap", layer.softcap.value_or(0)},
      {"alibi", int{!layer.alibi_slopes.empty()}},
      {"sinks", int{!layer.sinks.empty()}},
      {"sinks_per_step", int{layer.sinks_per_step}},
      {"copies", round.copy_count},
      {"threads", thread_count},
      {"tensor_bytes", static_cast<int64_t>(round.step.tensor_bytes)}};
  return shape.dump();
}

void PrintTableRow(const TableRow& row, bool should_print_header) {
  if (should_print_header) absl::PrintF("%s\n", absl::StrJoin(std::views::keys(row), "\t"));
  absl::PrintF("%s\n", absl::StrJoin(std::views::values(row), "\t"));
  (void)std::fflush(stdout);
}

absl::Status RunBenchmarks(std::vector<std::string> workload_specs) {
  if (workload_specs.empty()) {
    for (const Workload& workload : GetStandardWorkloads()) workload_specs.push_back(workload.name);
  }
  const bool is_cpu = absl::GetFlag(FLAGS_backend) == "cpu";
  ATTND_ASSIGN_OR_RETURN(
      std::unique_ptr<Backend> owned_backend,
      MakeBackend(absl::GetFlag(FLAGS_backend),
                  {.pool_bytes = is_cpu ? GetAvailableMemoryBytes() / 2 : kDevicePoolBytes,
                   .page_tokens = absl::GetFlag(FLAGS_page_tokens),
                   .thread_count = absl::GetFlag(FLAGS_threads),
                   .device = absl::GetFlag(FLAGS_device),
                   .kernels = absl::GetFlag(FLAGS_kernels),
                   .batch_invariant = absl::GetFlag(FLAGS_batch_invariant)}));
  Backend& backend = *owned_backend;
  const BackendInfo info = backend.info();
  ATTND_ASSIGN_OR_RETURN(const double device_bytes_per_second,
                         is_cpu ? 0 : MeasureDeviceBytesPerSecond(backend));
  ATTND_ASSIGN_OR_RETURN(HostMemory buffer, MapHostMemory(CpuRoofline::kBufferBytes));
  const CpuRoofline roofline(info.kernels, info.thread_count, std::move(buffer));
  EngineOptions options;
  if (!absl::GetFlag(FLAGS_slices)) options.scheduler.micro_batch_cost = 1e30;
  ATTND_ASSIGN_OR_RETURN(const Client client, Client::Over(std::make_shared<Engine>(
                                                  std::move(owned_backend), std::move(options))));
  ATTND_ASSIGN_OR_RETURN(const std::vector<TransportClient> transports, ConnectOverEachTransport());

  const bool is_piped = absl::GetFlag(FLAGS_piped);
  std::string line;
  for (size_t i = 0; is_piped ? !std::getline(std::cin, line).fail() : i < workload_specs.size();
       ++i) {
    ATTND_ASSIGN_OR_RETURN(const Workload workload,
                           ParseWorkload(is_piped ? line : workload_specs[i]));
    const auto measure_roofline = [&](RoundResult& round) {
      round.peak_flops_per_second = roofline.MeasureFlopsPerSecond(workload.kv_type);
      round.peak_bytes_per_second =
          is_cpu ? roofline.MeasureBytesPerSecond() : device_bytes_per_second;
    };
    ATTND_ASSIGN_OR_RETURN(const RoundResult round,
                           MeasureMedianRound(client, backend, workload, measure_roofline));
    TableRow row = MakeTableRow(workload, round);
    ATTND_RETURN_IF_ERROR(TimeTransports(workload, transports, row));
    if (is_piped) row.emplace_back("shape", FormatShapeAsJson(workload, round, info.thread_count));
    PrintTableRow(row, /*should_print_header=*/i == 0);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  const absl::Status status = attnd::RunBenchmarks(
      attnd::ParseCommandLine(argc, argv, "times workloads: attnd_bench [WORKLOAD...]"));
  if (!status.ok()) absl::FPrintF(stderr, "attnd_bench: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
