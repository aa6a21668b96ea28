#include "server/engine/state/key_calibrator.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/numerics/key_calibration.h"
#include "server/cache/kv_magnitude.h"

namespace attnd {
namespace {

// Fitting time grows with the sample count. With 32 samples, the error of the estimated mean adds
// 3% to the variance of the centered keys.
constexpr int64_t kMaxCalibrationSamples = 32;
// This limit keeps one sequence's exported metadata within a message. Layers beyond it export no
// early tokens, so their transforms become final.
constexpr int64_t kMaxExportedEarlyTokenBytes = 16 << 20;

int64_t CountBytes(std::span<const float> values) { return std::ssize(std::as_bytes(values)); }

absl::Status CheckEarlyTokens(const LayerSpec& spec, std::span<const float> values) {
  if (values.empty()) return absl::OkStatus();
  const SampleLayout layout(spec);
  const int64_t max_tokens = IsQuantized(spec.k_type) ? KeyCalibrator::kCalibrationTokens - 1 : 0;
  if (std::ssize(values) % layout.token_size() != 0 || layout.CountTokens(values) > max_tokens) {
    return InvalidArgumentError(
        "early_tokens has %d values; expected %d for each of at most %d tokens", values.size(),
        layout.token_size(), max_tokens);
  }
  ATTND_RETURN_IF_ERROR(CheckKvMagnitude("early_tokens' K",
                                         ComputeMaxMagnitude(layout.ViewKeys(values)), spec.k_type,
                                         /*is_read_as_v=*/false));
  return CheckKvMagnitude("early_tokens' V", ComputeMaxMagnitude(layout.ViewValues(values)),
                          spec.v_type,
                          /*is_read_as_v=*/true);
}

}  // namespace

std::span<const float> KeyCalibrator::GetEarlyTokens(int64_t layer) const {
  if (layer >= std::ssize(early_tokens_) || !early_tokens_[layer]) return {};
  return early_tokens_[layer]->values();
}

void KeyCalibrator::SetEarlyTokens(int64_t layer, std::vector<float> values) {
  if (values.empty() && layer >= std::ssize(early_tokens_)) return;
  early_tokens_.resize(Max(std::ssize(early_tokens_), layer + 1));
  early_tokens_[layer] =
      values.empty() ? nullptr : std::make_shared<const EarlyTokens>(std::move(values));
}

std::optional<BatchEntry> KeyCalibrator::CalibrateLayer(int64_t layer, const LayerSpec& spec,
                                                        const BatchEntry& entry,
                                                        bool is_batch_invariant) {
  const int64_t position = entry.appended_positions().begin;
  if (position >= kCalibrationTokens) return std::nullopt;
  const SampleLayout layout(spec);
  std::span<const float> earlier_tokens;
  if (!is_batch_invariant) earlier_tokens = GetEarlyTokens(layer);
  // Stored tokens that have no unquantized copy cannot be rewritten, so the transform is final.
  if (layout.CountTokens(earlier_tokens) < position) {
    SetEarlyTokens(layer, {});
    return std::nullopt;
  }
  earlier_tokens = earlier_tokens.first(position * layout.token_size());

  // Samples are spread over the append, because rotary channels change with position.
  std::vector<float> samples(earlier_tokens.begin(), earlier_tokens.end());
  const int64_t token_count = entry.k.shape.tokens;
  const int64_t sample_count =
      is_batch_invariant ? 1 : Min(token_count, kMaxCalibrationSamples + 1 - position);
  samples.reserve(samples.size() + sample_count * layout.token_size());
  for (int64_t sample = 0; sample < sample_count; ++sample)
    layout.AddToken(entry, sample * token_count / sample_count, samples);
  // The final fit skips the first token, which is usually an attention sink with an outlier key.
  const bool is_final = entry.length >= kCalibrationTokens;
  const auto fit_samples =
      std::span(samples).subspan(is_final && !is_batch_invariant ? layout.token_size() : 0);
  std::vector<float> transform =
      FitKeyTransform(spec, layout.ViewKeys(fit_samples), layout.ViewQueries(fit_samples));
  const bool has_changed = transform != transforms_.GetValues(layer);
  if (has_changed) transforms_.SetValues(layer, std::move(transform));

  // Even if the new tokens are not kept, the earlier ones are, since the append may still fail.
  if (is_final || is_batch_invariant || !EarlyTokens::HasCapacity())
    samples = {earlier_tokens.begin(), earlier_tokens.end()};
  samples.shrink_to_fit();
  SetEarlyTokens(layer, std::move(samples));
  if (!has_changed || position == 0) return std::nullopt;
  last_rewrite_length_ = position;
  has_unexported_rewrite_ = true;
  earlier_tokens = GetEarlyTokens(layer).first(earlier_tokens.size());
  return BatchEntry{.pages = entry.pages,
                    .first_page = entry.first_page,
                    .layer_offset = entry.layer_offset,
                    .length = position,
                    .k = layout.ViewKeys(earlier_tokens),
                    .v = layout.ViewValues(earlier_tokens),
                    .key_transform = transforms_.GetView(layer, spec)};
}

void KeyCalibrator::CommitLength(int64_t layer, int64_t length) {
  if (length >= kCalibrationTokens) SetEarlyTokens(layer, {});
}

void KeyCalibrator::MoveTokens(int64_t layer, const TokenMoves& moves) {
  std::vector<float> values(std::from_range, GetEarlyTokens(layer));
  if (values.empty()) return;
  const int64_t token_size = SampleLayout(*moves.layer).token_size();
  int64_t slot = moves.first_destination_slot;
  for (const int64_t source : moves.source_slots) {
    if ((source + 1) * token_size > std::ssize(values)) break;
    std::copy_n(&values[source * token_size], token_size, &values[slot++ * token_size]);
  }
  values.resize(Min(std::ssize(values), slot * token_size));
  SetEarlyTokens(layer, std::move(values));
}

std::vector<KeyCalibration> KeyCalibrator::ExportCalibrations(const ModelState& model) {
  has_unexported_rewrite_ = false;
  std::vector<KeyCalibration> calibrations(model.layers.size());
  int64_t bytes = 0;
  for (int64_t layer = 0; layer < std::ssize(calibrations); ++layer) {
    calibrations[layer].transform = transforms_.GetValues(layer);
    const std::span<const float> tokens = GetEarlyTokens(layer);
    bytes += CountBytes(tokens);
    if (bytes <= kMaxExportedEarlyTokenBytes) calibrations[layer].early_tokens.assign_range(tokens);
  }
  if (bytes == 0 && transforms_.is_identity()) return {};
  return calibrations;
}

void KeyCalibrator::ImportEarlyTokens(std::span<const KeyCalibration> calibrations) {
  for (int64_t layer = 0; layer < std::ssize(calibrations); ++layer) {
    if (EarlyTokens::HasCapacity()) SetEarlyTokens(layer, calibrations[layer].early_tokens);
  }
}

absl::Status CheckKeyCalibrations(const ModelState& model,
                                  std::span<const KeyCalibration> calibrations) {
  if (!calibrations.empty() && calibrations.size() != model.layers.size()) {
    return InvalidArgumentError(
        "outline.key_calibrations has %d values; expected one for each of %d layers",
        calibrations.size(), model.layers.size());
  }
  for (int64_t layer = 0; layer < std::ssize(calibrations); ++layer) {
    absl::Status status = CheckKeyTransform(model.layers[layer], calibrations[layer].transform);
    status.Update(CheckEarlyTokens(model.layers[layer], calibrations[layer].early_tokens));
    ATTND_RETURN_IF_ERROR(PrefixErrorPath("outline.key_calibrations", layer, status));
  }
  return absl::OkStatus();
}

KeyTransforms CollectKeyTransforms(std::span<const KeyCalibration> calibrations) {
  KeyTransforms transforms;
  for (int64_t layer = 0; layer < std::ssize(calibrations); ++layer) {
    if (!calibrations[layer].transform.empty())
      transforms.SetValues(layer, calibrations[layer].transform);
  }
  return transforms;
}

}  // namespace attnd
