// The Service that reaches one server over shared memory or gRPC, and retries after a
// disconnection.
#pragma once

#include <memory>
#include <string>

#include "attnd/client.h"

namespace attnd {

// Validates `options` and returns without blocking. The connection is made at the first call.
absl::StatusOr<std::shared_ptr<Service>> OpenConnection(const std::string& address,
                                                        const ConnectOptions& options);

}  // namespace attnd
