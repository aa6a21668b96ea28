// attnd_wire_bench measures the latency that each transport adds to a step, and compares it with a
// gRPC echo of the same payload. The layer has a sliding window of one key, so that there is almost
// no computation for a transfer to overlap with.
#include <chrono>
#include <vector>

#include "absl/flags/flag.h"
#include "benchmarks/echo.h"
#include "client/cli/bench/workload_runner.h"
#include "common/flags/command_line.h"
#include "common/status.h"
#include "kernels/backend_factory.h"
#include "server/engine/engine.h"

ABSL_FLAG(std::string, server, "127.0.0.1:7411",
          "The address of a server on this machine that uses the CPU backend");

namespace attnd {
namespace {

constexpr int kRoundCount = 15;
constexpr std::chrono::milliseconds kRoundDuration{60};
// The workload has 32 query heads and 8 KV heads, each of 128 bf16 values.
constexpr int64_t kInputBytesPerToken = int64_t{32 + 8 + 8} * 128 * 2;
constexpr int64_t kOutputBytesPerToken = int64_t{32} * 128 * 2;

struct TransportClients {
  Client in_process;
  Client stream;
  Client shm;
};

// Returns the median time of an echo with the payload of a step of `token_count` tokens.
absl::StatusOr<double> MeasureEchoSeconds(EchoClient& echo, int64_t token_count) {
  using std::chrono::steady_clock;
  const std::string input(token_count * kInputBytesPerToken, 'x');
  std::string output(token_count * kOutputBytesPerToken, 'x');
  std::vector<double> seconds;
  const auto end_time = steady_clock::now() + kRoundDuration;
  while (seconds.size() < 3 || steady_clock::now() < end_time) {
    const auto start_time = steady_clock::now();
    ATTND_RETURN_IF_ERROR(echo.RunRoundTrip(input, output));
    seconds.push_back(std::chrono::duration<double>(steady_clock::now() - start_time).count());
  }
  return ComputeMedian(seconds);
}

// Every round measures all transports, so that a change in the machine's speed affects them alike.
absl::Status MeasureAndPrintRow(int64_t token_count, EchoClient& echo,
                                const TransportClients& clients) {
  ATTND_ASSIGN_OR_RETURN(
      const Workload workload,
      ParseWorkload(absl::StrCat("decode-short,cached=0,window=1,new=", token_count)));
  ATTND_ASSIGN_OR_RETURN(WorkloadRunner in_process_runner,
                         WorkloadRunner::Create(clients.in_process, workload));
  ATTND_ASSIGN_OR_RETURN(WorkloadRunner stream_runner,
                         WorkloadRunner::Create(clients.stream, workload));
  ATTND_ASSIGN_OR_RETURN(WorkloadRunner shm_runner, WorkloadRunner::Create(clients.shm, workload));
  std::vector<double> microseconds_by_column[5];
  for (int round = 0; round < kRoundCount; ++round) {
    ATTND_ASSIGN_OR_RETURN(const StepMeasurement in_process,
                           in_process_runner.MeasureSteps(kRoundDuration));
    ATTND_ASSIGN_OR_RETURN(const double echo_seconds, MeasureEchoSeconds(echo, token_count));
    ATTND_ASSIGN_OR_RETURN(const StepMeasurement stream,
                           stream_runner.MeasureSteps(kRoundDuration));
    ATTND_ASSIGN_OR_RETURN(const StepMeasurement shm, shm_runner.MeasureSteps(kRoundDuration));
    int column_index = 0;
    for (const double seconds :
         {in_process.step_seconds, echo_seconds, stream.step_seconds - in_process.step_seconds,
          shm.step_seconds - in_process.step_seconds,
          shm.overhead_seconds - in_process.overhead_seconds}) {
      microseconds_by_column[column_index++].push_back(seconds * 1e6);
    }
  }
  for (WorkloadRunner* runner : {&in_process_runner, &stream_runner, &shm_runner})
    ATTND_RETURN_IF_ERROR(runner->DeleteModel());
  absl::PrintF("%6d", token_count);
  for (const std::vector<double>& microseconds : microseconds_by_column)
    absl::PrintF("%14.1f", ComputeMedian(microseconds));
  absl::PrintF("\n");
  return absl::OkStatus();
}

absl::Status RunWireBenchmark() {
  ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<EchoClient> echo,
                         EchoClient::StartServerAndConnect());
  const std::string address = absl::GetFlag(FLAGS_server);
  ATTND_ASSIGN_OR_RETURN(const Client stream_client,
                         Client::Connect(address, {.shared_memory = false}));
  ATTND_ASSIGN_OR_RETURN(const Client shm_client, Client::Connect(address));
  if (!shm_client.SharesMemory())
    return absl::FailedPreconditionError("cannot connect to " + address + " over shared memory");
  ATTND_ASSIGN_OR_RETURN(const ServerInfo info, shm_client.GetInfo());
  ATTND_ASSIGN_OR_RETURN(
      auto backend,
      MakeBackend("cpu", {.pool_bytes = 1 << 30, .thread_count = static_cast<int>(info.threads)}));
  ATTND_ASSIGN_OR_RETURN(const Client in_process_client, Client::Over(std::make_shared<Engine>(
                                                             std::move(backend), EngineOptions())));
  absl::PrintF(
      "Microseconds, with --threads=%d. \"outside\" is \"shared adds\" without kernel time.\n",
      info.threads);
  absl::PrintF("%6s%14s%14s%14s%14s%14s\n", "tokens", "in-process", "echo", "stream adds",
               "shared adds", "outside");
  const TransportClients clients{in_process_client, stream_client, shm_client};
  for (const int64_t token_count : {1, 64, 2048})
    ATTND_RETURN_IF_ERROR(MeasureAndPrintRow(token_count, *echo, clients));
  return absl::OkStatus();
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  attnd::ParseCommandLine(argc, argv, "measures the latency that each transport adds to a step");
  const absl::Status status = attnd::RunWireBenchmark();
  if (!status.ok()) absl::FPrintF(stderr, "attnd_wire_bench: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
