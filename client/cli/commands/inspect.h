// The attnctl commands that list devices, models and sequences, and that remove sequences. Each
// Print function writes text to standard output or, if `as_json` is set, one line of JSON.
#pragma once

#include <span>
#include <string>

#include "attnd/client.h"
#include "client/cpp/transport/endpoint.h"

namespace attnd {

// Lists this machine's Vulkan devices. Having none is not an error.
absl::Status PrintDevices(bool as_json);
// Returns UNAVAILABLE unless the server's health status is SERVING.
absl::Status PrintHealth(Endpoint& server, bool as_json);
absl::Status PrintInfo(const Client& client, bool as_json);
absl::Status PrintModels(const Client& client, bool as_json);
// Lists the sequences and pins of one model, or of every model if `model_name` is empty.
absl::Status PrintSequences(Endpoint& server, const std::string& model_name, bool as_json);

// Releases sequences and pins, by the IDs that PrintSequences shows.
absl::Status RemoveSequences(Endpoint& server, std::span<const std::string> ids);

}  // namespace attnd
