// The baseline for attnd's transports: a gRPC stream that only echoes a step's payload. It uses
// ordinary Protobuf serialization, one thread at each end, and gRPC's default flow control.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace attnd {

class EchoClient {
 public:
  // Forks an echo server, which exits with this process, and connects to it over loopback. Because
  // it forks, call it before using gRPC or starting a thread.
  static absl::StatusOr<std::unique_ptr<EchoClient>> StartServerAndConnect();
  virtual ~EchoClient() = default;

  // Sends `input`, and copies the reply, its first output.size() bytes, to `output`. `output` must
  // not be larger than `input`.
  virtual absl::Status RunRoundTrip(const std::string& input, std::string& output) = 0;
};

}  // namespace attnd
