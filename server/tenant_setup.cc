#include "server/tenant_setup.h"

#include <set>
#include <utility>

#include "common/status.h"
#include "proto/codec/model_file.h"
#include "spdlog/spdlog.h"

namespace attnd {
namespace {

struct PresetModel {
  std::string path;
  ModelSpec spec;
};

absl::Status CreatePresetModels(Engine& engine, const std::vector<PresetModel>& models,
                                const std::string& tenant) {
  for (const auto& [path, spec] : models) {
    const ModelCall call{ModelCall::Operation::kCreate, {spec}};
    ATTND_RETURN_IF_ERROR(
        PrefixErrorWithModelFile(path, engine.Call(call, {.tenant = tenant}).status()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<AuthTokenFile>> SetUpTenants(
    Engine& engine, const std::vector<std::string>& model_paths,
    const std::string& auth_token_path) {
  std::vector<PresetModel> models;
  for (const std::string& path : model_paths) {
    ATTND_ASSIGN_OR_RETURN(ModelSpec spec, ReadModelFile(path));
    models.push_back({path, std::move(spec)});
  }
  if (auth_token_path.empty()) {
    ATTND_RETURN_IF_ERROR(CreatePresetModels(engine, models, /*tenant=*/""));
    return nullptr;
  }
  auto on_load = [&engine, models = std::move(models), known_tenants = std::set<std::string>(),
                  is_first_load = true](const AuthTokenTable& table) mutable {
    for (const Tenant& tenant : table.tenants()) {
      engine.SetQuota(tenant.name, tenant.quota_bytes);
      // A tenant gets the models only once. It may have replaced one since, and creating that model
      // again would then fail on every reload.
      if (!known_tenants.insert(tenant.name).second) continue;
      const absl::Status status = CreatePresetModels(engine, models, tenant.name);
      if (is_first_load) ATTND_RETURN_IF_ERROR(status);
      if (!status.ok())
        spdlog::error("cannot create --models for a new tenant: {}", std::string(status.message()));
    }
    is_first_load = false;
    return absl::OkStatus();
  };
  return AuthTokenFile::Watch(auth_token_path, std::move(on_load));
}

}  // namespace attnd
