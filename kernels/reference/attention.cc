#include "kernels/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace attnd {
namespace {

ErrorBounds GetTypeErrorBounds(DataType type) {
  switch (type) {
    case DataType::kF16:
      return {1e-3, 5e-4};
    case DataType::kBf16:
      return {6e-3, 2.5e-3};
    case DataType::kInt8:
      return {1.5e-2, 8e-3};
    case DataType::kFp8:
      return {5e-2, 8e-3};
    case DataType::kInt4:
      return {0.14, 8e-3};
    default:
      return {2e-5, 2e-5};
  }
}

}  // namespace

ReferenceResult ComputeReferenceAttention(const LayerSpec& layer, const TensorView& q,
                                          const TensorView& k, const TensorView& v,
                                          Visibility visibility) {
  const std::vector<float> queries = ToFloats(q);
  const std::vector<float> keys = ToFloats(k);
  const std::vector<float> separate_values = layer.v_from_k ? std::vector<float>() : ToFloats(v);
  const std::vector<float>& values = layer.v_from_k ? keys : separate_values;
  const int64_t value_stride = layer.v_from_k ? layer.qk_dim : layer.v_dim;
  const int64_t row_count = q.shape.tokens * layer.q_heads;
  ReferenceResult result{std::vector<double>(row_count * layer.v_dim),
                         std::vector<double>(row_count)};
  std::vector<std::pair<int64_t, double>> scores;  // (key, score) for each visible key.

  for (int64_t row = 0; row < row_count; ++row) {
    const int64_t head = row % layer.q_heads;
    const int64_t kv_head = head / layer.group_size();
    double max = layer.sinks.empty() ? -std::numeric_limits<double>::infinity() : layer.sinks[head];
    scores.clear();
    for (int64_t key = 0; key < k.shape.tokens; ++key) {
      const std::optional<VisiblePair> pair = visibility(row / layer.q_heads, head, key);
      if (!pair) continue;
      const float* key_vector = &keys[(key * layer.kv_heads + kv_head) * layer.qk_dim];
      double score = 0;
      for (int64_t i = 0; i < layer.qk_dim; ++i) {
        score += double{queries[row * layer.qk_dim + i]} * key_vector[i];
      }
      score *= layer.scale;
      if (layer.softcap > 0) score = layer.softcap * std::tanh(score / layer.softcap);
      if (!layer.alibi_slopes.empty()) {
        score -= layer.alibi_slopes[head] * static_cast<double>(std::abs(pair->distance));
      }
      scores.emplace_back(key, score + pair->bias);
      max = std::max(max, scores.back().second);
    }
    double sum = layer.sinks.empty() ? 0 : std::exp(layer.sinks[head] - max);
    double* out = &result.out[row * layer.v_dim];
    for (const auto& [key, score] : scores) {
      const double weight = std::exp(score - max);
      const float* value = &values[(key * layer.kv_heads + kv_head) * value_stride];
      for (int64_t i = 0; i < layer.v_dim; ++i) out[i] += weight * value[i];
      sum += weight;
    }
    for (int64_t i = 0; sum != 0 && i < layer.v_dim; ++i) out[i] /= sum;
    result.lse[row] = max + std::log(sum);
  }
  return result;
}

ReferenceResult ComputeReferenceAttention(const LayerSpec& layer, const TensorView& q,
                                          const TensorView& k, const TensorView& v) {
  return ComputeReferenceAttention(
      layer, q, k, v, [&](int64_t token, int64_t, int64_t key) -> std::optional<VisiblePair> {
        const int64_t position = k.shape.tokens - q.shape.tokens + token;
        if (key > position || !IsInWindow(layer, position, key)) return std::nullopt;
        return VisiblePair{position - key};
      });
}

bool IsInWindow(const LayerSpec& layer, int64_t query, int64_t key) {
  return key > query - layer.window && key / layer.chunk == query / layer.chunk;
}

double ComputeRelativeError(std::span<const float> actual, std::span<const double> expected) {
  if (actual.size() != expected.size()) return std::numeric_limits<double>::infinity();
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

ErrorBounds GetErrorBounds(const LayerSpec& layer) {
  return std::ranges::max(GetTypeErrorBounds(layer.k_type), GetTypeErrorBounds(layer.v_type), {},
                          &ErrorBounds::against_inputs);
}

}  // namespace attnd
