#include "server/transport/auth/auth_tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/flags/byte_size.h"
#include "common/net/credentials.h"
#include "common/periodic_task.h"
#include "common/status.h"
#include "common/text_file.h"
#include "spdlog/spdlog.h"

namespace attnd {
namespace {

// This bounds the cost of authentication, which compares against every auth token on each call.
constexpr size_t kMaxAuthTokenCount = 4096;

bool IsValidTenantName(absl::string_view name) {
  return name.size() <= 64 && std::ranges::all_of(name, [](char c) {
           return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
         });
}

}  // namespace

AuthTokenTable::Digest AuthTokenTable::ComputeDigest(absl::string_view token) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::Status AuthTokenTable::AddLine(const std::vector<absl::string_view>& fields) {
  for (const absl::string_view field : fields) {
    if (!std::ranges::all_of(field, absl::ascii_isgraph))
      return InvalidArgumentError("a character is not printable ASCII; check for a no-break space");
  }
  if (fields.size() < 2)
    return InvalidArgumentError("expected TENANT TOKEN [QUOTA], separated by spaces");
  if (!IsValidTenantName(fields[0]))
    return InvalidArgumentError("expected a tenant of at most 64 letters, digits and . _ -");
  ATTND_RETURN_IF_ERROR(ValidateAuthToken(fields[1]));
  // Quotes would become part of the auth token, so the tenant's calls would all be rejected.
  if (fields[1].front() == fields[1].back() && absl::StrContains("\"'", fields[1].front()))
    return InvalidArgumentError("expected the token without quotes");
  const Digest digest = ComputeDigest(fields[1]);
  if (std::ranges::contains(entries_, digest, &Entry::digest)) {
    return InvalidArgumentError("an earlier line has the same token");
  }
  if (entries_.size() == kMaxAuthTokenCount)
    return InvalidArgumentError("expected at most %d tokens", kMaxAuthTokenCount);
  ByteSize quota{INT64_MAX};
  const std::string quota_text = absl::StrJoin(fields.begin() + 2, fields.end(), " ");
  if (std::string ignored; !quota_text.empty() && !AbslParseFlag(quota_text, &quota, &ignored)) {
    return InvalidArgumentError("expected a quota such as 2GiB");
  }
  auto tenant = std::ranges::find(tenants_, std::string(fields[0]), &Tenant::name);
  if (tenant == tenants_.end())
    tenant = tenants_.insert(tenant, {std::string(fields[0]), quota.bytes});
  if (tenant->quota_bytes != quota.bytes)
    return InvalidArgumentError("an earlier line gives this tenant a different quota");
  entries_.push_back({digest, static_cast<size_t>(tenant - tenants_.begin())});
  return absl::OkStatus();
}

absl::StatusOr<AuthTokenTable> AuthTokenTable::Parse(absl::string_view text) {
  AuthTokenTable table;
  int64_t line_number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++line_number;
    std::vector<absl::string_view> fields =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    fields.erase(
        std::ranges::find_if(fields, [](absl::string_view field) { return field[0] == '#'; }),
        fields.end());
    if (const absl::Status status = fields.empty() ? absl::OkStatus() : table.AddLine(fields);
        !status.ok()) {
      return InvalidArgumentError("line %d: %s", line_number, status.message());
    }
  }
  return table;
}

absl::StatusOr<Tenant> AuthTokenTable::Authenticate(absl::string_view header) const {
  if (!absl::StartsWithIgnoreCase(header, kBearerPrefix)) {
    return absl::UnauthenticatedError(
        "this server needs a token, as \"authorization: Bearer TOKEN\"");
  }
  const Digest request_digest = ComputeDigest(header.substr(sizeof kBearerPrefix - 1));
  const Tenant* matching_tenant = nullptr;
  for (const auto& [digest, tenant_index] : entries_) {
    if (CRYPTO_memcmp(digest.data(), request_digest.data(), request_digest.size()) == 0)
      matching_tenant = &tenants_[tenant_index];
  }
  if (matching_tenant == nullptr) return absl::UnauthenticatedError("the auth token is unknown");
  return *matching_tenant;
}

absl::StatusOr<std::unique_ptr<AuthTokenFile>> AuthTokenFile::Watch(const std::string& path,
                                                                    OnLoad on_load) {
  std::unique_ptr<AuthTokenFile> file(new AuthTokenFile(path, std::move(on_load)));
  ATTND_RETURN_IF_ERROR(PrefixErrorWithFile("token file", path, file->LoadIfChanged()));
  if (file->GetTable()->tenants().empty())
    return PrefixErrorWithFile("token file", path, InvalidArgumentError("the file has no token"));
  file->reload_thread_ = StartPeriodicTask(std::chrono::seconds(1), [watched_file = file.get()] {
    const absl::Status status =
        PrefixErrorWithFile("token file", watched_file->path_, watched_file->LoadIfChanged());
    if (!status.ok())
      spdlog::error("keeping the earlier tokens: {}", std::string(status.message()));
  });
  return file;
}

std::shared_ptr<const AuthTokenTable> AuthTokenFile::GetTable() const {
  const MutexLock lock(mutex_);
  return table_;
}

absl::Status AuthTokenFile::LoadIfChanged() {
  const absl::StatusOr<std::string> text = ReadTextFile(path_);
  absl::StatusOr<size_t> text_hash =
      text.ok() ? absl::StatusOr<size_t>(std::hash<std::string>()(*text)) : text.status();
  if (std::exchange(last_text_hash_, text_hash) == std::optional(text_hash))
    return absl::OkStatus();
  ATTND_RETURN_IF_ERROR(text.status());
  ATTND_ASSIGN_OR_RETURN(AuthTokenTable table, AuthTokenTable::Parse(*text));
  ATTND_RETURN_IF_ERROR(on_load_(table));
  const size_t tenant_count = table.tenants().size();
  {
    const MutexLock lock(mutex_);
    table_ = std::make_shared<const AuthTokenTable>(std::move(table));
  }
  spdlog::info("loaded the tokens of {} tenants", tenant_count);
  return absl::OkStatus();
}

absl::Status Authenticator::Authenticate(CallContext& context) {
  if (auth_tokens_ == nullptr) return absl::OkStatus();
  if (std::shared_ptr<const AuthTokenTable> table = auth_tokens_->GetTable();
      table != cached_table_) {
    ATTND_ASSIGN_OR_RETURN(const Tenant tenant, table->Authenticate(header_));
    tenant_ = tenant.name;
    cached_table_ = std::move(table);
  }
  context.tenant = tenant_;
  return absl::OkStatus();
}

}  // namespace attnd
