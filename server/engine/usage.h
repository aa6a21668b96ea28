// Per-tenant and per-model usage for metrics. It is not in ServerInfo, which any tenant can read.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

namespace attnd {

struct ModelKey {
  std::string tenant;
  std::string model;  // Empty for a call that has no model.

  auto operator<=>(const ModelKey&) const = default;
};

// The tokens that some sequences looked up in the prefix cache, and those that they found there.
struct PrefixUsage {
  int64_t queried_tokens = 0;
  int64_t hit_tokens = 0;
  int64_t hit_bytes = 0;

  PrefixUsage& operator+=(const PrefixUsage& other) {
    queried_tokens += other.queried_tokens;
    hit_tokens += other.hit_tokens;
    hit_bytes += other.hit_bytes;
    return *this;
  }
};

struct ModelUsage {
  ModelKey key;
  int64_t sequence_count = 0;
  int64_t pin_count = 0;
  int64_t block_pool_count = 0;
};

struct TenantUsage {
  std::string tenant;
  int64_t cache_bytes = 0;
  int64_t quota_bytes = 0;  // INT64_MAX for no quota.
};

struct EngineUsage {
  std::vector<ModelUsage> models;
  std::vector<TenantUsage> tenants;
  int64_t relocated_bytes = 0;
  int64_t expired_pin_count = 0;
  int64_t expired_block_pool_count = 0;
};

}  // namespace attnd
