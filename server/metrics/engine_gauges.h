// The Prometheus series that are read from the engine at each scrape.
#pragma once

#include <chrono>
#include <memory>

#include "prometheus/collectable.h"
#include "server/engine/engine.h"

namespace attnd {

// `engine` must outlive the result.
std::shared_ptr<prometheus::Collectable> CreateEngineCollector(Engine& engine);

inline double ToSeconds(std::chrono::nanoseconds elapsed) {
  return std::chrono::duration<double>(elapsed).count();
}

}  // namespace attnd
