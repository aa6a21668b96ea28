#include "server/engine/state/model_table.h"

#include <algorithm>
#include <ranges>

#include "common/status.h"
#include "common/tenant_limit.h"
#include "proto/api/model_comparison.h"
#include "server/cache/capacity.h"

namespace attnd {
namespace {

constexpr TenantLimit kModelLimit{"models", kMaxModels};
// This limit on one model's ALiBi slopes and sinks keeps the specs of all models together within a
// few hundred megabytes.
constexpr int64_t kMaxPerHeadValues = 1 << 15;

// Checks that `reader`, the next layer of `model`, can read the KV cache of layer `source_index`.
absl::Status CheckKvSourceLayer(const ModelState& model, const LayerSpec& reader,
                                int64_t source_index) {
  const auto make_error = [&](const std::string& reason) {
    return InvalidArgumentError("kv_from_layer is %d, %s", source_index, reason);
  };
  if (source_index < 0 || source_index >= std::ssize(model.layers))
    return make_error("which is not an earlier layer");
  if (model.spec.layers[source_index].kv_from_layer)
    return make_error("which stores nothing itself");
  const LayerSpec& source = model.layers[source_index];
  const std::pair<const char*, bool> fields[] = {{"kv_heads", source.kv_heads == reader.kv_heads},
                                                 {"qk_dim", source.qk_dim == reader.qk_dim},
                                                 {"v_dim", source.v_dim == reader.v_dim},
                                                 {"v_from_k", source.v_from_k == reader.v_from_k},
                                                 {"k_type", source.k_type == reader.k_type},
                                                 {"v_type", source.v_type == reader.v_type}};
  for (const auto& [field, is_equal] : fields) {
    if (!is_equal)
      return make_error(absl::StrCat("which has a different ", field, "; expected the same"));
  }
  if (reader.max_visible_keys() <= source.max_visible_keys()) return absl::OkStatus();
  return make_error(
      absl::StrFormat("which keeps %d tokens; expected a window or chunk of at most that size",
                      source.max_visible_keys()));
}

// Validates `layer`, appends it to `model`, and has the backend prepare its kernels.
absl::Status AddModelLayer(Layer layer, Backend& backend, ModelState& model) {
  ATTND_ASSIGN_OR_RETURN(LayerSpec resolved, LayerSpec::Resolve(layer, model.spec.kv_type));
  if (layer.kv_from_layer) {
    ATTND_RETURN_IF_ERROR(CheckKvSourceLayer(model, resolved, *layer.kv_from_layer));
    const CacheLayout::LayerLocation location = model.layout.layers[*layer.kv_from_layer];
    model.layout.layers.push_back(location);
  } else {
    model.layout.AddLayer(resolved.max_visible_keys(), backend.GetLayerPageBytes(resolved));
  }
  ATTND_RETURN_IF_ERROR(backend.PrepareLayer(resolved, /*has_bias=*/false));
  layer.v_dim = resolved.v_dim;
  layer.scale = resolved.scale;
  model.spec.layers.push_back(std::move(layer));
  model.layers.push_back(std::move(resolved));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<ModelState>> ModelTable::FindModel(const std::string& tenant,
                                                                  const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = models_.find({tenant, name});
  if (found == models_.end())
    return absl::NotFoundError("there is no model named " + EscapeForMessage(name));
  return found->second;
}

absl::StatusOr<ModelTable::ModelList> ModelTable::ResolveModels(const ModelCall& call) const {
  ATTND_RETURN_IF_ERROR(CheckRange(
      "the number of models", std::ssize(call.models) + std::ssize(call.names), 0, kMaxModels));
  ModelList models;
  for (const ModelSpec& spec : call.models) {
    absl::StatusOr<std::shared_ptr<ModelState>> model = ResolveModel(spec);
    if (!model.ok()) return PrefixErrorPath("models", models.size(), model.status());
    models.push_back(*std::move(model));
  }
  return models;
}

absl::StatusOr<std::shared_ptr<ModelState>> ModelTable::ResolveModel(const ModelSpec& spec) const {
  ATTND_RETURN_IF_ERROR(CheckRange("name's length", std::ssize(spec.name), 1, kMaxNameBytes));
  ATTND_RETURN_IF_ERROR(
      CheckRange("fingerprint's length", std::ssize(spec.fingerprint), 0, kMaxNameBytes));
  ATTND_RETURN_IF_ERROR(CheckRange("layers' count", std::ssize(spec.layers), 1, kMaxLayers));
  ATTND_RETURN_IF_ERROR(CheckRange("rewind", spec.rewind, 0, kMaxSequenceTokens));
  ATTND_RETURN_IF_ERROR(CheckCacheType("kv_type", spec.kv_type));
  // `spec.layers` is a pattern, which repeats up to `layer_count`.
  const int64_t layer_count = spec.layer_count.value_or(std::ssize(spec.layers));
  ATTND_RETURN_IF_ERROR(
      CheckRange("layer_count", layer_count, std::ssize(spec.layers), kMaxLayers));
  auto model = std::make_shared<ModelState>();
  model->spec = {spec.name, {}, spec.kv_type, spec.fingerprint, spec.rewind};
  model->layout = {.page_tokens = backend_.info().page_tokens, .rollback_tokens = spec.rewind};
  model->prefix_cache = std::make_unique<PrefixCache>(pool_, model->layout);
  int64_t per_head_value_count = 0;
  for (int64_t index = 0; index < layer_count; ++index) {
    const Layer& layer = spec.layers[index % spec.layers.size()];
    ATTND_RETURN_IF_ERROR(PrefixErrorPath("layers", index, AddModelLayer(layer, backend_, *model)));
    per_head_value_count += std::ssize(layer.alibi_slopes) + std::ssize(layer.sinks);
  }
  ATTND_RETURN_IF_ERROR(
      CheckRange("layers' count of slopes and sinks", per_head_value_count, 0, kMaxPerHeadValues));
  return model;
}

absl::StatusOr<std::vector<ModelInfo>> ModelTable::CreateModels(const std::string& tenant,
                                                                const ModelList& models,
                                                                ModelList& created_models) {
  // The changes are made to a copy, so that a failure leaves the table as it was.
  ModelMap new_models = GetModelsOnExecutor();
  std::vector<ModelInfo> infos;
  for (const std::shared_ptr<ModelState>& model : models) {
    const ModelSpec& spec = model->spec;
    model->tenant = tenant;
    model->layout.quota = GetOrCreateQuota(tenant);
    const auto [entry, is_new] = new_models.emplace(std::pair(tenant, spec.name), model);
    const ModelState& stored = *entry->second;
    if (!is_new) {
      ATTND_ASSIGN_OR_RETURN(const std::optional<std::string> field,
                             FindModelDifference(stored.spec, spec, ModelComparison::kAllFields));
      if (field) {
        return absl::AlreadyExistsError(absl::StrCat("model ", EscapeForMessage(spec.name),
                                                     " exists with a different ", *field));
      }
    }
    infos.push_back(DescribeModel(stored));
  }
  const int64_t tenant_model_count =
      std::ranges::count(GetModelsOnExecutor() | std::views::values, tenant, &ModelState::tenant);
  if (const auto excess = kModelLimit.DescribeExcess(tenant, {tenant_model_count, size()},
                                                     std::ssize(new_models) - size())) {
    return absl::ResourceExhaustedError(*excess);
  }
  for (const std::shared_ptr<ModelState>& model : models) {
    if (new_models.at({tenant, model->spec.name}) == model) created_models.push_back(model);
  }
  const MutexLock lock(mutex_);
  models_.swap(new_models);
  return infos;
}

absl::StatusOr<std::vector<ModelInfo>> ModelTable::GetModels(
    const std::string& tenant, const std::vector<std::string>& names) const {
  std::vector<ModelInfo> infos;
  if (names.empty()) {
    for (const auto& [key, model] : GetModelsOnExecutor()) {
      if (model->tenant == tenant) infos.push_back(DescribeModel(*model));
    }
  }
  for (const std::string& name : names) {
    ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<ModelState> model, FindModel(tenant, name));
    infos.push_back(DescribeModel(*model));
  }
  return infos;
}

absl::StatusOr<ModelTable::ModelList> ModelTable::DeleteModels(
    const std::string& tenant, const std::vector<std::string>& names) {
  const ModelMap& models = GetModelsOnExecutor();
  for (const std::string& name : names) {
    const auto found = models.find({tenant, name});
    if (found == models.end()) continue;
    for (const auto& [count, noun] : {std::pair(found->second->sequence_count, "sequences"),
                                      std::pair(found->second->block_pool_count, "block pools")}) {
      if (count == 0) continue;
      return absl::FailedPreconditionError(absl::StrFormat("model %s has %d %s; release them first",
                                                           EscapeForMessage(name), count, noun));
    }
  }
  ModelList deleted_models;
  const MutexLock lock(mutex_);
  for (const std::string& name : names) {
    const auto node = models_.extract({tenant, name});
    if (!node) continue;
    // The destructor would also do this, but it may run on a thread that must not use the pool.
    node.mapped()->prefix_cache->EvictAll();
    deleted_models.push_back(node.mapped());
  }
  return deleted_models;
}

ModelInfo ModelTable::DescribeModel(const ModelState& model) const {
  return {.spec = model.spec,
          .free_tokens = CountFreeTokens(pool_, model.layout),
          .sequences = model.sequence_count,
          .free_context_tokens = CountFreeContextTokens(pool_, model.layout),
          .id = model.id,
          .instance_id = instance_id_};
}

std::vector<ModelUsage> ModelTable::GetModelUsage() const {
  std::vector<ModelUsage> usage;
  usage.reserve(size());
  for (const auto& [key, model] : GetModelsOnExecutor()) {
    usage.push_back({{key.first, key.second},
                     model->sequence_count,
                     model->pin_count,
                     model->block_pool_count});
  }
  return usage;
}

std::vector<TenantUsage> ModelTable::GetTenantUsage() const {
  std::vector<TenantUsage> usage;
  usage.reserve(quota_by_tenant_.size());
  for (const auto& [tenant, quota] : quota_by_tenant_)
    usage.push_back({tenant, quota->used_bytes, quota->limit_bytes});
  return usage;
}

const std::shared_ptr<TenantQuota>& ModelTable::GetOrCreateQuota(const std::string& tenant) {
  std::shared_ptr<TenantQuota>& quota = quota_by_tenant_[tenant];
  if (quota == nullptr) quota = std::make_shared<TenantQuota>();
  return quota;
}

int64_t ModelTable::size() const { return std::ssize(GetModelsOnExecutor()); }

int64_t ModelTable::GetMaxPageBytes() const {
  int64_t bytes = 0;
  for (const auto& [key, model] : GetModelsOnExecutor()) {
    for (const CacheLayout::Group& group : model->layout.groups) {
      bytes = std::max(bytes, group.page_bytes);
    }
  }
  return bytes;
}

}  // namespace attnd
