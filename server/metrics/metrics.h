// The server's Prometheus metrics, and the HTTP endpoint that exposes them.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "kernels/plan/plan_cache.h"
#include "server/engine/engine.h"

namespace attnd {

namespace v1 {
class GetMetricsResponse;
}

// The counters and histograms that are updated as events occur. Each series exists from start-up
// without the labels `model` and `tenant`. A series with those labels is created on first use, for
// a bounded number of models and tenants. Thread-safe.
class Metrics {
 public:
  explicit Metrics(const BackendInfo& backend);
  ~Metrics();

  // `request_latency` is the time from the request's arrival to its reply.
  void RecordStep(Phase phase, const StepReport& report, std::chrono::nanoseconds request_latency);
  void RecordBatch(const Batch& batch) ABSL_LOCKS_EXCLUDED(mutex_);
  void RecordError(const absl::Status& status, const std::string& tenant = "");
  void RecordExpiredSequences(int64_t sequence_count);

  // Writes every series, summed over models and tenants because any tenant can read the result.
  void ExportAggregates(v1::GetMetricsResponse& response) const;

 private:
  friend class MetricsEndpoint;
  struct Series;
  const CascadeOptions cascade_options_;
  std::unique_ptr<Series> series_;
  Mutex mutex_;
  PlanCache<int64_t> saved_key_counts_ ABSL_GUARDED_BY(mutex_);
};

// Serves /metrics over HTTP, with gauges read from the engine at each scrape.
class MetricsEndpoint {
 public:
  // `address` is an IPv4 HOST:PORT. `engine` must outlive the endpoint.
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(const std::string& address,
                                                                Metrics& metrics, Engine& engine);
  ~MetricsEndpoint();

  int port() const;

 private:
  struct HttpServer;
  explicit MetricsEndpoint(std::unique_ptr<HttpServer> http_server);

  std::unique_ptr<HttpServer> http_server_;
};

}  // namespace attnd
