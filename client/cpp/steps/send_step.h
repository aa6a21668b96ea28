// Sends one step to a service as request chunks, and keeps it atomic if a chunk fails.
#pragma once

#include <span>

#include "client/cpp/client_sequence.h"
#include "client/cpp/transport/transport_hooks.h"

namespace attnd {

// `step` must be valid. `sequences` correspond to its entries, and must have no pending change. On
// success, their lengths are updated. On failure, any tokens that may have been appended are rolled
// back, either now or through a pending change.
absl::StatusOr<StepTimes> SendStep(Service& service, TransportHooks& transport_hooks,
                                   const Layer& layer, Step step,
                                   std::span<ClientSequence* const> sequences);

}  // namespace attnd
