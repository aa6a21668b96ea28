#include "client/cli/bench/workload_tensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "common/status.h"
#include "kernels/numerics/convert.h"
#include "kernels/reference/random_tensor.h"

namespace attnd {
namespace {

constexpr int64_t kMaxTensorElements = int64_t{1} << 30;

// Fills a contiguous tensor with Gaussian values. They repeat with a prime period, because
// generating every element of a large tensor would take about a second.
void FillWithRandomValues(const MutableTensorView& tensor, std::mt19937& random) {
  constexpr int64_t kPeriod = 65521;
  const Tensor pattern =
      MakeRandomTensor(tensor.type, {1, 1, Min(kPeriod, tensor.shape.size())}, random);
  const int64_t pattern_bytes = pattern.view().bytes();
  for (int64_t offset = 0; offset < tensor.bytes(); offset += pattern_bytes) {
    std::memcpy(tensor.data + offset, pattern.view().data,
                Min(pattern_bytes, tensor.bytes() - offset));
  }
}

// `mask` is [queries, 1, keys], boolean or additive. The last query attends to every key.
void FillCausalMask(const MutableTensorView& mask) {
  const int64_t query_count = mask.shape.tokens;
  const int64_t key_count = mask.shape.dim;
  for (int64_t query_index = 0; query_index < query_count; ++query_index) {
    const int64_t visible_count = key_count - query_count + query_index + 1;
    std::byte* const row = mask.At(query_index, 0);
    if (mask.type == DataType::kBool) {
      std::fill_n(row, visible_count, std::byte{1});
      std::fill_n(row + visible_count, key_count - visible_count, std::byte{0});
      continue;
    }
    std::vector<float> biases(visible_count);
    biases.resize(key_count, -INFINITY);
    StoreValues(biases.data(), key_count, mask.type, row);
  }
}

}  // namespace

void AddKeyBias(const MutableTensorView& keys, int64_t bias) {
  if (bias == 0) return;
  for (int64_t token = 0; token < keys.shape.tokens; ++token) {
    for (int64_t head = 0; head < keys.shape.heads; ++head) {
      float value = 0;
      LoadValues(keys.type, keys.At(token, head), 1, &value);
      value += static_cast<float>(bias);
      StoreValues(&value, 1, keys.type, keys.At(token, head));
    }
  }
}

absl::StatusOr<WorkloadTensors> MakeWorkloadTensors(const Client& client, const Workload& workload,
                                                    const LayerSpec& layer,
                                                    const WorkloadTensors* source) {
  using enum Workload::CallKind;
  int64_t query_count = 0;
  int64_t key_count = 0;
  for (int64_t i = 0; i < workload.sequence_count; ++i) {
    const Range positions = workload.GetQueryPositions(i);
    if (workload.call_kind != kAppend) query_count += positions.size();
    // A stateless call has no cache, so it passes the keys of the whole context.
    key_count += workload.call_kind == kStateless ? positions.end : positions.size();
  }
  // One mask is broadcast over the batch, whose sequences then all have the same length.
  const Range mask_queries = workload.GetQueryPositions(0);
  const std::pair<MutableTensorView WorkloadTensors::*, Shape> shapes[] = {
      {&WorkloadTensors::q, {query_count, layer.q_heads, layer.qk_dim}},
      {&WorkloadTensors::k, {key_count, layer.kv_heads, layer.qk_dim}},
      {&WorkloadTensors::v, {layer.v_from_k ? 0 : key_count, layer.kv_heads, layer.v_dim}},
      {&WorkloadTensors::mask, {workload.mask_type ? mask_queries.size() : 0, 1, mask_queries.end}},
      {&WorkloadTensors::out, {query_count, layer.q_heads, layer.v_dim}}};

  std::mt19937 random(1);
  WorkloadTensors tensors;
  for (const auto& [member, shape] : shapes) {
    if (shape.tokens == 0) continue;
    ATTND_RETURN_IF_ERROR(CheckRange("a tensor's token count", shape.tokens, 1,
                                     kMaxTensorElements / (shape.heads * shape.dim)));
    const bool is_mask = member == &WorkloadTensors::mask;
    const DataType type =
        is_mask && workload.mask_type ? *workload.mask_type : workload.tensor_type();
    ATTND_ASSIGN_OR_RETURN(tensors.buffers.emplace_back(),
                           client.Allocate(shape.size() * GetElementSize(type)));
    MutableTensorView& tensor = tensors.*member;
    tensor = MutableTensorView::Dense(tensors.buffers.back().get(), type, shape);
    if (source != nullptr) {
      CopyTensor(source->*member, tensor);
    } else if (is_mask) {
      FillCausalMask(tensor);
    } else {
      FillWithRandomValues(tensor, random);
      if (member == &WorkloadTensors::k) AddKeyBias(tensor, workload.key_bias);
    }
  }
  return tensors;
}

}  // namespace attnd
