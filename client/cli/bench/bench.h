// `attnctl bench`: times workloads against a server and prints a report.
#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string>

#include "attnd/client.h"

namespace attnd {

struct BenchOptions {
  std::function<absl::StatusOr<Client>()> connect;  // Opens a new connection on each call.
  std::chrono::nanoseconds duration;
  bool as_json = false;
};

// Times each workload in turn for `options.duration`. See ParseWorkload for the format of
// `workload_specs`; an empty list means the standard workloads. If any workload sets `clients` or
// `rate`, all of them run concurrently as a load test, which SIGINT or SIGTERM ends early.
absl::Status RunBenchmark(std::span<const std::string> workload_specs, const BenchOptions& options);

}  // namespace attnd
