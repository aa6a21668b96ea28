// Per-tenant accounting of a transport resource, such as open calls or bytes of shared memory.
#pragma once

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"
#include "common/tenant_limit.h"

namespace attnd {

// Counts each tenant's usage of one resource. A tenant may hold at most three quarters of what the
// other tenants leave, so it cannot exclude them; see ComputeTenantShare. Thread-safe.
class TenantCounter {
 public:
  // Returns false, and adds nothing, if `amount` would exceed the tenant's share of `capacity`.
  // `amount` must be positive.
  bool TryAdd(const std::string& tenant, int64_t amount, int64_t capacity)
      ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    int64_t& usage = usage_by_tenant_[tenant];
    if (usage + amount > ComputeTenantShare(tenant, capacity, total_usage_ - usage, {3, 4}))
      return false;
    usage += amount;
    total_usage_ += amount;
    return true;
  }

  void Subtract(const std::string& tenant, int64_t amount) ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    total_usage_ -= amount;
    usage_by_tenant_[tenant] -= amount;
    if (usage_by_tenant_[tenant] == 0) usage_by_tenant_.erase(tenant);
  }

  int64_t GetUsage(const std::string& tenant) const ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    const auto entry = usage_by_tenant_.find(tenant);
    return entry == usage_by_tenant_.end() ? 0 : entry->second;
  }

 private:
  mutable Mutex mutex_;
  absl::flat_hash_map<std::string, int64_t> usage_by_tenant_ ABSL_GUARDED_BY(mutex_);
  int64_t total_usage_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnd
