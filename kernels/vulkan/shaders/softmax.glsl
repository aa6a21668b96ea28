// The online softmax of attention.comp. Eight threads process each row, and each takes every eighth
// key of a key block. This assignment is independent of the tile size, so a row rounds identically
// in any tile.
//
// Each probability is multiplied by its token's V scale, and may be stored as f16. To keep that
// product in range, each row tracks a second running maximum, `max_exponent`: the exponent of its
// largest probability × V scale. Stored probabilities are scaled so that this maximum becomes 2^14.

const uint kStateCount = kTileRows * kThreadsPerRow;
const uint kStatesPerThread = (kStateCount + kThreadCount - 1) / kThreadCount;
const uint kKeysPerState = kKeyBlockSize / kThreadsPerRow;
const float kNoExponent = -1000;  // Stands for −∞ in `max_exponent`.

shared vec2 reduction_buffer[kStateCount];
// Only `x` is used. The vector type keeps the matrices that follow in shared memory aligned.
shared uvec4 has_visible_key;

// One thread's running softmax state for one row. `sum` covers only this thread's keys.
struct ThreadSoftmaxState {
  RowState row_state;
  uvec4 mask;
  float max_score;
  float max_exponent;
  float sum;
  bool is_non_finite;
};
ThreadSoftmaxState states[kStatesPerThread];

// Loops over this thread's states. `row_thread` is the thread's index among those of `row`.
#define FOR_EACH_STATE(state_index, row, row_thread)                         \
  [[unroll]] for (uint state_index = 0, row = THREAD_INDEX / kThreadsPerRow, \
                  row_thread = THREAD_INDEX % kThreadsPerRow;                \
                  state_index < kStatesPerThread;                            \
                  ++state_index, row += kThreadCount / kThreadsPerRow)       \
    if (row < kTileRows)

void InitSoftmax() {
  FOR_EACH_STATE(state_index, row, row_thread)
  states[state_index] =
      ThreadSoftmaxState(LoadRowState(row), uvec4(0), -kScoreLimit, kNoExponent, 0, false);
}

// Loads each row's mask for a key block. Returns false if an explicit mask hides the whole block
// from every row.
bool LoadKeyBlockMasks(uint key_block_start) {
  FOR_EACH_STATE(state_index, row, row_thread)
  states[state_index].mask = LoadKeyMask(states[state_index].row_state, key_block_start);
  barrier();
  if (!IsNonZero(entry.mask)) return true;
  if (THREAD_INDEX == 0) has_visible_key.x = 0;
  barrier();
  FOR_EACH_STATE(state_index, row, row_thread) {
    if (row_thread == 0 && IsNonZero(states[state_index].mask.xy)) atomicOr(has_visible_key.x, 1);
  }
  barrier();
  return has_visible_key.x != 0;
}

int GetValueScaleExponent(uint key) {
  return max(GetExponent(GetMagnitudeBits(value_scales[key])), kMinScaleExponent);
}

// Converts the dot products in `scores` to scores in place. Writes each thread's maximum score and
// maximum exponent to `reduction_buffer`.
void ComputeScores(uint key_block_start) {
  FOR_EACH_STATE(state_index, row, row_thread) {
    const uvec4 mask = states[state_index].mask;
    float thread_scores[kKeysPerState];
    float max_score = -kScoreLimit;
    [[unroll]] for (uint i = 0; i < kKeysPerState; ++i) {
      const uint key = i * kThreadsPerRow + row_thread;
      thread_scores[i] = -kScoreLimit;
      if (!IsKeyBitSet(mask.xy, key)) continue;
      thread_scores[i] = scores[row * kScoreStride + key] *
                         (key_scales[key] * states[state_index].row_state.query_scale);
      if (kHasScoreModifiers)
        thread_scores[i] = ApplyScoreModifiers(thread_scores[i], states[state_index].row_state,
                                               key_block_start + key, IsKeyBitSet(mask.zw, key));
      if (GetMagnitudeBits(thread_scores[i]) >= GetMagnitudeBits(kScoreLimit)) {
        states[state_index].is_non_finite = true;
        thread_scores[i] = 0;
      }
      scores[row * kScoreStride + key] = thread_scores[i];
      max_score = max(max_score, thread_scores[i]);
    }
    float max_exponent = kVType <= kF16 ? 0 : kNoExponent;
    [[unroll]] for (uint i = 0; i < kKeysPerState; ++i) {
      const uint key = i * kThreadsPerRow + row_thread;
      if (kVType > kF16 && IsKeyBitSet(mask.xy, key))
        max_exponent = max(max_exponent, thread_scores[i] - max_score + GetValueScaleExponent(key));
    }
    reduction_buffer[row * kThreadsPerRow + row_thread] = vec2(max_score, max_exponent);
  }
}

// Updates the running maxima and sums. Stores the key block's probabilities, and the factor that
// rescales each row's output accumulators.
void ComputeProbabilities() {
  FOR_EACH_STATE(state_index, row, row_thread) {
    float max_score = states[state_index].max_score;
    [[unroll]] for (uint other_thread = 0; other_thread < kThreadsPerRow; ++other_thread) {
      max_score = max(max_score, reduction_buffer[row * kThreadsPerRow + other_thread].x);
    }
    const float max_score_delta = max(states[state_index].max_score - max_score, kNoExponent);
    float max_exponent = max(states[state_index].max_exponent + max_score_delta, kNoExponent);
    [[unroll]] for (uint other_thread = 0; other_thread < kThreadsPerRow; ++other_thread) {
      const vec2 maxima = reduction_buffer[row * kThreadsPerRow + other_thread];
      max_exponent = max(max_exponent, maxima.y + (maxima.x - max_score));
    }
    max_exponent = ceil(max_exponent);

    float sum = 0;
    [[unroll]] for (uint i = 0; i < kKeysPerState; ++i) {
      const uint key = i * kThreadsPerRow + row_thread;
      float probability = 0;
      if (IsKeyBitSet(states[state_index].mask.xy, key)) {
        probability = exp2(max(scores[row * kScoreStride + key] - max_score, -200));
        sum += probability;
        const int exponent = GetValueScaleExponent(key);
        probability *= value_scales[key] * MakePowerOfTwo(-exponent) *
                       MakePowerOfTwo(exponent + 14 - int(max_exponent));
      }
      StoreProbability(row, key, probability);
    }
    const float log2_rescale = max_score_delta + (states[state_index].max_exponent - max_exponent);
    StoreRescale(row, row_thread, log2_rescale == 0 ? 1 : exp2(log2_rescale));
    states[state_index].sum =
        states[state_index].sum * (max_score_delta == 0 ? 1 : exp2(max_score_delta)) + sum;
    states[state_index].max_score = max_score;
    states[state_index].max_exponent = max_exponent;
  }
}

// Sums each row's state over its threads, and stores it in the row's partial result.
void StorePartialStats(uint first_partial) {
  FOR_EACH_STATE(state_index, row, row_thread) {
    reduction_buffer[row * kThreadsPerRow + row_thread] =
        vec2(states[state_index].sum, states[state_index].is_non_finite);
  }
  barrier();
  FOR_EACH_STATE(state_index, row, row_thread) {
    if (row_thread != 0 || row >= tile.row_count) continue;
    vec2 totals = vec2(0);
    [[unroll]] for (uint other_thread = 0; other_thread < kThreadsPerRow; ++other_thread)
      totals += reduction_buffer[row * kThreadsPerRow + other_thread];
    PartialStatsArray(PARAMS.partial_stats).at[first_partial + row] =
        PartialStats(states[state_index].max_score, totals.x,
                     MakePowerOfTwo(int(states[state_index].max_exponent) - 14), uint(totals.y));
  }
}
