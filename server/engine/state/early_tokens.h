// Unquantized copies of tokens, which are kept until their layer's key transform is final.
#pragma once

#include <atomic>
#include <span>
#include <utility>
#include <vector>

#include "kernels/core/batch.h"

namespace attnd {

// The layout of unquantized tokens: f32 [tokens, kv_heads, K | V | Q]. Q is one of the KV head's
// query heads, chosen round-robin, or zeros if the token was appended without Q.
class SampleLayout {
 public:
  explicit SampleLayout(const LayerSpec& spec)
      : spec_(spec), v_dim_(spec.v_from_k ? 0 : spec.v_dim), head_size_(2 * spec.qk_dim + v_dim_) {}

  int64_t token_size() const { return spec_.kv_heads * head_size_; }
  int64_t CountTokens(std::span<const float> values) const {
    return std::ssize(values) / token_size();
  }

  TensorView ViewKeys(std::span<const float> values) const {
    return ViewColumns(values, 0, spec_.qk_dim);
  }
  TensorView ViewValues(std::span<const float> values) const {
    return spec_.v_from_k ? TensorView() : ViewColumns(values, spec_.qk_dim, v_dim_);
  }
  TensorView ViewQueries(std::span<const float> values) const {
    return ViewColumns(values, spec_.qk_dim + v_dim_, spec_.qk_dim);
  }

  void AddToken(const BatchEntry& entry, int64_t token, std::vector<float>& values) const {
    const int64_t group_size = spec_.group_size();
    const int64_t head_in_group = CountTokens(values) % group_size;
    values.resize(values.size() + token_size());
    float* destination = &values[values.size() - token_size()];
    for (int64_t head = 0; head < spec_.kv_heads; ++head, destination += head_size_) {
      LoadValues(entry.k.type, entry.k.At(token, head), spec_.qk_dim, destination);
      if (v_dim_ > 0)
        LoadValues(entry.v.type, entry.v.At(token, head), v_dim_, destination + spec_.qk_dim);
      if (entry.q.shape.tokens == 0) continue;
      LoadValues(entry.q.type, entry.q.At(token, head * group_size + head_in_group), spec_.qk_dim,
                 destination + spec_.qk_dim + v_dim_);
    }
  }

 private:
  TensorView ViewColumns(std::span<const float> values, int64_t first_column, int64_t dim) const {
    return {reinterpret_cast<const std::byte*>(values.data() + first_column),
            DataType::kF32,
            {CountTokens(values), spec_.kv_heads, dim},
            token_size(),
            head_size_};
  }

  const LayerSpec& spec_;
  int64_t v_dim_;
  int64_t head_size_;
};

// Tokens in a SampleLayout, which count toward one memory limit for the whole process.
class EarlyTokens {
 public:
  explicit EarlyTokens(std::vector<float> values) : values_(std::move(values)) {
    total_value_count += std::ssize(values_);
  }
  EarlyTokens(const EarlyTokens&) = delete;
  EarlyTokens& operator=(const EarlyTokens&) = delete;
  ~EarlyTokens() { total_value_count -= std::ssize(values_); }

  // Returns whether `value_count` more values are within the limit. If they are not, the caller
  // keeps no more tokens, and its current transform becomes final.
  static bool HasCapacity(int64_t value_count = 0) {
    return (total_value_count + value_count) * int64_t{sizeof(float)} <= kMaxTotalBytes;
  }

  const std::vector<float>& values() const { return values_; }

 private:
  static constexpr int64_t kMaxTotalBytes = 512 << 20;
  static inline std::atomic<int64_t> total_value_count = 0;

  const std::vector<float> values_;
};

}  // namespace attnd
