// The table of registered models.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/mutex.h"
#include "common/random_id.h"
#include "kernels/core/backend.h"
#include "proto/api/service.h"
#include "server/cache/cache_layout.h"
#include "server/cache/prefix_cache.h"
#include "server/engine/usage.h"

namespace attnd {

struct ModelState {
  // These fields are immutable once the model is in the table, so any thread may read them.
  std::string tenant;
  ModelSpec spec;  // Has one element per layer, with defaults filled in.
  std::vector<LayerSpec> layers;
  CacheLayout layout;
  uint64_t id = GenerateNumericId();

  // Only the scheduler's executor may use the remaining fields.
  int64_t sequence_count = 0;
  int64_t pin_count = 0;
  int64_t block_pool_count = 0;
  std::unique_ptr<PrefixCache> prefix_cache;
};

// Holds each tenant's models and quota. Any thread may call FindModel and ResolveModels. Only the
// scheduler's executor may call the other functions.
class ModelTable {
 public:
  using ModelList = std::vector<std::shared_ptr<ModelState>>;

  ModelTable(Backend& backend, PagePool& pool) : backend_(backend), pool_(pool) {}

  absl::StatusOr<std::shared_ptr<ModelState>> FindModel(const std::string& tenant,
                                                        const std::string& name) const
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Validates `call`, and builds the models that it would create. The backend may compile kernels
  // for them, which is too slow to do on the executor.
  absl::StatusOr<ModelList> ResolveModels(const ModelCall& call) const;

  // Inserts the results of ResolveModels atomically, and appends the new ones to `created_models`.
  // A model that already exists must be identical.
  absl::StatusOr<std::vector<ModelInfo>> CreateModels(const std::string& tenant,
                                                      const ModelList& models,
                                                      ModelList& created_models)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Describes the named models, or all of the tenant's if `names` is empty.
  absl::StatusOr<std::vector<ModelInfo>> GetModels(const std::string& tenant,
                                                   const std::vector<std::string>& names) const
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Removes and returns the named models, or none if one has sequences or block pools. Ignores
  // unknown names.
  absl::StatusOr<ModelList> DeleteModels(const std::string& tenant,
                                         const std::vector<std::string>& names)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // A new tenant's quota is unlimited.
  const std::shared_ptr<TenantQuota>& GetOrCreateQuota(const std::string& tenant);
  // Returns the largest page size of any model, or 0 if there are no models.
  int64_t GetMaxPageBytes() const;
  std::vector<ModelUsage> GetModelUsage() const;
  std::vector<TenantUsage> GetTenantUsage() const;
  int64_t size() const;
  // A random ID by which clients detect that the server has restarted.
  uint64_t instance_id() const { return instance_id_; }

 private:
  // The key is a tenant and a model name.
  using ModelMap = std::map<std::pair<std::string, std::string>, std::shared_ptr<ModelState>>;

  // Only the executor writes models_, so it can read them without mutex_, and without delaying the
  // steps that call FindModel. The analysis cannot express that rule.
  const ModelMap& GetModelsOnExecutor() const ABSL_NO_THREAD_SAFETY_ANALYSIS { return models_; }
  absl::StatusOr<std::shared_ptr<ModelState>> ResolveModel(const ModelSpec& spec) const;
  ModelInfo DescribeModel(const ModelState& model) const;

  Backend& backend_;
  PagePool& pool_;
  const uint64_t instance_id_ = GenerateNumericId();
  mutable Mutex mutex_;
  ModelMap models_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<TenantQuota>> quota_by_tenant_;
};

}  // namespace attnd
