#include "client/cli/commands/top.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <map>
#include <optional>
#include <ranges>
#include <thread>

#include "client/cli/json.h"
#include "common/status.h"
#include "proto/codec/codec.h"

namespace attnd {
namespace {

// The server exports a latency histogram named attnd_STAGE_seconds for each stage of a step.
constexpr std::array kStageNames = {"queue", "kernel", "request"};

struct MetricsSnapshot {
  v1::GetMetricsResponse metrics;
  std::chrono::steady_clock::time_point time;
};

// The increase of a counter or a histogram between two snapshots.
struct MetricDelta {
  double value = 0;  // For a histogram, the sum of the observations.
  // A histogram's number of observations at or below each upper bound.
  std::map<double, double> cumulative_counts;

  double observation_count() const {
    return cumulative_counts.empty() ? 0 : cumulative_counts.rbegin()->second;
  }

  // Interpolates linearly within a bucket, as Prometheus's histogram_quantile does. The result is
  // at most the last finite bound. Requires at least one observation.
  double EstimateQuantile(double quantile) const {
    const double rank = quantile * observation_count();
    double lower_bound = 0;
    double lower_count = 0;
    for (const auto& [upper_bound, upper_count] : cumulative_counts) {
      if (std::isinf(upper_bound)) break;
      if (upper_count >= rank) {
        return lower_bound +
               (upper_bound - lower_bound) * (rank - lower_count) / (upper_count - lower_count);
      }
      lower_bound = upper_bound;
      lower_count = upper_count;
    }
    return lower_bound;
  }
};

// Computes how metrics changed between two snapshots, which must outlive it.
class MetricsInterval {
 public:
  MetricsInterval(const MetricsSnapshot& start, const MetricsSnapshot& end)
      : start_(start), end_(end) {}

  // Sums the deltas of a metric's series for each value of `label`. Series without that label are
  // summed under the empty string.
  std::map<std::string, MetricDelta> SumByLabel(const std::string& metric_name,
                                                const std::string& label) const {
    std::map<std::string, MetricDelta> deltas;
    for (const auto& [snapshot, sign] : {std::pair(&end_, 1.0), std::pair(&start_, -1.0)}) {
      for (const v1::Series& series : snapshot->metrics.series()) {
        if (series.name() != metric_name) continue;
        MetricDelta& delta =
            deltas[series.labels().contains(label) ? series.labels().at(label) : ""];
        delta.value += sign * series.value();
        for (int i = 0; i < std::min(series.bounds_size(), series.counts_size()); ++i) {
          delta.cumulative_counts[series.bounds(i)] += sign * static_cast<double>(series.counts(i));
        }
      }
    }
    return deltas;
  }

  MetricDelta SumAllSeries(const std::string& metric_name) const {
    return SumByLabel(metric_name, "")[""];
  }

  // Converts an increase over the interval to an increase per second.
  double ComputeRate(double increase) const {
    return increase / std::chrono::duration<double>(end_.time - start_.time).count();
  }

  // Returns a counter's rate for each value of `label`, omitting rates of zero.
  std::map<std::string, double> ComputeRatesByLabel(const std::string& metric_name,
                                                    const std::string& label) const {
    std::map<std::string, double> rates;
    for (const auto& [label_value, delta] : SumByLabel(metric_name, label)) {
      if (delta.value > 0) rates[label_value] = ComputeRate(delta.value);
    }
    return rates;
  }

 private:
  const MetricsSnapshot& start_;
  const MetricsSnapshot& end_;
};

struct StageLatency {
  double p50_ms = 0;
  double p99_ms = 0;
};

struct PhaseActivity {
  double steps_per_second = 0;
  double tokens_per_second = 0;
  // Parallel to kStageNames. An element is unset if its stage had no observations.
  std::array<std::optional<StageLatency>, kStageNames.size()> latencies;
};

// The statistics of one interval, which the text and JSON formats both show.
struct ServerActivity {
  std::map<std::string, PhaseActivity> phases;
  double read_bytes_per_second = 0;
  double flops_per_second = 0;
  double mean_batch_size = 0;
  std::map<std::string, double> error_rates;      // Per second, by status code.
  std::map<std::string, double> rejection_rates;  // Per second, by reason.
};

ServerActivity ComputeActivity(const MetricsInterval& interval) {
  const MetricDelta batch_sizes = interval.SumAllSeries("attnd_batch_size");
  ServerActivity activity{
      .read_bytes_per_second =
          interval.ComputeRate(interval.SumAllSeries("attnd_read_bytes_total").value),
      .flops_per_second = interval.ComputeRate(interval.SumAllSeries("attnd_flops_total").value),
      .mean_batch_size = batch_sizes.value / std::max(1.0, batch_sizes.observation_count()),
      .error_rates = interval.ComputeRatesByLabel("attnd_errors_total", "code"),
      .rejection_rates = interval.ComputeRatesByLabel("attnd_refusals_total", "reason")};
  for (const auto& [phase_name, steps] : interval.SumByLabel("attnd_request_seconds", "phase")) {
    PhaseActivity& phase = activity.phases[phase_name];
    phase.steps_per_second = interval.ComputeRate(steps.observation_count());
    phase.tokens_per_second =
        interval.ComputeRate(interval.SumByLabel("attnd_tokens_total", "phase")[phase_name].value);
    for (const auto& [stage_name, latency] : std::views::zip(kStageNames, phase.latencies)) {
      const MetricDelta seconds =
          interval.SumByLabel(absl::StrCat("attnd_", stage_name, "_seconds"), "phase")[phase_name];
      if (seconds.observation_count() <= 0) continue;
      latency = StageLatency{.p50_ms = seconds.EstimateQuantile(0.5) * 1e3,
                             .p99_ms = seconds.EstimateQuantile(0.99) * 1e3};
    }
  }
  return activity;
}

std::string FormatPhaseTable(const std::map<std::string, PhaseActivity>& phases) {
  std::string text = absl::StrFormat("%28s", "");
  for (const char* stage_name : kStageNames) absl::StrAppendFormat(&text, "%13s, ms", stage_name);
  absl::StrAppendFormat(&text, "\n%-9s%9s%10s", "", "steps/s", "tokens/s");
  for (size_t i = 0; i < kStageNames.size(); ++i)
    absl::StrAppendFormat(&text, "%9s%8s", "p50", "p99");
  for (const auto& [phase_name, phase] : phases) {
    absl::StrAppendFormat(&text, "\n%-9s%9.1f%10.0f", absl::CHexEscape(phase_name),
                          phase.steps_per_second, phase.tokens_per_second);
    for (const std::optional<StageLatency>& latency : phase.latencies) {
      text += latency ? absl::StrFormat("%9.3f%8.3f", latency->p50_ms, latency->p99_ms)
                      : absl::StrFormat("%9s%8s", "-", "-");
    }
  }
  return text;
}

// Returns text such as "NOT_FOUND 2.0/s", or "none".
std::string FormatRates(const std::map<std::string, double>& rates) {
  std::string text;
  for (const auto& [label_value, rate] : rates)
    absl::StrAppendFormat(&text, "%s %.1f/s  ", absl::CHexEscape(label_value), rate);
  return text.empty() ? "none" : text;
}

std::string FormatActivity(const ServerInfo& info, const ServerActivity& activity) {
  const int64_t used_bytes = info.cache_bytes - info.free_bytes;
  return absl::StrFormat(
      "attnd: %s on %s\n\n%s\n\n"
      "cache     %d of %d MiB (%d%%), %d sequences, %d models\n"
      "prefixes  %d MiB idle; %d of %d tokens hit and %d MiB evicted so far\n"
      "device    %.1f GB/s, %.1f GFLOP/s, %.1f sequences per batch\n"
      "errors    %s\n"
      "refusals  %s\n",
      absl::CHexEscape(info.backend), absl::CHexEscape(info.device),
      FormatPhaseTable(activity.phases), used_bytes >> 20, info.cache_bytes >> 20,
      100 * used_bytes / Max(1, info.cache_bytes), info.sequences, info.models,
      info.prefixes.idle_bytes >> 20, info.prefixes.hit_tokens, info.prefixes.asked_tokens,
      info.prefixes.evicted_bytes >> 20, activity.read_bytes_per_second / 1e9,
      activity.flops_per_second / 1e9, activity.mean_batch_size, FormatRates(activity.error_rates),
      FormatRates(activity.rejection_rates));
}

Json ConvertActivityToJson(const ServerInfo& info, const ServerActivity& activity) {
  Json phases = Json::object();
  for (const auto& [phase_name, phase] : activity.phases) {
    Json row = {{"steps_per_s", phase.steps_per_second}, {"tokens_per_s", phase.tokens_per_second}};
    for (size_t i = 0; i < kStageNames.size(); ++i) {
      const std::optional<StageLatency>& latency = phase.latencies[i];
      if (!latency) continue;
      row[absl::StrCat(kStageNames[i], "_p50_ms")] = latency->p50_ms;
      row[absl::StrCat(kStageNames[i], "_p99_ms")] = latency->p99_ms;
    }
    phases[phase_name] = std::move(row);
  }
  return {{"backend", info.backend},
          {"device", info.device},
          {"phases", phases},
          {"cache_bytes", info.cache_bytes},
          {"free_bytes", info.free_bytes},
          {"sequences", info.sequences},
          {"models", info.models},
          {"prefix_idle_bytes", info.prefixes.idle_bytes},
          {"prefix_hit_tokens", info.prefixes.hit_tokens},
          {"prefix_asked_tokens", info.prefixes.asked_tokens},
          {"prefix_evicted_bytes", info.prefixes.evicted_bytes},
          {"read_bytes_per_s", activity.read_bytes_per_second},
          {"flops_per_s", activity.flops_per_second},
          {"mean_batch_size", activity.mean_batch_size},
          {"errors_per_s", activity.error_rates},
          {"refusals_per_s", activity.rejection_rates}};
}

absl::StatusOr<MetricsSnapshot> FetchMetrics(Endpoint& server) {
  MetricsSnapshot snapshot;
  ATTND_RETURN_IF_ERROR(server.CallUnary("GetMetrics", v1::GetMetricsRequest(), snapshot.metrics));
  snapshot.time = std::chrono::steady_clock::now();
  return snapshot;
}

}  // namespace

absl::Status MonitorServer(Endpoint& server, std::chrono::nanoseconds interval,
                           int64_t update_count, bool as_json) {
  constexpr const char* kClearScreen = "\x1b[H\x1b[J";
  const char* const separator = isatty(STDOUT_FILENO) != 0 ? kClearScreen : "\n";
  ATTND_ASSIGN_OR_RETURN(MetricsSnapshot previous, FetchMetrics(server));
  for (int64_t i = 0; update_count == 0 || i < update_count; ++i) {
    std::this_thread::sleep_for(interval);
    ATTND_ASSIGN_OR_RETURN(MetricsSnapshot current, FetchMetrics(server));
    v1::GetInfoResponse info_response;
    ATTND_RETURN_IF_ERROR(server.CallUnary("GetInfo", v1::GetInfoRequest(), info_response));
    const ServerInfo info = Decode(info_response);
    const ServerActivity activity = ComputeActivity(MetricsInterval(previous, current));
    if (as_json) {
      PrintJson(ConvertActivityToJson(info, activity));
    } else {
      absl::PrintF("%s%s", separator, FormatActivity(info, activity));
      (void)std::fflush(stdout);
    }
    previous = std::move(current);
  }
  return absl::OkStatus();
}

}  // namespace attnd
