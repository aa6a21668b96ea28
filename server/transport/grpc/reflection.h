// gRPC server reflection, versions v1 and v1alpha, which have the same wire format.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "grpcpp/support/byte_buffer.h"

namespace attnd {

// Describes every message and service that is linked into the program. Thread-safe.
class ReflectionService {
 public:
  // The list of services consists of `service_names`, the health service and this one.
  explicit ReflectionService(std::vector<std::string> service_names);

  // `path` has the form /SERVICE/METHOD.
  static bool HasMethod(absl::string_view path);

  // Returns the serialized response, or nullopt if the request is malformed. Clears
  // `request_bytes`.
  std::optional<grpc::ByteBuffer> HandleRequest(grpc::ByteBuffer& request_bytes) const;

 private:
  std::vector<std::string> service_names_;
};

}  // namespace attnd
