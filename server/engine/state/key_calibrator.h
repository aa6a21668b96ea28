// Calibration of the transforms that are applied to keys before they are quantized.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/core/backend.h"
#include "proto/api/service.h"
#include "server/cache/key_transforms.h"
#include "server/engine/state/early_tokens.h"
#include "server/engine/state/model_table.h"

namespace attnd {

// Fits the key transforms of one sequence.
//
// A layer's transform becomes final with the append that takes it to kCalibrationTokens. Until then
// the layer's early tokens are also kept unquantized, and each append refits the transform and
// rewrites them. They fill less than one page, so that page is not cached, and the append has
// already made it private.
class KeyCalibrator {
 public:
  // This equals the smallest page size.
  static constexpr int64_t kCalibrationTokens = 16;

  explicit KeyCalibrator(KeyTransforms transforms) : transforms_(std::move(transforms)) {}

  // Refits the layer's transform unless it is final. Call it before submitting `entry`, which must
  // append at least one token to a layer with quantized K. If the transform changes, it returns an
  // entry that rewrites the layer's earlier tokens, which must run first. That entry's tensors are
  // valid until the next call for this layer.
  //
  // With `is_batch_invariant`, only the first key is used, so that no output depends on a later
  // token.
  std::optional<BatchEntry> CalibrateLayer(int64_t layer, const LayerSpec& spec,
                                           const BatchEntry& entry, bool is_batch_invariant);
  // Call this after a successful append. It frees the early tokens once the transform is final.
  void CommitLength(int64_t layer, int64_t length);
  // Applies `moves` to the early tokens, as Backend::MoveTokens does to the pages.
  void MoveTokens(int64_t layer, const TokenMoves& moves);

  // Returns one calibration per layer, or none if there are no transforms and no early tokens.
  std::vector<KeyCalibration> ExportCalibrations(const ModelState& model);
  // Returns whether tokens before `end`, in a layer of `length` tokens, may have been rewritten
  // since the client exported the transform. An importer would decode them with the wrong one.
  bool WasRewrittenAfterExport(int64_t end, int64_t length) const {
    return end <= last_rewrite_length_ && (end < length || has_unexported_rewrite_);
  }
  // `calibrations` must have passed CheckKeyCalibrations.
  void ImportEarlyTokens(std::span<const KeyCalibration> calibrations);

  const KeyTransforms& transforms() const { return transforms_; }

 private:
  // Returns an empty span if the layer has no early tokens.
  std::span<const float> GetEarlyTokens(int64_t layer) const;
  void SetEarlyTokens(int64_t layer, std::vector<float> values);

  KeyTransforms transforms_;
  // This is indexed by layer. A layer with no early tokens has a null element, or none.
  std::vector<std::shared_ptr<const EarlyTokens>> early_tokens_;
  int64_t last_rewrite_length_ = -1;
  bool has_unexported_rewrite_ = false;
};

// Validates calibrations from a client. There must be one per layer, or none.
absl::Status CheckKeyCalibrations(const ModelState& model,
                                  std::span<const KeyCalibration> calibrations);
KeyTransforms CollectKeyTransforms(std::span<const KeyCalibration> calibrations);

}  // namespace attnd
