#include "server/engine/pools/pool_key_calibrator.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "kernels/numerics/key_calibration.h"

namespace attnd {
namespace {

// The transform is final after this many distinct tokens, or this many slots of any tokens.
constexpr int64_t kFinalDistinctTokens = 256;
constexpr int64_t kMaxEarlySlots = 4096;
constexpr int64_t kMaxStepSamples = 64;
constexpr int64_t kMaxKeptSamples = 128;
// A step with this many distinct samples is enough for a fit, so it replaces the earlier samples,
// which may come from a warm-up.
constexpr int64_t kSufficientSamples = 32;
// Up to this many distinct tokens, each one causes a refit. After that, each doubling does.
constexpr int64_t kAlwaysRefitTokens = 16;
// Two tokens are duplicates if their values differ by at most 1/32 of their norm.
constexpr double kDuplicateEnergyFraction = 1.0 / 1024;

// Returns whether `samples` has a token with nearly the V of the last token of `candidates`. A
// warm-up repeats one token, whose keys differ only by RoPE and whose values differ only by
// rounding. A fit to those would underestimate the variance of most channels.
bool ContainsDuplicate(const LayerSpec& spec, std::span<const float> samples,
                       std::span<const float> candidates) {
  // This compares the first KV head. With v_from_k, V is the start of K.
  const int64_t token_size = SampleLayout(spec).token_size();
  const int64_t first_column = spec.v_from_k ? 0 : spec.qk_dim;
  const std::span<const float> value = candidates.last(token_size).subspan(first_column);
  for (int64_t first = first_column; first < std::ssize(samples); first += token_size) {
    double energy = 0;
    double difference_energy = 0;
    for (int64_t i = 0; i < spec.v_dim; ++i) {
      const double element = value[i];
      const double difference = element - samples[first + i];
      energy += element * element;
      difference_energy += difference * difference;
    }
    if (difference_energy <= kDuplicateEnergyFraction * energy) return true;
  }
  return false;
}

}  // namespace

std::span<const float> PoolKeyCalibrator::GetSamples() const {
  if (samples_ == nullptr) return {};
  return samples_->values();
}

int64_t PoolKeyCalibrator::AddSamples(const BatchEntry& tokens, std::span<const SlotRun> runs) {
  // A context's first token is usually an attention sink with an outlier key, so it is skipped.
  absl::flat_hash_set<int64_t> skipped_tokens;
  for (const SlotRun& run : runs) {
    if (run.starts_context) skipped_tokens.insert(run.tokens.begin);
  }
  // Samples are spread over the step, because rotary channels change with position.
  const SampleLayout layout(spec_);
  const int64_t token_count = tokens.k.shape.tokens;
  const int64_t candidate_count = Min(token_count, kMaxStepSamples);
  std::vector<float> samples(std::from_range, GetSamples());
  const int64_t earlier_count = layout.CountTokens(samples);
  for (int64_t index = 0; index < candidate_count; ++index) {
    const int64_t token = index * token_count / candidate_count;
    if (skipped_tokens.contains(token)) continue;
    const size_t size = samples.size();
    layout.AddToken(tokens, token, samples);
    if (ContainsDuplicate(spec_, std::span(samples).first(size), samples)) samples.resize(size);
  }
  const int64_t added_count = layout.CountTokens(samples) - earlier_count;
  if (added_count == 0) return 0;
  // A few distinct samples among many duplicates do not stand for the tokens between them.
  const bool is_sufficient = added_count >= kSufficientSamples;
  distinct_token_count_ +=
      is_sufficient ? added_count * token_count / candidate_count : added_count;
  const int64_t kept_count =
      is_sufficient ? added_count : Min(earlier_count + added_count, kMaxKeptSamples);
  samples_ = std::make_unique<const EarlyTokens>(
      std::vector(samples.end() - kept_count * layout.token_size(), samples.end()));
  return added_count;
}

bool PoolKeyCalibrator::UpdateTransform(const BatchEntry& tokens, std::span<const SlotRun> runs,
                                        bool is_batch_invariant) {
  const SampleLayout layout(spec_);
  const int64_t token_count = tokens.k.shape.tokens;
  // With batch invariance, no output may depend on a later token, so only the first key is used.
  const int64_t added_count = is_batch_invariant ? 0 : AddSamples(tokens, runs);
  is_last_fit_ = is_batch_invariant || distinct_token_count_ >= kFinalDistinctTokens ||
                 std::ssize(early_tokens_) + token_count > kMaxEarlySlots ||
                 !EarlyTokens::HasCapacity(token_count * layout.token_size());
  const bool is_refit_due = added_count >= kSufficientSamples ||
                            distinct_token_count_ >= 2 * fitted_token_count_ ||
                            (added_count > 0 && distinct_token_count_ <= kAlwaysRefitTokens);
  if (!is_last_fit_ && !is_refit_due) return false;

  std::vector<float> first_token;
  if (samples_ == nullptr) layout.AddToken(tokens, 0, first_token);
  const std::span<const float> samples = samples_ == nullptr ? first_token : GetSamples();
  std::vector<float> transform =
      FitKeyTransform(spec_, layout.ViewKeys(samples), layout.ViewQueries(samples));
  fitted_token_count_ = distinct_token_count_;
  if (transform == transform_) return false;
  transform_ = std::move(transform);
  return true;
}

void PoolKeyCalibrator::CommitTokens(const BatchEntry& tokens, std::span<const SlotRun> runs) {
  if (is_last_fit_) return Finalize();
  const SampleLayout layout(spec_);
  for (const SlotRun& run : runs) {
    for (int64_t offset = 0; offset < run.tokens.size(); ++offset) {
      std::vector<float> values;
      layout.AddToken(tokens, run.tokens.begin + offset, values);
      early_tokens_[run.first_slot + offset] =
          std::make_shared<const EarlyTokens>(std::move(values));
    }
  }
}

void PoolKeyCalibrator::CopySlot(int64_t source, int64_t destination) {
  const auto found = early_tokens_.find(source);
  if (found == early_tokens_.end()) return EraseSlots({destination, destination + 1});
  early_tokens_[destination] = found->second;
  if (std::ssize(early_tokens_) > kMaxEarlySlots) Finalize();
}

void PoolKeyCalibrator::EraseSlots(Range slots) {
  early_tokens_.erase(early_tokens_.lower_bound(slots.begin), early_tokens_.lower_bound(slots.end));
}

void PoolKeyCalibrator::Finalize() {
  is_final_ = true;
  early_tokens_.clear();
  samples_.reset();
}

}  // namespace attnd
