// Copies a sequence between servers. The serialized K and V pass through this process.
#pragma once

#include <memory>

#include "client/cpp/client_sequence.h"

namespace attnd {

// Opens a sequence of `model` in `destination_session`, with the K, V and token IDs of `source`.
// Returns FAILED_PRECONDITION if the source is in the middle of a forward pass, or if its model
// differs from `model`. After a failure, the partial copy is released.
absl::StatusOr<std::unique_ptr<ClientSequence>> CopySequenceToSession(
    ClientSequence& source, const std::shared_ptr<Session>& destination_session,
    const ModelSpec& model);

}  // namespace attnd
