// After the Hadamard rotation, the variance of a score's quantisation error is proportional to
// |q'|² |k'|². Each stage of the fit (offset, direction, channel scales) reduces that product over
// the samples. "Energy" below means a sum of squares.
#include "kernels/numerics/key_calibration.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "common/status.h"

namespace attnd {
namespace {

// With fewer samples than this, even isotropic queries appear to have a dominant direction.
constexpr int64_t kMinDirectionSamples = 8;
constexpr float kMaxStretch = 256;
// Stretching may increase the keys' variance by at most this fraction.
constexpr float kStretchVarianceFraction = 0.15F;
// The statistics of RoPE channels change with position, so a channel is rescaled only if the square
// of its log-scale, relative to the median, exceeds this. That is a factor of 1.37.
constexpr float kMinSquaredLogScale = 0.1F;
constexpr float kMaxLogScale = 6;
// A low-frequency RoPE channel looks constant in the first tokens. The fit assumes that it will
// vary by this fraction of its offset, capped at the standard deviation of an average channel.
constexpr float kOffsetDriftFraction = 1.0F / 16;
// This is added to energies to keep their ratios finite. Samples are normalised to a maximum
// magnitude of 1.
constexpr float kTinyEnergy = 1e-16F;
// This is below the smallest scale that a fit can produce, e^(−2 × kMaxLogScale) / (8 ×
// kMaxStretch).
constexpr float kMinScale = 1e-9F;

// One head's samples, of shape [count, padded_dim], divided by `magnitude` so that squares cannot
// overflow.
struct HeadSamples {
  HeadSamples(const TensorView& tensor, int64_t head, bool should_skip_zero_rows)
      : padded_dim(RoundUp(tensor.shape.dim, kBlock)), values(tensor.shape.tokens * padded_dim) {
    for (int64_t token = 0; token < tensor.shape.tokens; ++token) {
      float* const row = GetRow(count);
      LoadValues(tensor.type, tensor.At(token, head), tensor.shape.dim, row);
      const float row_magnitude =
          ComputeMaxMagnitude(TensorView::Dense(row, DataType::kF32, {1, 1, padded_dim}));
      if (!std::isfinite(row_magnitude) || (should_skip_zero_rows && row_magnitude == 0)) continue;
      magnitude = std::max(magnitude, row_magnitude);
      ++count;
    }
    values.resize(count * padded_dim);
    const float inverse = SafeReciprocal(magnitude);
    for (float& value : values) value *= inverse;
  }

  float* GetRow(int64_t index) { return values.data() + index * padded_dim; }
  const float* GetRow(int64_t index) const { return values.data() + index * padded_dim; }

  float ComputeEnergy() const {
    return ComputeDotProduct(values.data(), values.data(), count * padded_dim) + kTinyEnergy;
  }
  float ComputeEnergyAlong(const float* direction) const {
    float energy = kTinyEnergy;
    for (int64_t index = 0; index < count; ++index) {
      const float component = ComputeDotProduct(GetRow(index), direction, padded_dim);
      energy += component * component;
    }
    return energy;
  }
  std::vector<float> ComputeChannelEnergies() const {
    std::vector<float> energies(padded_dim, kTinyEnergy);
    for (int64_t index = 0; index < count; ++index) {
      for (int64_t i = 0; i < padded_dim; ++i) energies[i] += GetRow(index)[i] * GetRow(index)[i];
    }
    return energies;
  }

  int64_t padded_dim;
  std::vector<float> values;
  int64_t count = 0;
  float magnitude = 0;
};

// Returns the queries' first singular vector. It matters only where it dominates, and there the
// power iteration converges in a few steps.
std::vector<float> FindDominantDirection(const HeadSamples& queries) {
  const int64_t padded_dim = queries.padded_dim;
  std::vector<float> direction(queries.GetRow(0), queries.GetRow(1));
  for (int iteration = 0; iteration < 3; ++iteration) {
    std::vector<float> next(padded_dim);
    for (int64_t index = 0; index < queries.count; ++index) {
      const float* const row = queries.GetRow(index);
      const float component = ComputeDotProduct(row, direction.data(), padded_dim);
      for (int64_t i = 0; i < padded_dim; ++i) next[i] += component * row[i];
    }
    const float inverse =
        SafeReciprocal(std::sqrt(ComputeDotProduct(next.data(), next.data(), padded_dim)));
    for (int64_t i = 0; i < padded_dim; ++i) direction[i] = next[i] * inverse;
  }
  return direction;
}

// If one direction holds over half of the queries' energy, sets `w` and returns true. `keys` must
// have their mean subtracted.
bool FitDirection(const HeadSamples& keys, const HeadSamples& queries, float* w) {
  if (queries.count < kMinDirectionSamples) return false;
  const std::vector<float> direction = FindDominantDirection(queries);
  const auto compute_energy_ratio = [&](const HeadSamples& samples) {
    const float energy_along = samples.ComputeEnergyAlong(direction.data());
    return energy_along / std::max(samples.ComputeEnergy() - energy_along, kTinyEnergy);
  };
  const float query_ratio = compute_energy_ratio(queries);
  if (query_ratio < 1) return false;
  const float key_ratio = compute_energy_ratio(keys);
  const float optimum = std::sqrt(std::sqrt(query_ratio) / std::sqrt(key_ratio));
  const float stretch = std::clamp(
      std::min(optimum, std::sqrt(kStretchVarianceFraction / key_ratio)), 1.0F, kMaxStretch);
  for (int64_t i = 0; i < keys.padded_dim; ++i) w[i] = direction[i] * std::sqrt(stretch - 1);
  return true;
}

// Returns the logarithms of the first `dim` energies, minus their median.
std::vector<float> ComputeCenteredLogarithms(std::span<const float> energies, int64_t dim) {
  std::vector<float> logarithms(dim);
  for (int64_t i = 0; i < dim; ++i) logarithms[i] = std::log(energies[i]);
  std::vector<float> sorted = logarithms;
  std::ranges::nth_element(sorted, sorted.begin() + dim / 2);
  for (float& logarithm : logarithms) logarithm -= sorted[dim / 2];
  return logarithms;
}

// Sets the first `dim` elements of `scale` so that every channel has the same ratio of key energy
// to query energy. `noise` is the variance of a log-scale that sampling alone would cause.
void FitScales(std::span<const float> key_energies, std::span<const float> query_energies,
               int64_t dim, float noise, float* scale) {
  const std::vector<float> key_logs = ComputeCenteredLogarithms(key_energies, dim);
  const std::vector<float> query_logs = ComputeCenteredLogarithms(query_energies, dim);
  const float threshold = kMinSquaredLogScale + 2 * noise;
  for (int64_t i = 0; i < dim; ++i) {
    // Later queries may use channels that the samples do not. The scale is therefore clamped to
    // within a factor of 2 of the interval between 1 and the scale that equalises key energies,
    // which does not depend on the queries.
    const float equalizing = std::clamp(-key_logs[i] / 2, -kMaxLogScale, kMaxLogScale);
    const float log_scale = std::clamp((query_logs[i] - key_logs[i]) / 4,
                                       std::min(0.0F, equalizing) - std::numbers::ln2_v<float>,
                                       std::max(0.0F, equalizing) + std::numbers::ln2_v<float>);
    scale[i] = log_scale * log_scale > threshold ? std::exp(log_scale - threshold / log_scale) : 1;
  }
}

// Fits one head and writes its transform to `values`, which must be zeroed. Returns the factor by
// which the transform reduces the error variance.
float FitHead(const LayerSpec& layer, HeadSamples keys, HeadSamples queries, float* values) {
  const int64_t dim = layer.qk_dim;
  const int64_t padded_dim = keys.padded_dim;
  float* const offset = values;
  float* const w = values + padded_dim;
  float* const scale = values + 2 * padded_dim;
  std::fill_n(scale, padded_dim, 1);
  const auto key_count = static_cast<float>(keys.count);
  float gain = keys.ComputeEnergy();

  std::vector<float> mean(padded_dim);
  for (int64_t index = 0; index < keys.count; ++index) {
    for (int64_t i = 0; i < padded_dim; ++i) mean[i] += keys.GetRow(index)[i];
  }
  for (float& value : mean) value /= key_count;
  for (int64_t index = 0; index < keys.count; ++index) {
    for (int64_t i = 0; i < padded_dim; ++i) keys.GetRow(index)[i] -= mean[i];
  }

  if (keys.count == 1) {
    // A single key gives no variance estimate. It is treated as an offset if its score against a
    // unit Gaussian query has a standard deviation above 3.
    const float norm = std::sqrt(gain) * keys.magnitude;
    gain = norm * std::abs(layer.scale) > 3 ? INFINITY : 1;
  } else {
    // With v_from_k, the keys are also the values, so all channels need equal accuracy regardless
    // of the queries.
    const bool uses_queries = queries.count > 0 && !layer.v_from_k;
    if (uses_queries) gain *= queries.ComputeEnergy();
    if (uses_queries && FitDirection(keys, queries, w)) {
      const KeyTransform stretch{values, padded_dim};
      for (int64_t index = 0; index < keys.count; ++index) stretch.TransformKey(keys.GetRow(index));
      for (int64_t index = 0; index < queries.count; ++index)
        stretch.TransformQuery(queries.GetRow(index));
    }

    std::vector<float> key_energies = keys.ComputeChannelEnergies();
    const float mean_energy = keys.ComputeEnergy() / static_cast<float>(dim);
    for (int64_t i = 0; i < dim; ++i) {
      const float drift = mean[i] * kOffsetDriftFraction;
      key_energies[i] = std::max(key_energies[i], std::min(drift * drift * key_count, mean_energy));
    }
    std::vector<float> query_energies = queries.ComputeChannelEnergies();
    if (!uses_queries) {
      // Assumes that each channel contributes equally to the scores.
      for (int64_t i = 0; i < dim; ++i) query_energies[i] = 1 / key_energies[i];
      gain *= std::reduce(query_energies.begin(), query_energies.begin() + dim);
    }
    FitScales(key_energies, query_energies, dim, (uses_queries ? 0.25F : 0.5F) / (key_count - 1),
              scale);

    float key_energy = 0;
    float query_energy = 0;
    for (int64_t i = 0; i < dim; ++i) {
      key_energy += key_energies[i] * scale[i] * scale[i];
      query_energy += query_energies[i] / (scale[i] * scale[i]);
    }
    gain = gain / key_energy / query_energy;
  }

  // Normalises the scales so that the transform cannot enlarge a key. Transformed keys then stay
  // within the bounds that kMaxQuantized guarantees.
  const float max_growth = 2 * (1 + ComputeDotProduct(w, w, padded_dim)) *
                           std::ranges::max(std::span(scale, padded_dim));
  for (int64_t i = 0; i < padded_dim; ++i) {
    scale[i] /= max_growth;
    offset[i] = std::clamp(mean[i] * keys.magnitude, -kMaxQuantized, kMaxQuantized);
  }
  return gain;
}

}  // namespace

std::vector<float> FitKeyTransform(const LayerSpec& layer, const TensorView& keys,
                                   const TensorView& queries) {
  const int64_t head_size = KeyTransform::kVectorCount * layer.key_format().padded_dim;
  std::vector<float> values(layer.kv_heads * head_size);
  float total_gain = 0;
  for (int64_t head = 0; head < layer.kv_heads; ++head) {
    total_gain +=
        FitHead(layer, {keys, head, false}, {queries, head, true}, &values[head * head_size]);
  }
  // With few samples, a fit shows a spurious gain even on Gaussian noise: about 4 for two samples.
  const auto count = static_cast<float>(keys.shape.tokens);
  const float min_gain = 1.25F + 4 / count + 16 / (count * count);
  if (total_gain <= min_gain * static_cast<float>(layer.kv_heads)) return {};
  return values;
}

absl::Status CheckKeyTransform(const LayerSpec& layer, std::span<const float> values) {
  if (values.empty()) return absl::OkStatus();
  const int64_t padded_dim = layer.key_format().padded_dim;
  const int64_t size =
      IsQuantized(layer.k_type) ? layer.kv_heads * KeyTransform::kVectorCount * padded_dim : 0;
  if (std::ssize(values) != size)
    return InvalidArgumentError("transform has %d values; expected %d or none", values.size(),
                                size);
  for (int64_t head = 0; head < layer.kv_heads; ++head) {
    const KeyTransform transform = KeyTransform{values.data(), padded_dim}.SelectHead(head);
    const float stretch =
        1 + ComputeDotProduct(transform.direction(), transform.direction(), padded_dim);
    for (int64_t i = 0; i < padded_dim; ++i) {
      const bool is_padding = i >= layer.qk_dim;
      if (std::abs(transform.offset()[i]) <= (is_padding ? 0 : kMaxQuantized) &&
          (transform.direction()[i] == 0 || !(is_padding || layer.v_from_k)) &&
          transform.scale()[i] >= kMinScale && transform.scale()[i] * stretch <= 0.501F)
        continue;
      return InvalidArgumentError("transform is out of range at KV head %d, channel %d", head, i);
    }
  }
  return absl::OkStatus();
}

}  // namespace attnd
