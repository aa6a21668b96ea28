// The key transform of kernels/numerics/key_transform.h, applied to `head`. Each function takes the
// address that GetHeadTransform returns, and does nothing for the identity.

shared vec4 partial_sums[kThreadCount];

Address GetHeadTransform(Address transform, uint kv_head) {
  return IsNonZero(transform) ? OffsetAddress(transform, kv_head * 3 * PARAMS.k.padded_dim * 4)
                              : transform;
}

// Returns one channel's offset, w and scale.
vec3 LoadTransformChannel(Address transform, uint channel) {
  const uint padded_dim = PARAMS.k.padded_dim;
  return vec3(F32Array(transform).at[channel], F32Array(transform).at[padded_dim + channel],
              F32Array(transform).at[2 * padded_dim + channel]);
}

// Sums in a fixed order, so that the result is deterministic.
vec4 SumOverThreads(vec4 thread_sum) {
  partial_sums[THREAD_INDEX] = thread_sum;
  barrier();
  for (uint distance = kThreadCount / 2; distance > 0; distance /= 2) {
    if (THREAD_INDEX < distance)
      partial_sums[THREAD_INDEX] += partial_sums[THREAD_INDEX + distance];
    barrier();
  }
  return partial_sums[0];
}

void TransformKey(Address transform) {
  if (!IsNonZero(transform)) return;
  float thread_sum = 0;
  for (uint i = THREAD_INDEX; i < PARAMS.k.padded_dim; i += kThreadCount) {
    const vec3 channel = LoadTransformChannel(transform, i);
    const float centered = head[i] - channel.x;
    head[i] = centered;
    thread_sum += centered * channel.y;
  }
  const float projection = SumOverThreads(vec4(thread_sum)).x;
  for (uint i = THREAD_INDEX; i < PARAMS.k.padded_dim; i += kThreadCount) {
    const vec3 channel = LoadTransformChannel(transform, i);
    head[i] = (head[i] + projection * channel.y) * channel.z;
  }
  barrier();
}

// Applies the matching transform to the query in `head`, and returns q·offset.
float TransformQuery(Address transform) {
  if (!IsNonZero(transform)) return 0;
  vec4 thread_sum = vec4(0);  // q·offset, q·w and w·w.
  for (uint i = THREAD_INDEX; i < PARAMS.k.padded_dim; i += kThreadCount) {
    const vec3 channel = LoadTransformChannel(transform, i);
    thread_sum.xyz += vec3(head[i], head[i], channel.y) * channel.xyy;
  }
  const vec4 sums = SumOverThreads(thread_sum);
  const float projection = sums.y / (1 + sums.z);
  for (uint i = THREAD_INDEX; i < PARAMS.k.padded_dim; i += kThreadCount) {
    const vec3 channel = LoadTransformChannel(transform, i);
    head[i] = (head[i] - projection * channel.y) / channel.z;
  }
  barrier();
  return sums.x;
}

// Undoes the transform on the output of a layer with v_from_k. `weight_sum` is the total softmax
// probability of the keys, which is below 1 if there is a sink.
void RestoreValues(Address transform, float weight_sum) {
  if (!IsNonZero(transform)) return;
  for (uint i = THREAD_INDEX; i < PARAMS.v_dim; i += kThreadCount) {
    const vec3 channel = LoadTransformChannel(transform, i);
    head[i] = head[i] / channel.z + weight_sum * channel.x;
  }
  barrier();
}
