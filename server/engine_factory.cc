#include "server/engine_factory.h"

#include <utility>

#include "common/range.h"
#include "common/status.h"
#include "common/system_info.h"

namespace attnd {

absl::StatusOr<EngineWithMemoryPlan> CreateEngine(EngineConfig config) {
  const int64_t available_bytes = GetAvailableMemoryBytes();
  config.backend_options.max_host_bytes =
      Min(config.backend_options.max_host_bytes, available_bytes);
  ATTND_ASSIGN_OR_RETURN(
      std::unique_ptr<Backend> backend,
      MakeBackend(config.backend_name, config.backend_options, config.on_device_skipped));
  const BackendInfo& backend_info = backend->info();
  config.on_backend_created(backend_info);

  ATTND_ASSIGN_OR_RETURN(const MemoryPlan memory_plan,
                         PlanMemory({.available_bytes = available_bytes,
                                     .cache_bytes = backend_info.pool_bytes,
                                     .is_cache_on_host = !backend_info.has_device_memory,
                                     .requested = config.memory_sizes}));
  EngineOptions& options = config.engine_options;
  options.scheduler.queue_bytes = memory_plan.limits.queue_bytes;
  if (memory_plan.host_tier_bytes > 0) {
    ATTND_ASSIGN_OR_RETURN(options.host_pool, MapHostMemory(memory_plan.host_tier_bytes));
  }
  return EngineWithMemoryPlan{std::make_unique<Engine>(std::move(backend), std::move(options)),
                              memory_plan};
}

}  // namespace attnd
