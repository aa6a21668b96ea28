// Estimates how long a new job will wait in the queue.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <vector>

namespace attnd {

// Models BatchPolicy: a short job waits only for other short jobs, and long jobs share the device
// one micro-batch at a time. Costs are in the units of the planner's cost model. Only the
// scheduler's executor may use this class.
class QueueDelayEstimator {
 public:
  using Seconds = std::chrono::duration<double>;

  struct Estimate {
    int64_t job_count = 0;  // The number of jobs to wait for.
    Seconds delay{0};       // Zero until enough batches have been measured.
  };

  QueueDelayEstimator(double max_short_job_cost, double micro_batch_cost)
      : max_short_job_cost_(max_short_job_cost), micro_batch_cost_(micro_batch_cost) {}

  // Measures the device's speed. Short batches are ignored, since their time is mostly overhead.
  void RecordBatch(double cost, Seconds duration) {
    if (cost <= max_short_job_cost_) return;
    seconds_per_cost_[sample_count_++ % seconds_per_cost_.size()] = duration.count() / cost;
  }

  // The executor lists the runnable jobs again in each scheduling round.
  void ClearJobs() { job_costs_.clear(); }
  void AddJob(double remaining_cost) { job_costs_.push_back(remaining_cost); }

  // Estimates how long the listed jobs will delay a new job of `cost`.
  Estimate EstimateDelay(double cost) const {
    Estimate estimate;
    double cost_ahead = 0;
    for (const double other_cost : job_costs_) {
      if (cost <= max_short_job_cost_ && other_cost > max_short_job_cost_) continue;
      ++estimate.job_count;
      cost_ahead += std::min(other_cost, std::max(cost, micro_batch_cost_));
    }
    if (estimate.job_count == 0) return estimate;
    // The median is used so that a single stall of the machine causes no rejections.
    auto samples = seconds_per_cost_;
    const auto median = samples.begin() + samples.size() / 2;
    std::ranges::nth_element(samples, median);
    estimate.delay = Seconds(cost_ahead * *median);
    return estimate;
  }

 private:
  const double max_short_job_cost_;
  const double micro_batch_cost_;
  std::array<double, 15> seconds_per_cost_{};  // A ring buffer with one sample per batch.
  size_t sample_count_ = 0;
  std::vector<double> job_costs_;
};

}  // namespace attnd
