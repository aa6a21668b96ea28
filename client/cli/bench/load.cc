#include "client/cli/bench/load.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <cmath>
#include <deque>
#include <random>
#include <thread>

#include "client/cli/bench/workload_runner.h"
#include "common/status.h"

namespace attnd {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Bucket i of a LatencyHistogram has an upper bound of 2^(i / kBucketsPerDoubling) ms.
constexpr int kBucketsPerDoubling = 64;
// Each client takes a model, a connection and a thread on the server.
constexpr int64_t kMaxClients = 900;
// A decode workload truncates only after this many new tokens, so that nearly every call is a step.
constexpr int64_t kMaxTokensBeforeTruncation = 32;
// How often a sleeping thread checks whether the test has ended.
constexpr std::chrono::milliseconds kPollInterval{50};

// The state that all client threads share.
struct LoadState {
  Clock::time_point start_time;
  std::atomic<bool> should_stop = false;
  std::atomic<int64_t> completed_step_count = 0;
};

struct LoadClient {
  size_t workload_index;
  WorkloadRunner runner;
  LoadResult result;
  absl::Status status;

  // Sends steps until `state.should_stop` is set. With a rate, steps are scheduled by a Poisson
  // process that is independent of the replies (open loop). Otherwise each step follows the
  // previous reply (closed loop).
  absl::Status SendSteps(const Workload& workload, LoadState& state, uint64_t seed) {
    prctl(PR_SET_TIMERSLACK, 1);  // The default timer slack would add 50 µs to each latency.
    std::mt19937_64 random(seed);
    std::exponential_distribution<double> interarrival_seconds(
        static_cast<double>(Max(1, workload.steps_per_second)) /
        static_cast<double>(Max(1, workload.client_count)));
    Clock::time_point scheduled_time = state.start_time;
    while (true) {
      if (workload.steps_per_second > 0) {
        scheduled_time +=
            std::chrono::round<Clock::duration>(Seconds(interarrival_seconds(random)));
      } else {
        scheduled_time = Clock::now();
      }
      while (!state.should_stop && Clock::now() < scheduled_time)
        std::this_thread::sleep_until(std::min(scheduled_time, Clock::now() + kPollInterval));
      if (state.should_stop) return absl::OkStatus();
      const absl::Status step_status = runner.RunStep().status();
      if (absl::IsResourceExhausted(step_status)) {
        ++result.rejected_count;
      } else {
        ATTND_RETURN_IF_ERROR(step_status);
        result.latencies.Add(Clock::now() - scheduled_time);
        ++state.completed_step_count;
      }
      ATTND_RETURN_IF_ERROR(runner.RollBackSteps(kMaxTokensBeforeTruncation));
    }
  }
};

// Prints progress to standard error. On a terminal it rewrites one line; otherwise it prints a
// line every ten seconds.
class ProgressPrinter {
 public:
  ~ProgressPrinter() {
    if (is_terminal_) absl::FPrintF(stderr, "%s", kClearLine);
  }

  void Print(const std::string& text) {
    if (Clock::now() < next_print_time_) return;
    next_print_time_ = Clock::now() + std::chrono::milliseconds(is_terminal_ ? 250 : 10'000);
    absl::FPrintF(stderr, "%s%s%s", is_terminal_ ? kClearLine : "", text, is_terminal_ ? "" : "\n");
  }

 private:
  static constexpr const char* kClearLine = "\r\x1b[K";

  const bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point next_print_time_;
};

// Adds every workload's clients to `clients`. After an error, the caller must still clean up those
// that were added.
absl::Status CreateClients(std::span<const Workload> workloads, const LoadOptions& options,
                           ProgressPrinter& progress, std::deque<LoadClient>& clients) {
  int64_t total_client_count = 0;
  for (const Workload& workload : workloads) total_client_count += Max(1, workload.client_count);
  ATTND_RETURN_IF_ERROR(CheckRange("the number of clients", total_client_count, 1, kMaxClients));
  for (size_t workload_index = 0; workload_index < workloads.size(); ++workload_index) {
    const Workload& workload = workloads[workload_index];
    for (int64_t i = 0; i < Max(1, workload.client_count); ++i) {
      if (*options.is_interrupted) return absl::CancelledError("interrupted");
      progress.Print(
          absl::StrFormat("preparing client %d of %d", clients.size() + 1, total_client_count));
      ATTND_ASSIGN_OR_RETURN(const Client client, options.connect());
      ATTND_ASSIGN_OR_RETURN(WorkloadRunner runner, WorkloadRunner::Create(client, workload));
      clients.push_back({workload_index, std::move(runner)});
    }
  }
  return absl::OkStatus();
}

// Runs each client on a thread until the duration ends, a client fails or the test is interrupted.
void RunClients(std::span<const Workload> workloads, const LoadOptions& options,
                ProgressPrinter& progress, std::deque<LoadClient>& clients) {
  LoadState state{.start_time = Clock::now()};
  const auto get_elapsed_seconds = [&] { return Seconds(Clock::now() - state.start_time).count(); };
  std::vector<std::jthread> threads;
  threads.reserve(clients.size());
  for (LoadClient& client : clients) {
    threads.emplace_back([&, seed = threads.size()] {
      client.status = client.SendSteps(workloads[client.workload_index], state, seed);
      client.result.elapsed_seconds = get_elapsed_seconds();
      if (!client.status.ok()) state.should_stop = true;
    });
  }
  const Clock::time_point end_time = state.start_time + options.duration;
  while (!state.should_stop && !*options.is_interrupted && Clock::now() < end_time) {
    std::this_thread::sleep_until(std::min(end_time, Clock::now() + kPollInterval));
    progress.Print(absl::StrFormat("%.0f of %.0f s: %d steps", get_elapsed_seconds(),
                                   Seconds(options.duration).count(),
                                   state.completed_step_count.load()));
  }
  state.should_stop = true;
}

}  // namespace

void LatencyHistogram::Add(std::chrono::duration<double> latency) {
  const double latency_ms = std::max(latency.count(), 1e-9) * 1e3;
  ++counts_by_bucket_[static_cast<int>(std::ceil(std::log2(latency_ms) * kBucketsPerDoubling))];
  ++count_;
}

void LatencyHistogram::Merge(const LatencyHistogram& other) {
  for (const auto& [bucket_index, sample_count] : other.counts_by_bucket_)
    counts_by_bucket_[bucket_index] += sample_count;
  count_ += other.count_;
}

double LatencyHistogram::GetQuantileMs(double quantile) const {
  int64_t cumulative_count = 0;
  for (const auto& [bucket_index, sample_count] : counts_by_bucket_) {
    cumulative_count += sample_count;
    if (static_cast<double>(cumulative_count) >= quantile * static_cast<double>(count_))
      return std::exp2(1.0 * bucket_index / kBucketsPerDoubling);
  }
  return 0;
}

LatencyHistogram::CoarseBuckets LatencyHistogram::GetCoarseBuckets() const {
  CoarseBuckets buckets;
  for (const auto& [bucket_index, sample_count] : counts_by_bucket_) {
    const double upper_bound_ms = std::exp2(std::ceil(1.0 * bucket_index / kBucketsPerDoubling));
    while (!buckets.empty() && buckets.rbegin()->first < upper_bound_ms)
      buckets[2 * buckets.rbegin()->first] = 0;
    buckets[upper_bound_ms] += sample_count;
  }
  return buckets;
}

absl::StatusOr<std::vector<LoadResult>> RunLoadTest(std::span<const Workload> workloads,
                                                    const LoadOptions& options) {
  std::deque<LoadClient> clients;
  ProgressPrinter progress;
  absl::Status status = CreateClients(workloads, options, progress, clients);
  if (status.ok()) RunClients(workloads, options, progress, clients);

  std::vector<LoadResult> results;
  results.reserve(workloads.size());
  for (const Workload& workload : workloads) results.push_back({workload});
  for (LoadClient& client : clients) {
    status.Update(client.status);
    status.Update(client.runner.DeleteModel());
    LoadResult& result = results[client.workload_index];
    result.latencies.Merge(client.result.latencies);
    result.rejected_count += client.result.rejected_count;
    result.elapsed_seconds = std::max(result.elapsed_seconds, client.result.elapsed_seconds);
  }
  ATTND_RETURN_IF_ERROR(status);
  return results;
}

}  // namespace attnd
