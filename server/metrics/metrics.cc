#include "server/metrics/metrics.h"

#include <algorithm>
#include <exception>
#include <map>

#include "attnd/v1/attnd.pb.h"
#include "common/mutex.h"
#include "common/status.h"
#include "common/tenant_limit.h"
#include "prometheus/counter.h"
#include "prometheus/exposer.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "proto/api/entry_error.h"
#include "server/metrics/engine_gauges.h"
#include "server/metrics/labels.h"

namespace attnd {
namespace {

using prometheus::Counter;
using prometheus::Histogram;

constexpr int kStatusCodeCount = 17;
constexpr const char* kPhaseNames[] = {"prefill", "decode", "stateless"};  // Indexed by Phase.
constexpr Reason kRejectionReasons[] = {Reason::kCacheFull, Reason::kCanNeverFit, Reason::kQuota,
                                        Reason::kQueueFull};
// These limits bound label cardinality. A labelled model has 52 series for each phase and attention
// type that it uses, and series are never removed. Further models and tenants get no label.
constexpr TenantLimit kLabelledModelLimit{"labelled models", 128};
constexpr int64_t kMaxLabelledTenants = 128;

// Returns six buckets per decade, from 1 µs to 70 s.
Histogram::BucketBoundaries BuildLatencyBuckets() {
  Histogram::BucketBoundaries bounds;
  for (int64_t decade = 1; decade <= 10'000'000; decade *= 10) {
    for (const int64_t tenths : {10, 15, 20, 30, 50, 70}) {
      bounds.push_back(static_cast<double>(decade * tenths) / 1e7);
    }
  }
  return bounds;
}

}  // namespace

struct Metrics::Series {
  struct DeviceHistograms {
    Histogram* queue;
    Histogram* kernel;
  };
  struct StepSeries {
    Histogram* latency = nullptr;
    Counter* token_counter = nullptr;
  };
  // The series of one ModelKey. Each is null until its first use.
  struct KeySeries {
    StepSeries steps[std::size(kPhaseNames)][2];  // [phase][is_windowed]
    Counter* prefix_queried_tokens = nullptr;
    Counter* prefix_hit_tokens = nullptr;
    Counter* prefix_hit_bytes = nullptr;
  };
  using KeyEntry = std::pair<const ModelKey, KeySeries>;

  // These two return the existing series if the name and labels are already registered.
  Counter* AddCounter(const char* name, const char* help, const Labels& labels) const {
    return &prometheus::BuildCounter().Name(name).Help(help).Register(*registry).Add(labels);
  }
  Histogram* AddHistogram(
      const char* name, const char* help, const Labels& labels,
      const Histogram::BucketBoundaries& buckets = BuildLatencyBuckets()) const {
    return &prometheus::BuildHistogram().Name(name).Help(help).Register(*registry).Add(labels,
                                                                                       buckets);
  }
  Labels GetStepLabels(size_t phase, bool is_windowed) const {
    return {{"phase", kPhaseNames[phase]},
            {"backend", backend_name},
            {"attention", is_windowed ? "window" : "full"}};
  }
  Counter* GetErrorCounter(const ModelKey& key, int code) const {
    const std::string name = absl::StatusCodeToString(static_cast<absl::StatusCode>(code));
    return AddCounter("attnd_errors_total", "Failed calls", AddKeyLabels(key, {{"code", name}}));
  }
  Counter* GetRejectionCounter(const ModelKey& key, Reason reason) const {
    return AddCounter("attnd_refusals_total", "Calls rejected for lack of capacity",
                      AddKeyLabels(key, {{"reason", NameOf(reason)}}));
  }

  // Returns the entry for `key`. If too many models or tenants have labels, it falls back to the
  // entry with no model, or to the entry with neither a model nor a tenant.
  KeyEntry& GetKeyEntry(const ModelKey& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (const auto entry = series_by_key.find(key); entry != series_by_key.end()) return *entry;
    auto tenant_entry = model_count_by_tenant.find(key.tenant);
    if (tenant_entry == model_count_by_tenant.end()) {
      if (std::ssize(model_count_by_tenant) > kMaxLabelledTenants) return *series_by_key.find({});
      tenant_entry = model_count_by_tenant.emplace(key.tenant, 0).first;
    }
    int64_t& tenant_model_count = tenant_entry->second;
    if (key.model.empty() ||
        tenant_model_count >=
            kLabelledModelLimit.GetTenantLimit(key.tenant, {tenant_model_count, model_count}))
      return *series_by_key.try_emplace({key.tenant}).first;
    ++tenant_model_count;
    ++model_count;
    return *series_by_key.try_emplace(key).first;
  }

  const StepSeries& GetStepSeries(KeyEntry& entry, size_t phase, bool is_windowed) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    StepSeries& step = entry.second.steps[phase][is_windowed ? 1 : 0];
    if (step.latency != nullptr) return step;
    const Labels labels = AddKeyLabels(entry.first, GetStepLabels(phase, is_windowed));
    step = {AddHistogram("attnd_request_seconds", "Step latency, from request to reply", labels),
            AddCounter("attnd_tokens_total", "Tokens processed by steps, counted once per layer",
                       labels)};
    return step;
  }

  void AddPrefixUsage(KeyEntry& entry, const PrefixUsage& usage) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    KeySeries& series = entry.second;
    if (series.prefix_queried_tokens == nullptr) {
      const Labels labels = AddKeyLabels(entry.first);
      series.prefix_queried_tokens = AddCounter(
          "attnd_prefix_asked_tokens_total", "Prompt tokens looked up in the prefix cache", labels);
      series.prefix_hit_tokens = AddCounter("attnd_prefix_hit_tokens_total",
                                            "Prompt tokens found in the prefix cache", labels);
      series.prefix_hit_bytes = AddCounter("attnd_prefix_hit_bytes_total",
                                           "KV bytes reused from the prefix cache", labels);
    }
    series.prefix_queried_tokens->Increment(static_cast<double>(usage.queried_tokens));
    series.prefix_hit_tokens->Increment(static_cast<double>(usage.hit_tokens));
    series.prefix_hit_bytes->Increment(static_cast<double>(usage.hit_bytes));
  }

  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  std::string backend_name;
  DeviceHistograms device_histograms[std::size(kPhaseNames)][2];  // [phase][is_windowed]
  Histogram* batch_size;
  Counter* bytes_read;
  Counter* bytes_saved;
  Counter* flops;
  Counter* expired_sequences;
  prometheus::Gauge* device_lost;

  Mutex mutex;
  std::map<ModelKey, KeySeries> series_by_key ABSL_GUARDED_BY(mutex);
  // These count the labelled models. The map always contains the unnamed tenant.
  std::map<std::string, int64_t> model_count_by_tenant ABSL_GUARDED_BY(mutex);
  int64_t model_count ABSL_GUARDED_BY(mutex) = 0;
};

Metrics::Metrics(const BackendInfo& backend)
    : cascade_options_(backend.cascade_options), series_(std::make_unique<Series>()) {
  Series& series = *series_;
  const MutexLock lock(series.mutex);
  series.backend_name = backend.name;
  Series::KeyEntry& unlabelled = series.GetKeyEntry({});
  series.AddPrefixUsage(unlabelled, {});
  for (size_t phase = 0; phase < std::size(kPhaseNames); ++phase) {
    for (const bool is_windowed : {false, true}) {
      const Labels labels = series.GetStepLabels(phase, is_windowed);
      series.device_histograms[phase][is_windowed ? 1 : 0] = {
          series.AddHistogram("attnd_queue_seconds", "Time that a step waits in the queue", labels),
          series.AddHistogram("attnd_kernel_seconds",
                              "Device time of the batches that contain a step", labels)};
      series.GetStepSeries(unlabelled, phase, is_windowed);
    }
  }
  const Labels labels{{"backend", backend.name}};
  series.batch_size = series.AddHistogram("attnd_batch_size", "Sequences per batch", labels,
                                          {1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096});
  series.bytes_read =
      series.AddCounter("attnd_read_bytes_total", "KV bytes read by attention batches", labels);
  series.bytes_saved =
      series.AddCounter("attnd_read_bytes_saved_total",
                        "KV bytes not read because sequences shared a prefix", labels);
  series.flops = series.AddCounter("attnd_flops_total",
                                   "Floating-point operations on unmasked query-key pairs", labels);
  series.expired_sequences =
      series.AddCounter("attnd_expired_sequences_total", "Sequences whose leases expired", {});
  series.device_lost = &prometheus::BuildGauge()
                            .Name("attnd_device_lost")
                            .Help("1 if the device has been lost, otherwise 0")
                            .Register(*series.registry)
                            .Add({});
  prometheus::BuildGauge()
      .Name("attnd_start_time_seconds")
      .Help("Server start time, in seconds since the Unix epoch")
      .Register(*series.registry)
      .Add({})
      .SetToCurrentTime();
  for (const Reason reason : kRejectionReasons) series.GetRejectionCounter({}, reason);
  for (int code = 1; code < kStatusCodeCount; ++code) series.GetErrorCounter({}, code);
}

Metrics::~Metrics() = default;

void Metrics::RecordStep(Phase phase, const StepReport& report,
                         std::chrono::nanoseconds request_latency) {
  const auto phase_index = static_cast<size_t>(phase);
  const auto [queue, kernel] = series_->device_histograms[phase_index][report.is_windowed ? 1 : 0];
  queue->Observe(ToSeconds(report.times.queue));
  kernel->Observe(ToSeconds(report.times.kernel));

  const MutexLock lock(series_->mutex);
  Series::KeyEntry& entry = series_->GetKeyEntry(report.key);
  const auto [latency, token_counter] =
      series_->GetStepSeries(entry, phase_index, report.is_windowed);
  latency->Observe(ToSeconds(request_latency));
  token_counter->Increment(static_cast<double>(report.token_count));
  if (report.prefix_usage.queried_tokens > 0) series_->AddPrefixUsage(entry, report.prefix_usage);
}

void Metrics::RecordBatch(const Batch& batch) {
  const LayerSpec& layer = batch.layer;
  double key_count = 0;
  double pair_count = 0;
  for (const BatchEntry& entry : batch.entries) {
    key_count += static_cast<double>(entry.GetVisibleKeys(layer, entry.query_tokens()).size());
    pair_count += static_cast<double>(entry.CountVisiblePairs(layer, entry.query_tokens()));
  }
  series_->batch_size->Observe(static_cast<double>(batch.entries.size()));
  const MutexLock lock(mutex_);
  const auto saved_key_count = static_cast<double>(saved_key_counts_.GetOrCompute(
      layer, batch.entries, [&] { return CountKeysSavedByCascade(batch, cascade_options_); }));
  const auto token_bytes = static_cast<double>(layer.token_bytes());
  series_->bytes_read->Increment((key_count - saved_key_count) * token_bytes);
  series_->bytes_saved->Increment(saved_key_count * token_bytes);
  series_->flops->Increment(pair_count * static_cast<double>(layer.pair_flops()));
}

void Metrics::RecordError(const absl::Status& status, const std::string& tenant) {
  MutexLock lock(series_->mutex);
  const ModelKey& key = series_->GetKeyEntry({tenant}).first;
  lock.Unlock();
  series_->GetErrorCounter(key, status.raw_code())->Increment();
  if (absl::IsDataLoss(status)) series_->device_lost->Set(1);
  if (const std::vector<Fault> entry_errors = FaultsOf(status);
      !entry_errors.empty() && std::ranges::contains(kRejectionReasons, entry_errors[0].reason)) {
    series_->GetRejectionCounter(key, entry_errors[0].reason)->Increment();
  }
}

void Metrics::RecordExpiredSequences(int64_t sequence_count) {
  series_->expired_sequences->Increment(static_cast<double>(sequence_count));
}

void Metrics::ExportAggregates(v1::GetMetricsResponse& response) const {
  for (const prometheus::MetricFamily& family : series_->registry->Collect()) {
    std::map<Labels, v1::Series*> sums;
    for (const prometheus::ClientMetric& metric : family.metric) {
      Labels labels;
      for (const auto& [name, value] : metric.label) {
        if (name != kTenantLabel && name != kModelLabel) labels[name] = value;
      }
      v1::Series*& sum = sums[labels];
      if (sum == nullptr) {
        sum = response.add_series();
        sum->set_name(family.name);
        sum->mutable_labels()->insert(labels.begin(), labels.end());
        for (const auto& bucket : metric.histogram.bucket) {
          sum->add_bounds(bucket.upper_bound);
          sum->add_counts(0);
        }
      }
      // A metric has only one type, so at most one of the three added values is nonzero.
      sum->set_value(sum->value() + metric.counter.value + metric.gauge.value +
                     metric.histogram.sample_sum);
      for (int index = 0; index < sum->counts_size(); ++index)
        sum->set_counts(index,
                        sum->counts(index) + metric.histogram.bucket[index].cumulative_count);
    }
  }
}

struct MetricsEndpoint::HttpServer {
  HttpServer(const std::string& address, Engine& engine)
      : engine_collector(CreateEngineCollector(engine)), exposer(address) {}

  // The exposer holds only a weak pointer to the collector.
  std::shared_ptr<prometheus::Collectable> engine_collector;
  prometheus::Exposer exposer;
};

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(const std::string& address,
                                                                        Metrics& metrics,
                                                                        Engine& engine) {
  std::unique_ptr<HttpServer> http_server;
  try {
    http_server = std::make_unique<HttpServer>(address, engine);
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", EscapeForMessage(address),
                     ": it is in use, or is not an IPv4 HOST:PORT of this machine"));
  }
  http_server->exposer.RegisterCollectable(metrics.series_->registry);
  http_server->exposer.RegisterCollectable(http_server->engine_collector);
  return std::unique_ptr<MetricsEndpoint>(new MetricsEndpoint(std::move(http_server)));
}

MetricsEndpoint::MetricsEndpoint(std::unique_ptr<HttpServer> http_server)
    : http_server_(std::move(http_server)) {}
MetricsEndpoint::~MetricsEndpoint() = default;

int MetricsEndpoint::port() const { return http_server_->exposer.GetListeningPorts().front(); }

}  // namespace attnd
