#include "client/cli/bench/bench.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <utility>

#include "client/cli/bench/load.h"
#include "client/cli/bench/workload_runner.h"
#include "client/cli/json.h"
#include "common/flags/command_line.h"
#include "common/status.h"

namespace attnd {
namespace {

constexpr int64_t kMaxBarWidth = 50;  // The width of a histogram's longest bar, in characters.

std::atomic<bool> is_interrupted = false;

struct ReportCell {
  const char* column_title;
  const char* json_key;
  int decimal_places;  // Applies only to the text format.
  Json value;          // An integer or a floating-point number.
};

// A report with one row per workload. The text format prints each row when it is added, and the
// histograms at the end. The JSON format prints one array at the end.
class BenchReport {
 public:
  explicit BenchReport(bool as_json) : as_json_(as_json) {}

  // Every row must have the same columns.
  void AddRow(const std::string& workload_name, std::initializer_list<ReportCell> cells,
              const LatencyHistogram::CoarseBuckets& histogram = {}) {
    if (as_json_) {
      AddJsonRow(workload_name, cells, histogram);
      return;
    }
    PrintTextRow(workload_name, cells);
    if (!histogram.empty()) AddTextHistogram(workload_name, histogram);
  }

  void Finish() const {
    if (as_json_) {
      PrintJson(json_rows_);
    } else {
      absl::PrintF("%s", histogram_text_);
    }
  }

 private:
  void AddJsonRow(const std::string& workload_name, std::initializer_list<ReportCell> cells,
                  const LatencyHistogram::CoarseBuckets& histogram) {
    Json row = Json::object({{"workload", workload_name}});
    for (const ReportCell& cell : cells) row[cell.json_key] = cell.value;
    for (const auto& [upper_bound_ms, step_count] : histogram)
      row["histogram"].push_back({{"up_to_ms", upper_bound_ms}, {"steps", step_count}});
    json_rows_.push_back(std::move(row));
  }

  void PrintTextRow(const std::string& workload_name, std::initializer_list<ReportCell> cells) {
    std::string header;
    std::string row;
    for (const ReportCell& cell : cells) {
      const int width = std::max(10, static_cast<int>(std::strlen(cell.column_title)) + 1);
      absl::StrAppendFormat(&header, "%*s ", width, cell.column_title);
      absl::StrAppendFormat(&row, "%*.*f ", width, cell.decimal_places, cell.value.get<double>());
    }
    if (!std::exchange(has_printed_header_, true)) absl::PrintF("%s workload\n", header);
    absl::PrintF("%s %s\n", row, workload_name);
    (void)std::fflush(stdout);
  }

  void AddTextHistogram(const std::string& workload_name,
                        const LatencyHistogram::CoarseBuckets& histogram) {
    int64_t max_step_count = 1;
    for (const auto& [upper_bound_ms, step_count] : histogram)
      max_step_count = Max(max_step_count, step_count);
    absl::StrAppend(&histogram_text_, "\n", workload_name, "\n");
    for (const auto& [upper_bound_ms, step_count] : histogram) {
      const std::string bar(CeilDiv(step_count * kMaxBarWidth, max_step_count), '#');
      absl::StrAppendFormat(&histogram_text_, "  up to %9.3f ms %9d %s\n", upper_bound_ms,
                            step_count, bar);
    }
  }

  const bool as_json_;
  bool has_printed_header_ = false;
  Json json_rows_ = Json::array();
  std::string histogram_text_;
};

absl::Status TimeSequentially(std::span<const Workload> workloads, const BenchOptions& options,
                              BenchReport& report) {
  ATTND_ASSIGN_OR_RETURN(const Client client, options.connect());
  for (const Workload& workload : workloads) {
    ATTND_ASSIGN_OR_RETURN(WorkloadRunner runner, WorkloadRunner::Create(client, workload));
    const absl::StatusOr<StepMeasurement> result = runner.MeasureSteps(options.duration);
    ATTND_RETURN_IF_ERROR(runner.DeleteModel());
    ATTND_RETURN_IF_ERROR(result.status());
    report.AddRow(workload.name, {{"step ms", "step_ms", 4, result->step_seconds * 1e3},
                                  {"kernel ms", "kernel_ms", 4, result->kernel_seconds * 1e3},
                                  {"kernel GB/s", "kernel_gb_per_s", 1,
                                   result->total_bytes / result->kernel_seconds / 1e9},
                                  {"kernel GFLOP/s", "kernel_gflop_per_s", 1,
                                   result->flops / result->kernel_seconds / 1e9}});
  }
  return absl::OkStatus();
}

absl::Status TimeConcurrently(std::span<const Workload> workloads, const BenchOptions& options,
                              BenchReport& report) {
  RaiseDescriptorLimit();
  // The first signal ends the load test, which still cleans up and reports. A repeat kills it.
  for (const int signal_number : {SIGINT, SIGTERM}) {
    (void)std::signal(signal_number, [](int received_signal) {
      is_interrupted = true;
      (void)std::signal(received_signal, SIG_DFL);
    });
  }
  ATTND_ASSIGN_OR_RETURN(
      const std::vector<LoadResult> results,
      RunLoadTest(workloads, {options.connect, options.duration, &is_interrupted}));
  for (const auto& [workload, latencies, rejected_count, elapsed_seconds] : results) {
    const double steps_per_second = static_cast<double>(latencies.count()) / elapsed_seconds;
    const auto tokens_per_step = static_cast<double>(workload.sequence_count * workload.new_tokens);
    report.AddRow(workload.name,
                  {{"steps/s", "steps_per_s", 2, steps_per_second},
                   {"tokens/s", "tokens_per_s", 0, steps_per_second * tokens_per_step},
                   {"p50 ms", "p50_ms", 3, latencies.GetQuantileMs(0.5)},
                   {"p99 ms", "p99_ms", 3, latencies.GetQuantileMs(0.99)},
                   {"most ms", "most_ms", 3, latencies.GetQuantileMs(1)},
                   {"refused", "refused", 0, rejected_count}},
                  latencies.GetCoarseBuckets());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBenchmark(std::span<const std::string> workload_specs,
                          const BenchOptions& options) {
  std::vector<Workload> workloads;
  for (const std::string& spec : workload_specs) {
    ATTND_ASSIGN_OR_RETURN(workloads.emplace_back(), ParseWorkload(spec));
  }
  if (workload_specs.empty()) workloads.assign_range(GetStandardWorkloads());
  const bool is_load_test = std::ranges::any_of(workloads, [](const Workload& workload) {
    return workload.client_count > 0 || workload.steps_per_second > 0;
  });
  BenchReport report(options.as_json);
  ATTND_RETURN_IF_ERROR(is_load_test ? TimeConcurrently(workloads, options, report)
                                     : TimeSequentially(workloads, options, report));
  report.Finish();
  return absl::OkStatus();
}

}  // namespace attnd
