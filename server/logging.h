// Configures the server's log, and writes the entries about its engine.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/core/backend.h"
#include "proto/api/requests.h"
#include "server/memory_plan.h"

namespace attnd {

// Sends the server's and gRPC's log entries to standard error. `format` is "text", or "json" for
// one JSON object per line. Call it once, before any thread starts.
absl::Status StartLogging(absl::string_view format);

void LogSkippedDevice(absl::string_view device, absl::string_view reason);
void LogBackend(const BackendInfo& backend);
void LogMemoryPlan(const MemoryPlan& plan);
// Rate-limited, because clients can create models. Thread-safe.
void LogModelCreation(const std::string& tenant, const ModelSpec& spec);

}  // namespace attnd
