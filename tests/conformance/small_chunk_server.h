// An in-process server whose request chunk and micro-batch sizes can be made small enough that
// tests with small tensors exercise the code that splits work.
#pragma once

#include <memory>
#include <optional>

#include "attnd/client.h"
#include "tests/support/backends.h"
#include "tests/support/wrapped_engine.h"

namespace attnd::test {

struct WorkSplitSizes {
  int64_t chunk_bytes = INT64_MAX;         // The client splits steps into requests of this size.
  std::optional<double> micro_batch_cost;  // Overrides the backend's default.
};

// Starts an engine on a pool that is filled with NaN, and returns a client that owns it.
inline Client StartSmallChunkServer(const BackendChoice& choice, BackendOptions options,
                                    WorkSplitSizes sizes) {
  if (options.pool_bytes == 0) options.pool_bytes = 4 << 20;
  std::unique_ptr<Backend> backend = choice.CreateBackend(options);
  FillWithNan(*backend, 0, options.pool_bytes);
  const auto server = std::make_shared<WrappedEngine>(
      std::move(backend), EngineOptions{.scheduler = {.micro_batch_cost = sizes.micro_batch_cost}});
  server->chunk_bytes = sizes.chunk_bytes;
  return ValueOrDie(Client::Over(server));
}

}  // namespace attnd::test
