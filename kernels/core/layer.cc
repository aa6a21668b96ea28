#include "kernels/core/layer.h"

#include <bit>
#include <cmath>

#include "common/status.h"

namespace attnd {

namespace {

// The kernels compute 2 / softcap in f32, which is accurate enough only within this range.
constexpr float kMinSoftcap = 1e-6F;
constexpr float kMaxSoftcap = 1e9F;
// With this limit, an ALiBi slope times any distance is finite in f32.
constexpr float kMaxPerHeadValue = 1e20F;

absl::Status CheckStorageFormat(const LayerSpec& spec) {
  ATTND_RETURN_IF_ERROR(CheckCacheType("k_type", spec.k_type));
  ATTND_RETURN_IF_ERROR(CheckCacheType("v_type", spec.v_type));
  if (spec.v_from_k && spec.v_dim > spec.qk_dim) {
    return InvalidArgumentError(
        "v_dim is %d; expected at most qk_dim (%d), because with v_from_k V is part of K",
        spec.v_dim, spec.qk_dim);
  }
  if (spec.v_from_k && spec.v_type != spec.k_type) {
    return InvalidArgumentError(
        "v_type is %s; expected k_type (%s), because with v_from_k V is part of K",
        GetTypeName(spec.v_type), GetTypeName(spec.k_type));
  }
  return absl::OkStatus();
}

}  // namespace

MagnitudeCheck ClassifyMagnitude(DataType cache_type, float max_magnitude, bool is_value,
                                 float value_limit) {
  if (!IsFiniteIn(cache_type, max_magnitude)) return MagnitudeCheck::kNotFinite;
  return is_value && max_magnitude > value_limit ? MagnitudeCheck::kValueTooLarge
                                                 : MagnitudeCheck::kValid;
}

absl::Status CheckPerHeadValues(const char* field, const std::vector<float>& values,
                                int64_t q_heads) {
  if (!values.empty() && std::ssize(values) != q_heads) {
    return InvalidArgumentError("%s has %d values; expected one for each of %d query heads", field,
                                values.size(), q_heads);
  }
  for (size_t head = 0; head < values.size(); ++head) {
    if (std::abs(values[head]) <= kMaxPerHeadValue) continue;
    return InvalidArgumentError("%s[%d] is %g; expected a magnitude of at most %g", field, head,
                                values[head], kMaxPerHeadValue);
  }
  return absl::OkStatus();
}

std::vector<float> AlibiSlopes(int64_t q_heads) {
  // The first power_of_two heads form a geometric series that ends at 2^-8. The remaining heads
  // take the geometric midpoints of that series, steepest first.
  const auto power_of_two =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(q_heads, 1)));
  std::vector<float> slopes;
  for (int64_t head = 0; head < q_heads; ++head) {
    const int64_t half_steps = head < power_of_two ? 2 * (head + 1) : 2 * (head - power_of_two) + 1;
    slopes.push_back(
        std::exp2(-4 * static_cast<float>(half_steps) / static_cast<float>(power_of_two)));
  }
  return slopes;
}

absl::StatusOr<LayerSpec> LayerSpec::Resolve(const Layer& layer, DataType kv_type) {
  LayerSpec spec{.q_heads = layer.q_heads,
                 .kv_heads = layer.kv_heads,
                 .qk_dim = layer.qk_dim,
                 .v_dim = layer.v_dim.value_or(layer.qk_dim),
                 .window = layer.window.value_or(kMaxSequenceTokens),
                 .chunk = layer.chunk.value_or(kMaxSequenceTokens),
                 .softcap = layer.softcap.value_or(0),
                 .alibi_slopes = layer.alibi_slopes,
                 .sinks = layer.sinks,
                 .v_from_k = layer.v_from_k,
                 .k_type = layer.k_type.value_or(kv_type)};
  spec.v_type = layer.v_type.value_or(layer.v_from_k ? spec.k_type : kv_type);
  ATTND_RETURN_IF_ERROR(CheckRange("q_heads", spec.q_heads, 1, kMaxHeads));
  if (spec.kv_heads < 1 || spec.q_heads % spec.kv_heads != 0) {
    return InvalidArgumentError("kv_heads is %d; expected a divisor of q_heads (%d)", spec.kv_heads,
                                spec.q_heads);
  }
  ATTND_RETURN_IF_ERROR(CheckRange("qk_dim", spec.qk_dim, 1, kMaxHeadDim));
  ATTND_RETURN_IF_ERROR(CheckRange("v_dim", spec.v_dim, 1, kMaxHeadDim));
  ATTND_RETURN_IF_ERROR(CheckRange("window", spec.window, 1, kMaxSequenceTokens));
  ATTND_RETURN_IF_ERROR(CheckRange("chunk", spec.chunk, 1, kMaxSequenceTokens));
  if (layer.softcap && !(spec.softcap >= kMinSoftcap && spec.softcap <= kMaxSoftcap)) {
    return InvalidArgumentError("softcap is %g; expected %g to %g", spec.softcap, kMinSoftcap,
                                kMaxSoftcap);
  }
  ATTND_RETURN_IF_ERROR(CheckPerHeadValues("alibi_slopes", spec.alibi_slopes, spec.q_heads));
  ATTND_RETURN_IF_ERROR(CheckPerHeadValues("sinks", spec.sinks, spec.q_heads));
  if (layer.sinks_per_step && !layer.sinks.empty()) {
    return InvalidArgumentError(
        "sinks and sinks_per_step are both set; expected one source of sinks");
  }
  ATTND_RETURN_IF_ERROR(CheckStorageFormat(spec));
  spec.scale = layer.scale.value_or(static_cast<float>(1 / std::sqrt(spec.qk_dim)));
  if (!std::isfinite(spec.scale))
    return InvalidArgumentError("scale is %g; expected a finite number", spec.scale);
  return spec;
}

int64_t LayerSpec::CountVisiblePairs(Range queries) const {
  const auto count_pairs_in_chunk = [&](int64_t count) {
    // Query i of a chunk attends to min(i + 1, window) keys.
    const int64_t unclipped_count = std::min(count, window);
    return unclipped_count * (unclipped_count + 1) / 2 + (count - unclipped_count) * window;
  };
  const auto count_pairs_before = [&](int64_t position) {
    // Most layers have no chunks, and this avoids a division for each entry of a batch.
    if (position < chunk) return count_pairs_in_chunk(Max(0, position));
    return position / chunk * count_pairs_in_chunk(chunk) + count_pairs_in_chunk(position % chunk);
  };
  return count_pairs_before(queries.end) - count_pairs_before(queries.begin);
}

int64_t LayerSpec::token_bytes(bool includes_float_padding) const {
  const auto get_head_bytes = [&](const KvHeadFormat& format, int64_t dim) {
    return IsFloat(format.type) && !includes_float_padding ? dim * GetElementSize(format.type)
                                                           : format.bytes();
  };
  return kv_heads * (get_head_bytes(key_format(), qk_dim) +
                     (v_from_k ? 0 : get_head_bytes(value_format(), v_dim)));
}

}  // namespace attnd
