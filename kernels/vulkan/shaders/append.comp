// Appends K and V to the cache. Each workgroup stores one KV head of one token: K if
// gl_WorkGroupID.y is 0, and V if it is 1. Quantization matches kernels/numerics/quantize.h.
#version 460
#include "memory.glsl"
#include "head.glsl"
#include "key_transform.glsl"
#include "pages.glsl"

shared uint packed_scales[64];

float ComputeSafeInverse(float scale) { return scale > 1e-37 ? 1 / scale : 0; }
float RoundToInt4(float unrounded_code) { return roundEven(clamp(unrounded_code, 0, 15)); }

// Fits an int4 scale and zero point to head[first, end) with one least-squares step. Returns them
// as two bf16 values, with the scale in the high half.
uint FitInt4ScaleAndZeroPoint(uint first, uint end) {
  float low = head[first];
  float high = low;
  for (uint i = first; i < end; ++i) {
    low = min(low, head[i]);
    high = max(high, head[i]);
  }
  float start = low + 0.02 * (high - low);
  float spacing = 0.96 * (high - low) / 15;
  const float inverse = ComputeSafeInverse(spacing);
  if (inverse > 0) {
    // With c = code and u = unrounded_code: the means of c, u, c² and c × u.
    vec4 means = vec4(0);
    for (uint i = first; i < end; ++i) {
      float unrounded_code = (head[i] - start) * inverse;
      const float code = RoundToInt4(unrounded_code);
      means += vec4(code, unrounded_code, code * code, code * unrounded_code);
    }
    means /= float(end - first);
    float variance = means.z - means.x * means.x;
    float slope = variance > 0 ? (means.w - means.x * means.y) / variance : 1;
    low = start + spacing * (means.y - slope * means.x);
    high = low + 15 * spacing * slope;
  }
  uint zero_point = ConvertToBf16(low);
  if (uintBitsToFloat(zero_point << 16) - low > (high - low) / 32) {
    zero_point = (floatBitsToUint(low) + (low < 0 ? 0xffffu : 0)) >> 16;
  }
  return ConvertToBf16((high - uintBitsToFloat(zero_point << 16)) / 15) << 16 | zero_point;
}

// Computes `packed_scales` for the values in `head`.
void ComputeScales(KvLayout kv_layout) {
  if (kv_layout.type == kInt4) {
    if (THREAD_INDEX < kv_layout.group_count) {
      const uint first = THREAD_INDEX * kv_layout.group_size;
      packed_scales[THREAD_INDEX] = FitInt4ScaleAndZeroPoint(
          first, THREAD_INDEX + 1 < kv_layout.group_count ? first + kv_layout.group_size
                                                          : kv_layout.padded_dim);
    }
  } else if (kv_layout.group_count > 0) {
    const uint max_magnitude = ReduceMaxMagnitude(kv_layout.padded_dim);
    const float scale = kv_layout.type == kBf16 ? ComputeF16Scale(max_magnitude)
                                                : uintBitsToFloat(max_magnitude) /
                                                      (kv_layout.type == kInt8 ? 127 : 1.75);
    if (THREAD_INDEX == 0) packed_scales[0] = floatBitsToUint(scale);
  }
  barrier();
}

// Returns the bits to store for head[dim].
uint QuantizeValue(KvLayout kv_layout, uint dim) {
  const float value = head[dim];
  if (kv_layout.type == kF32) return floatBitsToUint(value);
  if (kv_layout.type == kF16) return ConvertToF16(value);
  const uint packed_scale = packed_scales[GetGroupIndex(kv_layout, dim)];
  if (kv_layout.type == kBf16)
    return ConvertToF16(value * MakePowerOfTwo(-GetExponent(packed_scale)));
  if (kv_layout.type == kInt4) {
    const vec2 scale_and_zero = UnpackScaleAndZeroPoint(packed_scale);
    float unrounded_code = (value - scale_and_zero.y) * ComputeSafeInverse(scale_and_zero.x);
    return uint(RoundToInt4(unrounded_code));
  }
  const float scaled = value * ComputeSafeInverse(uintBitsToFloat(packed_scale));
  if (kv_layout.type == kInt8) return uint(int(roundEven(scaled))) & 0xff;
  const uint bits = max(GetMagnitudeBits(scaled), 112u << 23);
  return (bits - (112u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20 |
         floatBitsToUint(value) >> 24 & 0x80;
}

void StoreToken(KvLayout kv_layout, Address block, uint token, bool should_store_zeros) {
  const Address values = OffsetAddress(block, kv_layout.values_offset);
  const uint bits = GetBitWidth(kv_layout.type);
  if (bits == 16) {
    for (uint dim = THREAD_INDEX; dim < kv_layout.padded_dim; dim += kThreadCount) {
      U16Array(values).at[GetElementIndex(kv_layout.is_transposed != 0, token, dim)] =
          uint16_t(should_store_zeros ? 0 : QuantizeValue(kv_layout, dim));
    }
  } else {
    const uint codes_per_word = 32 / bits;
    for (uint dim = THREAD_INDEX * codes_per_word; dim < kv_layout.padded_dim;
         dim += kThreadCount * codes_per_word) {
      uint codes = 0;
      for (uint i = 0; i < codes_per_word && !should_store_zeros; ++i)
        codes |= QuantizeValue(kv_layout, dim + i) << i * bits;
      U32Array(values).at[GetElementIndex(false, token, dim) / codes_per_word] = codes;
    }
  }
  if (THREAD_INDEX < kv_layout.group_count)
    U32Array(GetScaleAddress(kv_layout, block, THREAD_INDEX, token)).at[0] =
        should_store_zeros ? 0 : packed_scales[THREAD_INDEX];
}

void main() {
  const bool is_key = gl_WorkGroupID.y == 0;
  const KvLayout kv_layout = is_key ? PARAMS.k : PARAMS.v;
  const uint kv_head = WORKGROUP_INDEX % PARAMS.kv_heads;
  const Append append = AppendArray(PARAMS.appends).at[WORKGROUP_INDEX / PARAMS.kv_heads];
  const uint type = is_key ? append.k_type : append.v_type;
  LoadHead(
      type,
      OffsetAddress(is_key ? append.k : append.v, kv_head * kv_layout.dim * GetElementSize(type)),
      kv_layout.dim, kv_layout.padded_dim, kv_layout.type > kBf16 && !is_key,
      kv_layout.type == kBf16);
  if (is_key) TransformKey(GetHeadTransform(append.key_transform, kv_head));
  ApplyRotation(kv_layout.padded_dim, kv_layout.rotation_block);
  ComputeScales(kv_layout);
  const uint end = append.should_clear_tail != 0 ? kBlockTokens : append.token_index + 1;
  for (uint token = append.token_index; token < end; ++token) {
    StoreToken(kv_layout, GetHeadAddress(append.block, kv_head), token, token > append.token_index);
  }
}
