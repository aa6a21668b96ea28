// Validation of the auth tokens and TLS files that both servers and clients use.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace attnd {

// A gRPC call carries its auth token in the metadata entry "authorization: Bearer TOKEN".
inline constexpr char kAuthorizationKey[] = "authorization";
inline constexpr char kBearerPrefix[] = "Bearer ";

// Accepts 16 to 1,024 printable ASCII characters with no space. The error never quotes the token.
absl::Status ValidateAuthToken(absl::string_view token);

// Paths of PEM files. Any may be empty, but `cert` and `key` must be set together.
struct TlsFiles {
  std::string ca;  // The certificate authority that signs the peer's certificate.
  std::string cert;
  std::string key;
};

// Returns the contents of the files in place of their paths. It validates them first, because gRPC
// reports an invalid file only as a failure to listen or to connect.
absl::StatusOr<TlsFiles> ReadTlsFiles(const TlsFiles& paths);

}  // namespace attnd
