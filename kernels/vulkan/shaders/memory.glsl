// Access to device memory by address, and conversions between float types. An address is a pair of
// 32-bit words, because not every device has 64-bit integers. The shaders never do arithmetic on
// infinities or NaNs, because devices need not preserve them.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require

#include "kernels/gpu/descriptors.h"
#include "tiling.h"

// These must match enum DataType in kernels/core/data_type.h.
const uint kF32 = 1, kF16 = 2, kBf16 = 3, kInt8 = 4, kFp8 = 5, kInt4 = 6;

const float kLog2E = 1.44269504;
// Valid scores have a magnitude below this limit, so the difference of any two is finite.
const float kScoreLimit = 1e38;

// Declares a typed view of device memory: `name(address).at[index]`.
#define DECLARE_ARRAY(name, type, alignment) \
  layout(buffer_reference, std430, buffer_reference_align = alignment) buffer name { type at[]; }

DECLARE_ARRAY(U16Array, uint16_t, 2);
DECLARE_ARRAY(U32Array, uint, 4);
DECLARE_ARRAY(U32x2Array, uvec2, 8);
DECLARE_ARRAY(U32x4Array, uvec4, 16);
DECLARE_ARRAY(F32Array, float, 4);
DECLARE_ARRAY(F32x4Array, vec4, 16);
DECLARE_ARRAY(StageParamsArray, StageParams, 8);
DECLARE_ARRAY(AppendArray, Append, 8);
DECLARE_ARRAY(MoveArray, Move, 8);
DECLARE_ARRAY(QueryKeyRangeArray, QueryKeyRange, 4);
DECLARE_ARRAY(EntryArray, Entry, 8);
DECLARE_ARRAY(TileArray, Tile, 4);
DECLARE_ARRAY(QueryTokenArray, QueryToken, 4);
DECLARE_ARRAY(PrefixRowArray, PrefixRow, 4);
DECLARE_ARRAY(WorkItemArray, WorkItem, 4);
DECLARE_ARRAY(QueryScaleArray, QueryScale, 4);
DECLARE_ARRAY(PartialStatsArray, PartialStats, 4);

layout(push_constant) uniform PushConstants { DispatchArgs dispatch_args; };

#define PARAMS StageParamsArray(dispatch_args.params).at[0]
#define WORKGROUP_INDEX (dispatch_args.first_workgroup + gl_WorkGroupID.x)
#define THREAD_INDEX gl_LocalInvocationID.x

bool IsNonZero(Address address) { return (address.x | address.y) != 0; }

Address OffsetAddress(Address address, uint bytes) {
  uint carry;
  const uint low = uaddCarry(address.x, bytes, carry);
  return Address(low, address.y + carry);
}

// Returns address + index × stride, with a 64-bit product.
Address OffsetAddress(Address address, uint index, uint stride) {
  uint high, low;
  umulExtended(index, stride, high, low);
  return OffsetAddress(address, low) + Address(0, high);
}

uint CeilDiv(uint value, uint divisor) { return (value + divisor - 1) / divisor; }
// Returns the bits of |value|. As integers, these sort in the same order as the magnitudes.
uint GetMagnitudeBits(float value) { return floatBitsToUint(value) & 0x7fffffffu; }
int GetExponent(uint magnitude) { return int(magnitude >> 23) - 127; }
float MakePowerOfTwo(int exponent) {
  return intBitsToFloat((clamp(exponent, -126, 127) + 127) << 23);
}

uint GetElementSize(uint type) { return type == kF32 ? 4 : 2; }

// Returns values[index] as the bits of an f32. An f16 infinity becomes NaN.
uint LoadF32Bits(uint type, Address values, uint index) {
  if (type == kF32) return U32Array(values).at[index];
  const uint bits = uint(U16Array(values).at[index]);
  if (type == kBf16) return bits << 16;
  return (bits & 0x7c00) == 0x7c00 ? 0x7fc00000 : floatBitsToUint(unpackHalf2x16(bits).x);
}

// Both conversions round finite values to nearest even, which packHalf2x16 does not guarantee.
uint ConvertToBf16(float value) {
  const uint bits = floatBitsToUint(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Saturates at ±65504.
uint ConvertToF16(float value) {
  const uint clamped = min(GetMagnitudeBits(value), 0x477fe000u);
  const uint normal = (clamped - (112u << 23) + 0xfff + (clamped >> 13 & 1)) >> 13;
  const uint subnormal = uint(roundEven(uintBitsToFloat(clamped) * 16777216.0));
  return (clamped < 113u << 23 ? subnormal : normal) | floatBitsToUint(value) >> 16 & 0x8000;
}

float RoundToBf16(float value) { return uintBitsToFloat(ConvertToBf16(value) << 16); }
