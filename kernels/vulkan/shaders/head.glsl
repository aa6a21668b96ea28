// Operations on one head's vector, which a workgroup holds in the shared array `head`. All threads
// must call each function. When it returns, any thread may read any element.

const uint kThreadCount = 64;
layout(local_size_x = kThreadCount) in;

shared float head[2048];  // The size is kMaxHeadDim in kernels/core/layer.h.
shared uint shared_max_magnitude;

// Returns the bits of the maximum magnitude among the first `count` values.
uint ReduceMaxMagnitude(uint count) {
  if (THREAD_INDEX == 0) shared_max_magnitude = 0;
  barrier();
  uint max_magnitude = 0;
  for (uint i = THREAD_INDEX; i < count; i += kThreadCount)
    max_magnitude = max(max_magnitude, GetMagnitudeBits(head[i]));
  atomicMax(shared_max_magnitude, max_magnitude);
  barrier();
  max_magnitude = shared_max_magnitude;
  barrier();
  return max_magnitude;
}

// Loads `dim` values into `head`, and pads to `padded_dim` with zeros or with copies of the last
// value. Non-finite values become 0. Returns whether this thread loaded one.
bool LoadHead(uint type, Address values, uint dim, uint padded_dim, bool should_repeat_last,
              bool should_round_to_bf16) {
  bool is_non_finite = false;
  for (uint i = THREAD_INDEX; i < padded_dim; i += kThreadCount) {
    uint bits = i < dim || should_repeat_last ? LoadF32Bits(type, values, min(i, dim - 1)) : 0;
    if (should_round_to_bf16 && (bits & 0x7f800000) != 0x7f800000)
      bits = ConvertToBf16(uintBitsToFloat(bits)) << 16;
    const bool is_finite = (bits & 0x7f800000) != 0x7f800000;
    head[i] = uintBitsToFloat(is_finite ? bits : 0);
    is_non_finite = is_non_finite || !is_finite;
  }
  barrier();
  return is_non_finite;
}

void FlipSignsAndNormalize(uint count, uint block_size) {
  const float norm = 1 / sqrt(float(block_size));
  for (uint i = THREAD_INDEX; i < count; i += kThreadCount) {
    head[i] *= (PARAMS.rotation_signs[i / 32 % 8] >> i % 32 & 1) != 0 ? -norm : norm;
  }
  barrier();
}

void ApplyHadamard(uint count, uint block_size) {
  for (uint distance = 1; distance < block_size; distance *= 2) {
    for (uint pair = THREAD_INDEX; pair < count / 2; pair += kThreadCount) {
      const uint low = 2 * pair - (pair & distance - 1);
      const vec2 values = vec2(head[low], head[low + distance]);
      head[low] = values.x + values.y;
      head[low + distance] = values.x - values.y;
    }
    barrier();
  }
}

// Applies the rotation of kernels/numerics/hadamard.h. Does nothing if `block_size` is 0.
void ApplyRotation(uint count, uint block_size) {
  if (block_size == 0) return;
  FlipSignsAndNormalize(count, block_size);
  ApplyHadamard(count, block_size);
}

void ApplyInverseRotation(uint count, uint block_size) {
  if (block_size == 0) return;
  ApplyHadamard(count, block_size);
  FlipSignsAndNormalize(count, block_size);
}
