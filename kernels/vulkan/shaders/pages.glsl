// Addressing and dequantization of cached K and V. kernels/gpu/descriptors.h defines the page
// layout, and kernels/numerics/quantize.h defines the quantized formats.

uint GetBitWidth(uint type) {
  return type == kF32 ? 32 : type <= kBf16 ? 16 : type == kInt4 ? 4 : 8;
}

Address GetHeadAddress(Address block, uint kv_head) {
  return OffsetAddress(block, kv_head, PARAMS.block_bytes);
}

// Returns the address of the token block that holds `slot` for `kv_head`.
Address GetBlockAddress(Address pages, uint first_page, uint slot, uint kv_head) {
  const uint page_shift = PARAMS.page_shift;
  const Address page = U32x2Array(pages).at[(slot >> page_shift) - first_page];
  return GetHeadAddress(page,
                        (slot & (1u << page_shift) - 1) / kBlockTokens * PARAMS.kv_heads + kv_head);
}

// Returns the index of a value within a block's K or V, in elements.
uint GetElementIndex(bool is_transposed, uint token, uint dim) {
  return dim / 16 * 256 + (is_transposed ? dim % 16 * 16 + token : token * 16 + dim % 16);
}

Address GetScaleAddress(KvLayout kv_layout, Address block, uint group, uint token) {
  return OffsetAddress(block, kv_layout.scales_offset + (group * kBlockTokens + token) * 4);
}

uint GetGroupIndex(KvLayout kv_layout, uint dim) {
  return min(dim / kv_layout.group_size, kv_layout.group_count - 1);
}

// Returns the scale and the zero point of an int4 group.
vec2 UnpackScaleAndZeroPoint(uint packed_bits) {
  return uintBitsToFloat(uvec2(packed_bits & 0xffff0000u, packed_bits << 16));
}

// The softmax divides by scales, so their exponents are clamped to this minimum.
const int kMinScaleExponent = -110;

// Returns the power-of-two scale s for which max_magnitude / s is in [2^14, 2^15), near the top of
// f16's range.
float ComputeF16Scale(uint max_magnitude) {
  return MakePowerOfTwo(max(GetExponent(max_magnitude) - 14, kMinScaleExponent));
}

// Returns the factor that converts the results of LoadEightValues to the token's actual values.
// Except in f32 pages, those results fit in f16.
float LoadTokenScale(uint type, KvLayout kv_layout, Address block, uint token) {
  if (type <= kF16) return 1;
  if (type != kInt4) {
    const float scale = F32Array(GetScaleAddress(kv_layout, block, 0, token)).at[0];
    return type == kFp8 ? scale / 256 : scale;
  }
  float max_magnitude = 0;
  for (uint group = 0; group < kv_layout.group_count; ++group) {
    const vec2 scale_and_zero =
        UnpackScaleAndZeroPoint(U32Array(GetScaleAddress(kv_layout, block, group, token)).at[0]);
    max_magnitude = max(max_magnitude, 15 * scale_and_zero.x + abs(scale_and_zero.y));
  }
  return ComputeF16Scale(GetMagnitudeBits(max_magnitude));
}

// Decodes four int8 or fp8 codes, without applying their scale.
vec4 DecodeBytes(uint type, uint packed_bits) {
  const ivec4 codes = ivec4(packed_bits) << ivec4(24, 16, 8, 0);
  if (type == kInt8) return vec4(codes >> 24);
  return uintBitsToFloat((uvec4(codes >> 4) & 0x87f00000u) + (120u << 23));
}

// Loads eight values of a token, divided by `token_scale`, which must come from LoadTokenScale.
// `dim` must be a multiple of 8, and the layout must not be transposed.
mat2x4 LoadEightValues(uint type, KvLayout kv_layout, Address block, uint token, uint dim,
                       float token_scale) {
  const Address address = OffsetAddress(
      block, kv_layout.values_offset + GetElementIndex(false, token, dim) / 8 * GetBitWidth(type));
  if (type == kF32) return mat2x4(F32x4Array(address).at[0], F32x4Array(address).at[1]);
  if (type <= kBf16) {
    const uvec4 pairs = U32x4Array(address).at[0];
    return mat2x4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y), unpackHalf2x16(pairs.z),
                  unpackHalf2x16(pairs.w));
  }
  if (type != kInt4) {
    const uvec2 codes = U32x2Array(address).at[0];
    return mat2x4(DecodeBytes(type, codes.x), DecodeBytes(type, codes.y));
  }
  const uvec4 codes = uvec4(U32Array(address).at[0]) >> uvec4(0, 4, 8, 12);
  const vec2 scale_and_zero =
      UnpackScaleAndZeroPoint(
          U32Array(GetScaleAddress(kv_layout, block, GetGroupIndex(kv_layout, dim), token)).at[0]) *
      MakePowerOfTwo(-GetExponent(GetMagnitudeBits(token_scale)));
  return mat2x4(vec4(codes & 15) * scale_and_zero.x + scale_and_zero.y,
                vec4(codes >> 16 & 15) * scale_and_zero.x + scale_and_zero.y);
}
