#include "kernels/plan/cost_model.h"

#include <algorithm>

namespace attnd {
namespace {

// When qk_dim + v_dim is below this, the softmax rather than the two GEMMs determines the cost.
constexpr int64_t kSoftmaxBoundDims = 64;

}  // namespace

double EstimateAttentionCost(const LayerSpec& layer, int64_t row_count, int64_t key_count) {
  return 2 * static_cast<double>(std::max(layer.qk_dim + layer.v_dim, kSoftmaxBoundDims)) *
         static_cast<double>(std::max(row_count, kMemoryBoundRows)) *
         static_cast<double>(key_count);
}

double EstimateAppendCost(const LayerSpec& layer, int64_t token_count) {
  // An append validates, reads and scatters each token, which costs about four times one read.
  return 4 * EstimateAttentionCost(layer, 1, token_count * layer.kv_heads);
}

}  // namespace attnd
