// Bearer-token authentication: maps the auth token of a call to its tenant.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "server/scheduler/call_context.h"

namespace attnd {

struct Tenant {
  std::string name;
  int64_t quota_bytes = INT64_MAX;  // The limit on its KV cache pages.
};

// The parsed contents of an auth token file, whose lines have the form TENANT TOKEN [QUOTA]. It
// stores SHA-256 digests, not the auth tokens themselves.
class AuthTokenTable {
 public:
  // Errors never quote `text`, because a malformed line could have an auth token in any column.
  static absl::StatusOr<AuthTokenTable> Parse(absl::string_view text);

  // Returns the tenant for the value of an authorization header, or UNAUTHENTICATED. It compares
  // every digest in constant time, to prevent timing attacks.
  absl::StatusOr<Tenant> Authenticate(absl::string_view header) const;
  const std::vector<Tenant>& tenants() const { return tenants_; }

 private:
  using Digest = std::array<unsigned char, 32>;
  struct Entry {
    Digest digest;
    size_t tenant_index;
  };

  static Digest ComputeDigest(absl::string_view token);
  absl::Status AddLine(const std::vector<absl::string_view>& fields);

  std::vector<Tenant> tenants_;
  std::vector<Entry> entries_;
};

// Reloads an auth token file every second. An invalid version of the file is logged and ignored.
// Thread-safe.
class AuthTokenFile {
 public:
  // Runs before a new version of the file takes effect. An error rejects that version.
  using OnLoad = std::function<absl::Status(const AuthTokenTable&)>;

  // Fails if the file's first version is invalid or has no auth token.
  static absl::StatusOr<std::unique_ptr<AuthTokenFile>> Watch(const std::string& path,
                                                              OnLoad on_load);

  std::shared_ptr<const AuthTokenTable> GetTable() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  AuthTokenFile(std::string path, OnLoad on_load)
      : path_(std::move(path)), on_load_(std::move(on_load)) {}

  absl::Status LoadIfChanged() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string path_;
  const OnLoad on_load_;
  // The hash of the text that was last read, or the read error. Each is processed only once.
  std::optional<absl::StatusOr<size_t>> last_text_hash_;
  mutable Mutex mutex_;
  std::shared_ptr<const AuthTokenTable> table_ ABSL_GUARDED_BY(mutex_);
  std::jthread reload_thread_;  // Declared last, so that it stops first.
};

// Authenticates one call or stream. A stream is authenticated again before each request, so that
// revoking its auth token ends it. Not thread-safe.
class Authenticator {
 public:
  // `header` is the call's authorization header. If `auth_tokens` is null, authentication is off
  // and every caller is the unnamed tenant.
  Authenticator(const AuthTokenFile* auth_tokens, std::string header)
      : auth_tokens_(auth_tokens), header_(std::move(header)) {}

  // Sets `context.tenant`, or returns UNAUTHENTICATED.
  absl::Status Authenticate(CallContext& context);

 private:
  const AuthTokenFile* auth_tokens_;
  std::string header_;
  // The version of the file that last accepted the header. Only a new version is checked again.
  std::shared_ptr<const AuthTokenTable> cached_table_;
  std::string tenant_;
};

}  // namespace attnd
