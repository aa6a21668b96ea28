#include "kernels/reference/stored_kv.h"

#include <cstring>
#include <vector>

#include "kernels/core/kv_serialization.h"
#include "kernels/numerics/hadamard.h"

namespace attnd {
namespace {

// Scratch space for one head. `codes` holds quantised codes, or elements of a float cache type.
struct HeadScratch {
  float values[kMaxHeadDim];
  alignas(float) uint8_t codes[sizeof values];
  uint32_t scales[kMaxHeadDim / KvHeadFormat::kKeyGroupSize];
};

// The inverse of KeyTransform::TransformKey. The kernels do not need it, because they transform the
// queries instead.
void RestoreKey(KeyTransform transform, float* key) {
  if (transform.is_identity()) return;
  double component = 0;
  double stretch = 1;
  for (int64_t i = 0; i < transform.padded_dim; ++i) {
    component += double{key[i]} / transform.scale()[i] * transform.direction()[i];
    stretch += double{transform.direction()[i]} * transform.direction()[i];
  }
  for (int64_t i = 0; i < transform.padded_dim; ++i) {
    key[i] =
        static_cast<float>(double{key[i]} / transform.scale()[i] -
                           component / stretch * transform.direction()[i] + transform.offset()[i]);
  }
}

}  // namespace

void SerializeKv(const LayerSpec& layer, const TensorView& k, const TensorView& v,
                 std::byte* serialized, KeyTransform key_transform) {
  HeadScratch scratch;
  ForEachSerializedHead(layer, k.shape.tokens, [&](const SerializedHead& head) {
    const TensorView& tensor = head.is_key ? k : v;
    const std::byte* const source = tensor.At(head.token, head.kv_head);
    if (IsQuantized(head.format.type)) {
      LoadPaddedHead(tensor.type, source, tensor.shape.dim, head.is_key, scratch.values);
      if (head.is_key) {
        key_transform.SelectHead(head.kv_head).TransformKey(scratch.values);
        ApplyRotation(scratch.values, head.format.padded_dim, layer.rotation_block());
      }
      Quantize(head.format, scratch.values, scratch.codes, scratch.scales);
    } else {
      std::fill_n(scratch.values, head.format.padded_dim, 0);
      LoadValues(tensor.type, source, tensor.shape.dim, scratch.values);
      StoreValues(scratch.values, head.format.padded_dim, head.format.type, scratch.codes);
    }
    PackHead(head.format, scratch.codes, scratch.scales, serialized + head.byte_offset);
  });
}

KvTensors DeserializeKv(const LayerSpec& layer, const std::byte* serialized, int64_t token_count,
                        KeyTransform key_transform) {
  KvTensors stored{
      {DataType::kF32, {token_count, layer.kv_heads, layer.qk_dim}},
      {DataType::kF32, {token_count, layer.kv_heads, layer.v_from_k ? 0 : layer.v_dim}}};
  HeadScratch scratch;
  ForEachSerializedHead(layer, token_count, [&](const SerializedHead& head) {
    const KvHeadFormat& format = head.format;
    UnpackHead(format, serialized + head.byte_offset, scratch.codes, scratch.scales);
    if (IsFloat(format.type))
      LoadValues(format.type, scratch.codes, format.padded_dim, scratch.values);
    for (int64_t group = 0; group < format.group_count; ++group) {
      for (int64_t i = format.GetGroupDims(group).begin; i < format.GetGroupDims(group).end; ++i)
        scratch.values[i] = Dequantize(format.type, scratch.codes[i], scratch.scales[group]);
    }
    if (head.is_key && IsQuantized(format.type)) {
      ApplyInverseRotation(scratch.values, format.padded_dim, layer.rotation_block());
      RestoreKey(key_transform.SelectHead(head.kv_head), scratch.values);
    }
    const MutableTensorView destination = (head.is_key ? stored.k : stored.v).mutable_view();
    std::memcpy(destination.At(head.token, head.kv_head), scratch.values,
                destination.shape.dim * sizeof(float));
  });
  return stored;
}

KvTensors RoundTripThroughCache(const LayerSpec& layer, const TensorView& k, const TensorView& v) {
  std::vector<std::byte> serialized(k.shape.tokens * GetSerializedTokenBytes(layer));
  SerializeKv(layer, k, v, serialized.data());
  return DeserializeKv(layer, serialized.data(), k.shape.tokens);
}

}  // namespace attnd
