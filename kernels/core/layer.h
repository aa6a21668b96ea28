// The description of an attention layer: Layer as callers write it, and LayerSpec as kernels use
// it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/range.h"
#include "kernels/core/data_type.h"
#include "kernels/numerics/quantize.h"

namespace attnd {

inline constexpr int64_t kMaxHeads = 1024;
inline constexpr int64_t kMaxHeadDim = 2048;
// This limit keeps sums of positions and of costs far from 64-bit overflow.
inline constexpr int64_t kMaxSequenceTokens = int64_t{1} << 31;

// The largest magnitude allowed in V. The sum of kMaxSequenceTokens such values, each with a
// probability of 1, is finite in f32.
inline constexpr float kMaxValueMagnitude = 1e28F;

enum class MagnitudeCheck : uint8_t { kValid, kNotFinite, kValueTooLarge };

// Checks whether a cache of `cache_type` accepts a tensor whose largest absolute element is
// `max_magnitude`. `is_value` is true for V, and for K if V is read from K; the magnitude must then
// also be at most `value_limit`.
MagnitudeCheck ClassifyMagnitude(DataType cache_type, float max_magnitude, bool is_value,
                                 float value_limit = kMaxValueMagnitude);

// One attention layer. Each score is scaled, then soft-capped, then biased.
struct Layer {
  int64_t q_heads = 0;
  int64_t kv_heads = 0;  // Any divisor of q_heads.
  int64_t qk_dim = 0;
  std::optional<int64_t> v_dim;  // Default: qk_dim.
  std::optional<float> scale;    // Default: qk_dim^-0.5.
  // The sliding window's size in keys, including the query's own. Default: unlimited.
  std::optional<int64_t> window;
  // Chunked attention: a query attends only to keys in its own aligned chunk of this many
  // positions.
  std::optional<int64_t> chunk;
  std::optional<float> softcap;  // A score becomes softcap × tanh(score / softcap).
  // One per query head. ALiBi adds −slope × distance to each score.
  std::vector<float> alibi_slopes;
  // Attention sinks: one logit per query head, added only to the softmax denominator.
  std::vector<float> sinks;
  bool v_from_k = false;  // Latent attention (MLA): V is the first v_dim elements of K.
  // If set, the layer stores no KV and reads the cache of that earlier layer.
  std::optional<int64_t> kv_from_layer;
  std::optional<DataType> k_type;  // Default: the model's kv_type.
  std::optional<DataType> v_type;  // Default: the model's kv_type, or k_type with v_from_k.
  bool sinks_per_step = false;     // If true, each step supplies the sinks.
};

// Returns the standard ALiBi slopes (Press et al.) for `q_heads` heads.
std::vector<float> AlibiSlopes(int64_t q_heads);

// Checks that `values` is empty or has one value of bounded magnitude per query head. Errors name
// `field`.
absl::Status CheckPerHeadValues(const char* field, const std::vector<float>& values,
                                int64_t q_heads);

// A validated Layer with its defaults filled in.
struct LayerSpec {
  int64_t q_heads = 0;
  int64_t kv_heads = 0;
  int64_t qk_dim = 0;
  int64_t v_dim = 0;
  float scale = 0;
  int64_t window = kMaxSequenceTokens;
  int64_t chunk = kMaxSequenceTokens;
  float softcap = 0;  // 0 disables the softcap.
  std::vector<float> alibi_slopes;
  std::vector<float> sinks;
  bool v_from_k = false;
  DataType k_type = DataType::kF32;
  DataType v_type = DataType::kF32;

  // Validates `layer`. `kv_type` is the default for its k_type and v_type.
  static absl::StatusOr<LayerSpec> Resolve(const Layer& layer, DataType kv_type);

  // The number of query heads per KV head.
  int64_t group_size() const { return q_heads / kv_heads; }
  int64_t max_visible_keys() const { return std::min(window, chunk); }
  bool is_windowed() const { return max_visible_keys() < kMaxSequenceTokens; }
  KvHeadFormat key_format() const { return KvHeadFormat::ForKeys(k_type, qk_dim); }
  KvHeadFormat value_format() const {
    return v_from_k ? key_format() : KvHeadFormat::ForValues(v_type, v_dim);
  }
  // The block size of the Hadamard rotation for quantised keys: the largest power of two that
  // divides the padded qk_dim. With v_from_k it also divides the padded v_dim, so that the rotation
  // of the output can be inverted.
  int64_t rotation_block() const {
    const int64_t sizes = RoundUp(qk_dim, kBlock) | (v_from_k ? RoundUp(v_dim, kBlock) : 0);
    return sizes & -sizes;
  }
  // The bytes of K and V per token, over all KV heads. Quantised heads always count their scales
  // and padding. Float heads count their padding only if `includes_float_padding`.
  int64_t token_bytes(bool includes_float_padding = false) const;
  // The floating-point operations per (query token, key) pair, over all query heads.
  int64_t pair_flops() const { return 2 * q_heads * (qk_dim + v_dim); }

  // Returns the keys that any query at the positions `queries` attends to, under causal masking and
  // the layer's window and chunk. Negative positions attend to nothing.
  Range GetVisibleKeys(Range queries) const {
    const int64_t chunk_start = queries.begin < chunk ? 0 : queries.begin / chunk * chunk;
    return {std::max(chunk_start, queries.begin + 1 - window), std::max<int64_t>(0, queries.end)};
  }

  // Returns the number of unmasked (query, key) pairs per head.
  int64_t CountVisiblePairs(Range queries) const;

  bool operator==(const LayerSpec&) const = default;
};

}  // namespace attnd
