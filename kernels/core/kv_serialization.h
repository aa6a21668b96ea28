// The backend-independent format of cached KV, which export and import use. The API calls one
// serialized token a record.
//
// A token has, for each KV head, K followed by V. V is omitted if the layer has v_from_k. Each head
// is its padded elements followed by its packed scales (see quantize.h). int4 stores two codes per
// byte, with the earlier one in the low nibble. All-zero bytes represent K = V = 0.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "kernels/core/layer.h"

namespace attnd {

// Serializes one head. For a quantised type, `codes` has one byte per element; for a float type, it
// has the elements themselves.
ATTND_INLINE void PackHead(const KvHeadFormat& format, const void* codes, const uint32_t* scales,
                           std::byte* __restrict serialized) {
  const int64_t code_bytes = format.bytes() - 4 * format.group_count;
  const auto* __restrict source = static_cast<const std::byte*>(codes);
  if (format.type == DataType::kInt4) {
    for (int64_t i = 0; i < code_bytes; ++i) serialized[i] = source[2 * i] | source[2 * i + 1] << 4;
  } else {
    __builtin_memcpy(serialized, source, code_bytes);
  }
  __builtin_memcpy(serialized + code_bytes, scales, 4 * format.group_count);
}

// The inverse of PackHead.
ATTND_INLINE void UnpackHead(const KvHeadFormat& format, const std::byte* __restrict serialized,
                             void* codes, uint32_t* scales) {
  const int64_t code_bytes = format.bytes() - 4 * format.group_count;
  auto* __restrict destination = static_cast<std::byte*>(codes);
  if (format.type == DataType::kInt4) {
    for (int64_t i = 0; i < code_bytes; ++i) {
      destination[2 * i] = serialized[i] & std::byte{15};
      destination[2 * i + 1] = serialized[i] >> 4;
    }
  } else {
    __builtin_memcpy(destination, serialized, code_bytes);
  }
  __builtin_memcpy(scales, serialized + code_bytes, 4 * format.group_count);
}

// Describes one head of K or V within serialized tokens.
struct SerializedHead {
  KvHeadFormat format;
  bool is_key;
  int64_t token;
  int64_t kv_head;
  int64_t byte_offset;  // From the start of the first token.
};

inline int64_t GetSerializedTokenBytes(const LayerSpec& layer) {
  return layer.token_bytes(/*includes_float_padding=*/true);
}

// Calls visit(SerializedHead) for every head of `token_count` tokens, in storage order.
template <class Visitor>
void ForEachSerializedHead(const LayerSpec& layer, int64_t token_count, Visitor visit) {
  const KvHeadFormat key_head_format = layer.key_format();
  const KvHeadFormat value_head_format = layer.value_format();
  int64_t offset = 0;
  for (int64_t token = 0; token < token_count; ++token) {
    for (int64_t head = 0; head < layer.kv_heads; ++head) {
      visit(SerializedHead{key_head_format, true, token, head, offset});
      offset += key_head_format.bytes();
      if (layer.v_from_k) continue;
      visit(SerializedHead{value_head_format, false, token, head, offset});
      offset += value_head_format.bytes();
    }
  }
}

// Checks that `serialized` holds a whole number of tokens, and no value that an append would
// reject.
absl::Status ValidateSerializedKv(const LayerSpec& layer, std::span<const std::byte> serialized);

}  // namespace attnd
