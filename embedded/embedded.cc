#include "attnd/embedded.h"

#include <chrono>
#include <memory>
#include <utility>

#include "common/status.h"
#include "common/system_info.h"
#include "embedded/embedded_service.h"
#include "server/engine_factory.h"

namespace attnd {

absl::StatusOr<Client> StartEngine(const EmbeddedOptions& options) {
  EngineConfig config{.backend_name = options.backend};
  BackendOptions& backend = config.backend_options;
  backend.pool_bytes = options.cache_bytes.value_or(GetAvailableMemoryBytes() / 2);
  backend.page_tokens = options.page_tokens;
  backend.thread_count = options.threads;
  backend.device = options.device;
  backend.batch_invariant = options.batch_invariant;
  // The frontend's own threads need the cores as soon as a step ends.
  backend.should_spin_when_idle = false;
  config.memory_sizes.has_shared_memory = false;
  // The client cannot exit before the engine, so the lease clock is stopped. The long lease only
  // keeps the expiry timer and the renewal thread asleep.
  config.engine_options.now = [] { return Clock::time_point(); };
  config.engine_options.lease = std::chrono::days(365);
  ATTND_ASSIGN_OR_RETURN(EngineWithMemoryPlan created, CreateEngine(std::move(config)));
  return Client::Over(std::make_shared<EmbeddedService>(std::move(created.engine)));
}

}  // namespace attnd
