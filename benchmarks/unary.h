// A benchmark transport that uses unary gRPC calls, as a client of generated stubs would.
#pragma once

#include <string>

#include "attnd/client.h"

namespace attnd {

// Returns a client that sends each step as one unary call, with its tensors copied into the
// message. It supports only what WorkloadRunner needs after SwitchClient: getting and deleting a
// model; adopting, truncating and releasing sequences; steps; and stateless attention.
absl::StatusOr<Client> ConnectWithUnaryCalls(const std::string& address);

}  // namespace attnd
