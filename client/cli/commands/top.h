// `attnctl top`: a live view of a server's rates, latencies and cache usage.
#pragma once

#include <chrono>
#include <cstdint>

#include "client/cpp/transport/endpoint.h"

namespace attnd {

// Prints the server's activity during each `interval`, `update_count` times, or forever if that is
// 0. On a terminal, each update replaces the previous one. With `as_json`, each is a line of JSON.
absl::Status MonitorServer(Endpoint& server, std::chrono::nanoseconds interval,
                           int64_t update_count, bool as_json);

}  // namespace attnd
