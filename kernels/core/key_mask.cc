#include "kernels/core/key_mask.h"

#include <bit>
#include <cstring>

#include "common/status.h"
#include "kernels/numerics/convert.h"

namespace attnd {
namespace {

// Packs 64 bytes, each 0 or 1, into one bit each.
uint64_t PackFlags(const uint8_t (&flags)[kMaskBlock]) {
  uint64_t bits = 0;
  for (int64_t first = 0; first < kMaskBlock; first += 8) {
    uint64_t eight_flags = 0;
    std::memcpy(&eight_flags, flags + first, 8);
    // The multiplication gathers the low bit of every byte into the top byte.
    bits |= (eight_flags * 0x0102040810204080U) >> 56 << first;
  }
  return bits;
}

// Converts `count` (at most kMaskBlock) elements of a mask tensor.
absl::StatusOr<MaskWord> BuildMaskWord(DataType type, const std::byte* values, int64_t count) {
  uint8_t visible[kMaskBlock] = {};
  if (type == DataType::kBool) {
    for (int64_t i = 0; i < count; ++i) visible[i] = values[i] != std::byte{0} ? 1 : 0;
    return MaskWord{PackFlags(visible), 0};
  }
  float bias[kMaskBlock];
  uint8_t biased[kMaskBlock] = {};
  LoadValues(type, values, count, bias);
  int is_valid = 1;
  for (int64_t i = 0; i < count; ++i) {
    visible[i] = bias[i] > kMaskedBias ? 1 : 0;
    biased[i] = visible[i] & (bias[i] != 0 ? 1 : 0);
    is_valid &= bias[i] < -kMaskedBias ? 1 : 0;
  }
  if (is_valid == 0)
    return InvalidArgumentError(
        "mask holds NaN or a bias that is too large; expected values below %g", -kMaskedBias);
  return MaskWord{PackFlags(visible), PackFlags(biased)};
}

}  // namespace

Range MaskRow::TrimToVisible(Range keys) const {
  while (keys.size() > 0 && !IsVisible(keys.begin)) {
    const int64_t bit_index = keys.begin % kMaskBlock;
    const int64_t masked_count = std::countr_zero(GetWord(keys.begin).visible >> bit_index);
    keys.begin = Min(keys.end, keys.begin + Min(masked_count, kMaskBlock - bit_index));
  }
  while (keys.size() > 0 && !IsVisible(keys.end - 1)) {
    const int64_t bit_count = (keys.end - 1) % kMaskBlock + 1;
    keys.end -=
        Min(bit_count, std::countl_zero(GetWord(keys.end - 1).visible << (kMaskBlock - bit_count)));
  }
  return keys;
}

MaskView MaskView::SliceFromToken(int64_t token_index) const {
  MaskView slice = *this;
  if (words != nullptr) slice.words += token_index * token_stride;
  if (bias.data != nullptr) slice.bias.data = bias.At(token_index, 0);
  return slice;
}

KeyMask::KeyMask(int64_t token_count, Range keys) {
  layout_.first_block = keys.begin / kMaskBlock;
  layout_.token_stride = CeilDiv(keys.end, kMaskBlock) - layout_.first_block;
  words_.resize(token_count * layout_.token_stride);
  for (int64_t token = 0; token < token_count; ++token) {
    words_[token * layout_.token_stride].visible = (uint64_t{1} << keys.begin % kMaskBlock) - 1;
  }
}

absl::StatusOr<KeyMask> KeyMask::FromTensor(const TensorView& mask) {
  const auto [token_count, head_count, key_count] = mask.shape;
  const int64_t block_count = CeilDiv(key_count, kMaskBlock);
  KeyMask result;
  result.layout_ = {.token_stride = token_count > 1 ? block_count : 0,
                    .head_stride = head_count > 1 ? token_count * block_count : 0,
                    .bias = mask};
  if (token_count == 1) result.layout_.bias.token_stride = 0;
  if (head_count == 1) result.layout_.bias.head_stride = 0;
  result.words_.reserve(head_count * token_count * block_count);
  for (int64_t head = 0; head < head_count; ++head) {
    for (int64_t token = 0; token < token_count; ++token) {
      for (int64_t key = 0; key < key_count; key += kMaskBlock) {
        ATTND_ASSIGN_OR_RETURN(
            result.words_.emplace_back(),
            BuildMaskWord(mask.type, mask.At(token, head) + key * GetElementSize(mask.type),
                          Min(kMaskBlock, key_count - key)));
      }
    }
  }
  return result;
}

void KeyMask::SetVisible(int64_t token_index, int64_t key) {
  words_[token_index * layout_.token_stride + key / kMaskBlock - layout_.first_block].visible |=
      uint64_t{1} << key % kMaskBlock;
}

MaskView KeyMask::view() const {
  MaskView view = layout_;
  if (!words_.empty()) view.words = words_.data();
  return view;
}

}  // namespace attnd
