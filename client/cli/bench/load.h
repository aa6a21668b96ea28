// The load test of `attnctl bench`: many clients that send steps concurrently.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "client/cli/bench/workload.h"

namespace attnd {

// Counts latencies in logarithmic buckets about 1% wide, so its size does not grow with the
// number of samples.
class LatencyHistogram {
 public:
  // Maps a bucket's upper bound in milliseconds, a power of two, to its number of samples.
  using CoarseBuckets = std::map<double, int64_t>;

  void Add(std::chrono::duration<double> latency);
  void Merge(const LatencyHistogram& other);

  int64_t count() const { return count_; }
  // Returns the upper bound of the bucket that contains the quantile, or 0 if there are no samples.
  double GetQuantileMs(double quantile) const;
  // The counts are not cumulative. Empty buckets between the first and the last are included.
  CoarseBuckets GetCoarseBuckets() const;

 private:
  std::map<int, int64_t> counts_by_bucket_;
  int64_t count_ = 0;
};

// The combined results of all clients of one workload.
struct LoadResult {
  Workload workload;
  // Measured from each step's scheduled time, so a delay behind the client's earlier steps counts.
  LatencyHistogram latencies;
  int64_t rejected_count = 0;  // The number of steps that failed with RESOURCE_EXHAUSTED.
  double elapsed_seconds = 0;
};

struct LoadOptions {
  std::function<absl::StatusOr<Client>()> connect;  // Opens a new connection on each call.
  std::chrono::nanoseconds duration;
  const std::atomic<bool>* is_interrupted;  // Ends the test early when set. Must not be null.
};

// Runs the workloads concurrently, and returns one result for each. Every client has its own
// connection, thread, model and sequences. Prints progress to standard error.
absl::StatusOr<std::vector<LoadResult>> RunLoadTest(std::span<const Workload> workloads,
                                                    const LoadOptions& options);

}  // namespace attnd
