// Applies the --models and --tokens flags to an engine.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/transport/auth/auth_tokens.h"

namespace attnd {

// Sets the quota of every tenant in the auth token file, and creates the models of `model_paths`
// for it, both now and whenever the file changes. `engine` must outlive the result.
//
// If `auth_token_path` is empty, it creates the models for the unnamed tenant and returns null.
absl::StatusOr<std::unique_ptr<AuthTokenFile>> SetUpTenants(
    Engine& engine, const std::vector<std::string>& model_paths,
    const std::string& auth_token_path);

}  // namespace attnd
