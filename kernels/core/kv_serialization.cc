#include "kernels/core/kv_serialization.h"

#include <cmath>
#include <cstring>

#include "common/status.h"
#include "kernels/core/tensor.h"

namespace attnd {
namespace {

// The Hadamard rotation can increase a magnitude by at most sqrt(kMaxHeadDim), which is below 64.
constexpr float kMaxRotatedMagnitude = 64 * kMaxQuantized;

bool IsValidSerializedHead(const KvHeadFormat& format, const std::byte* head,
                           bool is_read_as_value) {
  if (IsFloat(format.type)) {
    // The 1% margin covers rounding to bf16, which can increase a value by a fraction of 2^-8.
    const float max_magnitude =
        ComputeMaxMagnitude(TensorView::Dense(head, format.type, {1, 1, format.padded_dim}));
    return ClassifyMagnitude(format.type, max_magnitude, is_read_as_value,
                             1.01F * kMaxValueMagnitude) == MagnitudeCheck::kValid;
  }
  // Every quantised code is valid, so only the scales and zero points at the head's end are
  // checked.
  bool is_valid = true;
  for (int64_t group = 1; group <= format.group_count; ++group) {
    uint32_t packed_scale = 0;
    std::memcpy(&packed_scale, head + format.bytes() - 4 * group, 4);
    const bool has_zero_point = format.type == DataType::kInt4;
    const float scale = BitsToFloat(has_zero_point ? packed_scale & 0xffff0000 : packed_scale);
    const float scaled_magnitude = scale * (format.type == DataType::kInt8 ? 64.0F : 1.0F);
    is_valid &=
        scale >= 0 && scaled_magnitude <= kMaxRotatedMagnitude &&
        (!has_zero_point || std::abs(BitsToFloat(packed_scale << 16)) <= kMaxRotatedMagnitude);
  }
  return is_valid;
}

}  // namespace

absl::Status ValidateSerializedKv(const LayerSpec& layer, std::span<const std::byte> serialized) {
  const int64_t bytes_per_token = GetSerializedTokenBytes(layer);
  if (serialized.size() % bytes_per_token != 0) {
    return InvalidArgumentError(
        "records has %d bytes; expected a multiple of %d, the layer's bytes per token",
        serialized.size(), bytes_per_token);
  }
  absl::Status status;
  ForEachSerializedHead(
      layer, std::ssize(serialized) / bytes_per_token, [&](const SerializedHead& head) {
        if (!status.ok() || IsValidSerializedHead(head.format, &serialized[head.byte_offset],
                                                  !head.is_key || layer.v_from_k))
          return;
        status = InvalidArgumentError(
            "head %d of %s in record %d is not finite, or has a value or scale out of range",
            head.kv_head, head.is_key ? "k" : "v", head.token);
      });
  return status;
}

}  // namespace attnd
