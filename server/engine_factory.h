// Builds a backend and an engine from a configuration. It does not depend on gRPC or on flags.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend_factory.h"
#include "server/engine/engine.h"
#include "server/memory_plan.h"

namespace attnd {

struct EngineConfig {
  std::string backend_name = "auto";
  // CreateEngine lowers `host_bytes` to the memory that the process may use.
  BackendOptions backend_options;
  RequestedMemorySizes memory_sizes;
  // CreateEngine sets `host_pool` and the scheduler's `queue_bytes` from the memory plan.
  EngineOptions engine_options;

  // Called for each device that the "auto" backend considers and rejects.
  OnDeviceSkipped on_device_skipped = [](absl::string_view, absl::string_view) {};
  // Called before the engine is constructed, and so before any callback in `engine_options`.
  std::function<void(const BackendInfo&)> on_backend_created = [](const BackendInfo&) {};
};

struct EngineWithMemoryPlan {
  std::unique_ptr<Engine> engine;
  MemoryPlan memory_plan;
};

// Fails if the backend is unavailable, or if the configured sizes do not fit in host memory.
absl::StatusOr<EngineWithMemoryPlan> CreateEngine(EngineConfig config);

}  // namespace attnd
