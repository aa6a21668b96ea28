#include "server/metrics/engine_gauges.h"

#include "prometheus/metric_family.h"
#include "server/metrics/labels.h"

namespace attnd {
namespace {

class EngineCollector final : public prometheus::Collectable {
 public:
  explicit EngineCollector(Engine& engine) : engine_(engine) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const int64_t queued_call_count = engine_.queued_job_count();
    const absl::StatusOr<ServerInfo> info = engine_.GetInfo();
    const absl::StatusOr<EngineUsage> usage = engine_.GetUsage();
    if (!info.ok() || !usage.ok()) return {};
    const PrefixCacheInfo& prefixes = info->prefixes;
    const TierInfo& tiers = info->tiers;
    std::vector<prometheus::MetricFamily> families = {
        BuildGaugeFamily("attnd_pages_used", "KV cache pages in use by sequences",
                         info->used_pages),
        BuildGaugeFamily("attnd_pages_free",
                         "Free KV cache capacity, in units of the largest page of any model",
                         info->free_pages),
        BuildGaugeFamily("attnd_cache_bytes", "Total KV cache capacity", info->cache_bytes),
        BuildGaugeFamily("attnd_cache_free_bytes", "KV cache bytes not in use by any sequence",
                         info->free_bytes),
        BuildGaugeFamily("attnd_sequences", "Live sequences", info->sequences),
        BuildGaugeFamily("attnd_models", "Registered models", info->models),
        BuildGaugeFamily("attnd_queued_calls", "Calls that are queued or running",
                         queued_call_count),
        BuildGaugeFamily("attnd_prefix_idle_bytes",
                         "Bytes of cached prefixes not in use by any sequence",
                         prefixes.idle_bytes),
        BuildCounterFamily("attnd_prefix_evicted_bytes_total",
                           "Bytes evicted from the prefix cache", prefixes.evicted_bytes),
        BuildCounterFamily("attnd_compacted_bytes_total", "Bytes of pages relocated by compaction",
                           usage->relocated_bytes),
        BuildCounterFamily("attnd_expired_pins_total", "Pinned prefixes whose leases expired",
                           usage->expired_pin_count),
        BuildCounterFamily("attnd_expired_block_pools_total", "Block pools whose leases expired",
                           usage->expired_block_pool_count),
        BuildGaugeFamily("attnd_device_capacity_bytes", "KV cache capacity of the device",
                         tiers.device_capacity),
        BuildTierBytesFamily(tiers),
        BuildTransferFamily("attnd_moved_bytes_total",
                            "KV bytes transferred between tiers or servers", tiers,
                            [](const Traffic& transfer_stats) {
                              return static_cast<double>(transfer_stats.bytes);
                            }),
        BuildTransferFamily(
            "attnd_move_seconds_total", "Time spent transferring KV between tiers or servers",
            tiers, [](const Traffic& transfer_stats) { return ToSeconds(transfer_stats.time); })};
    families.append_range(BuildLabelledGauges(*usage));
    return families;
  }

 private:
  // These families have series only for existing models and tenants, so the limits on models and
  // tenants bound their cardinality.
  static std::vector<prometheus::MetricFamily> BuildLabelledGauges(const EngineUsage& usage) {
    constexpr auto kGauge = prometheus::MetricType::Gauge;
    prometheus::MetricFamily sequences{"attnd_model_sequences", "Live sequences per model", kGauge};
    prometheus::MetricFamily pins{"attnd_model_pins", "Pinned prefixes per model", kGauge};
    prometheus::MetricFamily pools{"attnd_model_block_pools", "Block pools per model", kGauge};
    prometheus::MetricFamily bytes{"attnd_tenant_cache_bytes", "KV cache bytes in use per tenant",
                                   kGauge};
    prometheus::MetricFamily quotas{"attnd_tenant_quota_bytes", "KV cache quota per tenant",
                                    kGauge};
    const auto add_series = [](prometheus::MetricFamily& family, const ModelKey& key,
                               int64_t value) {
      prometheus::ClientMetric& metric = family.metric.emplace_back();
      for (const auto& [name, text] : AddKeyLabels(key)) metric.label.push_back({name, text});
      metric.gauge.value = static_cast<double>(value);
    };
    for (const auto& [key, sequence_count, pin_count, block_pool_count] : usage.models) {
      add_series(sequences, key, sequence_count);
      add_series(pins, key, pin_count);
      add_series(pools, key, block_pool_count);
    }
    for (const auto& [tenant, cache_bytes, quota_bytes] : usage.tenants) {
      add_series(bytes, {tenant}, cache_bytes);
      if (quota_bytes < INT64_MAX) add_series(quotas, {tenant}, quota_bytes);
    }
    return {sequences, pins, pools, bytes, quotas};
  }

  static prometheus::MetricFamily BuildGaugeFamily(const char* name, const char* help,
                                                   int64_t value) {
    prometheus::ClientMetric metric;
    metric.gauge.value = static_cast<double>(value);
    return {name, help, prometheus::MetricType::Gauge, {metric}};
  }

  static prometheus::MetricFamily BuildCounterFamily(const char* name, const char* help,
                                                     int64_t value) {
    prometheus::ClientMetric metric;
    metric.counter.value = static_cast<double>(value);
    return {name, help, prometheus::MetricType::Counter, {metric}};
  }

  static prometheus::MetricFamily BuildTierBytesFamily(const TierInfo& tiers) {
    prometheus::MetricFamily family{"attnd_tier_bytes", "Bytes of KV cache pages per tier",
                                    prometheus::MetricType::Gauge};
    for (const auto& [tier, bytes] :
         {std::pair("device", tiers.device_bytes), std::pair("host", tiers.host_bytes)})
      family.metric.push_back({.label = {{"tier", tier}}, .gauge = {static_cast<double>(bytes)}});
    return family;
  }

  static prometheus::MetricFamily BuildTransferFamily(const char* name, const char* help,
                                                      const TierInfo& tiers,
                                                      double (*get_value)(const Traffic&)) {
    prometheus::MetricFamily family{name, help, prometheus::MetricType::Counter};
    for (const auto& [direction, transfer_stats] :
         {std::pair("to_host", tiers.to_host), std::pair("to_device", tiers.to_device),
          std::pair("export", tiers.exported), std::pair("import", tiers.imported)}) {
      family.metric.push_back(
          {.label = {{"direction", direction}}, .counter = {get_value(transfer_stats)}});
    }
    return family;
  }

  Engine& engine_;
};

}  // namespace

std::shared_ptr<prometheus::Collectable> CreateEngineCollector(Engine& engine) {
  return std::make_shared<EngineCollector>(engine);
}

}  // namespace attnd
