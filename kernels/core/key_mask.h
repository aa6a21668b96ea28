// Block-sparse bit masks, for attention patterns that a key range per query cannot express: a
// caller's explicit mask, or a speculation tree.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "common/range.h"
#include "kernels/core/tensor.h"

namespace attnd {

// The number of keys in one mask block, and so in one MaskWord.
inline constexpr int64_t kMaskBlock = 64;
// In an additive mask, a bias at or below this (such as f32's lowest value) masks out its key, as
// −∞ does.
inline constexpr float kMaskedBias = -1e30F;

// One block of one query row, with a bit per key. Kernels skip a block with no visible key, and do
// no masking for a block in which every key is visible.
struct MaskWord {
  uint64_t visible = 0;
  uint64_t biased = 0;  // The keys that are visible and have a nonzero bias.
};

// The mask of one query row. Keys before `first_block` are visible.
struct MaskRow {
  const MaskWord* words = nullptr;  // Null if the row has no mask.
  int64_t first_block = 0;
  const std::byte* bias = nullptr;  // The row's additive biases, indexed from key 0.
  DataType bias_type = DataType::kF32;

  ATTND_INLINE MaskWord GetWord(int64_t key) const {
    const int64_t block_index = key / kMaskBlock - first_block;
    return words == nullptr || block_index < 0 ? MaskWord{~uint64_t{0}, 0} : words[block_index];
  }
  bool IsVisible(int64_t key) const { return (GetWord(key).visible >> key % kMaskBlock & 1) != 0; }
  // Removes masked keys from both ends of `keys`.
  Range TrimToVisible(Range keys) const;
};

// A view of mask rows with the shape [tokens, query heads]. A stride of 0 broadcasts.
struct MaskView {
  const MaskWord* words = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t first_block = 0;
  TensorView bias;  // [tokens, heads, keys]. Read only for words that have biased keys.

  MaskRow GetRow(int64_t token_index, int64_t head) const {
    if (words == nullptr) return {};
    return {words + token_index * token_stride + head * head_stride, first_block,
            bias.data == nullptr ? nullptr : bias.At(token_index, head), bias.type};
  }
  // Returns the view without its first `token_index` tokens.
  MaskView SliceFromToken(int64_t token_index) const;
};

// Owns the words that a MaskView refers to.
class KeyMask {
 public:
  KeyMask() = default;
  // Creates one row per token, in which the keys before `keys` are visible and those in `keys` are
  // masked until SetVisible is called.
  KeyMask(int64_t token_count, Range keys);
  // Builds the words for a boolean or additive `mask` of shape [tokens or 1, heads or 1, keys].
  // `mask` must outlive the result. Fails if a bias is NaN or at least −kMaskedBias.
  static absl::StatusOr<KeyMask> FromTensor(const TensorView& mask);

  void SetVisible(int64_t token_index, int64_t key);
  MaskView view() const;

 private:
  std::vector<MaskWord> words_;
  MaskView layout_;
};

}  // namespace attnd
