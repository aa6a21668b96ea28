// Calibration of the key transform of one layer of a block pool.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "server/engine/state/early_tokens.h"

namespace attnd {

// Rows share blocks, so all slots of a layer have one transform, and it must suit requests that
// have not arrived yet. It is therefore provisional until it has seen a few hundred distinct
// tokens. Until then every written token is also kept unquantized, and is written again after each
// refit.
class PoolKeyCalibrator {
 public:
  // Consecutive tokens of a step that go to consecutive slots.
  struct SlotRun {
    Range tokens;  // Indices into the step's tensors.
    int64_t first_slot;
    bool starts_context;  // Whether the first token is at position 0.
  };
  // One token for each slot that has been written.
  using TokensBySlot = std::map<int64_t, std::shared_ptr<const EarlyTokens>>;

  // `spec` must outlive the calibrator.
  explicit PoolKeyCalibrator(const LayerSpec& spec)
      : spec_(spec), is_final_(!IsQuantized(spec.k_type)) {}

  // Samples a step's tokens, before they are written, and refits the transform if that is due. If
  // it returns true, the transform has changed, and early_tokens() must be written again. Only the
  // tensors of `tokens` are used, and K must not be empty. Requires !is_final().
  bool UpdateTransform(const BatchEntry& tokens, std::span<const SlotRun> runs,
                       bool is_batch_invariant);
  // Call this when that step has succeeded. It keeps the tokens, or makes the transform final.
  void CommitTokens(const BatchEntry& tokens, std::span<const SlotRun> runs);
  // These two apply changes of the pool's slots to early_tokens().
  void CopySlot(int64_t source, int64_t destination);
  void EraseSlots(Range slots);
  // Keeps the current transform for good, and frees the tokens and samples.
  void Finalize();

  bool is_final() const { return is_final_; }
  const TokensBySlot& early_tokens() const { return early_tokens_; }
  // The view is valid until the next UpdateTransform.
  KeyTransform transform() const {
    return {transform_.empty() ? nullptr : transform_.data(), spec_.key_format().padded_dim};
  }

 private:
  // Adds some of `tokens` to samples_, and returns how many.
  int64_t AddSamples(const BatchEntry& tokens, std::span<const SlotRun> runs);
  std::span<const float> GetSamples() const;

  const LayerSpec& spec_;
  bool is_final_;
  bool is_last_fit_ = false;      // Whether the next CommitTokens makes the transform final.
  std::vector<float> transform_;  // Empty for the identity.
  TokensBySlot early_tokens_;
  std::unique_ptr<const EarlyTokens> samples_;  // The latest distinct samples, or null.
  // The estimated number of distinct tokens so far, and its value at the last fit.
  int64_t distinct_token_count_ = 0;
  int64_t fitted_token_count_ = 0;
};

}  // namespace attnd
