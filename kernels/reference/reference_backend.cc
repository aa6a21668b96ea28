#include "kernels/reference/reference_backend.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/core/host_backend.h"
#include "kernels/core/kv_serialization.h"
#include "kernels/numerics/convert.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/stored_kv.h"

namespace attnd {
namespace {

// Converts dense `values` to the type of `destination`, and stores them with its strides.
void StoreOutput(const std::vector<float>& values, const MutableTensorView& destination) {
  CopyTensor(Tensor::FromFloats(destination.type, destination.shape, values), destination);
}

// Returns nullopt if the query does not attend to the key in `slot`.
std::optional<VisiblePair> GetVisiblePair(const QueryKeyRange& key_range, const MaskRow& mask,
                                          const TreeKeyPositions& tree, int64_t slot) {
  if (slot < key_range.keys.begin || slot >= key_range.keys.end || !mask.IsVisible(slot))
    return std::nullopt;
  const bool is_tree_node = !tree.nodes.empty() && slot >= tree.first_slot;
  const int64_t position = is_tree_node ? tree.nodes[slot - tree.first_slot].position : slot;
  float bias = 0;
  if (mask.bias != nullptr && IsFloat(mask.bias_type)) {
    LoadValues(mask.bias_type, mask.bias + slot * GetElementSize(mask.bias_type), 1, &bias);
  }
  return VisiblePair{key_range.position - position, bias};
}

// Pages use the format of kv_serialization.h directly.
class ReferenceBackend final : public HostBackend {
 public:
  ReferenceBackend(BackendInfo info, HostMemory pool)
      : HostBackend(std::move(info), std::move(pool)) {}

  int64_t GetLayerPageBytes(const LayerSpec& layer) const override {
    return RoundUp(info().page_tokens * GetSerializedTokenBytes(layer), 64);
  }

  void Submit(const Batch& batch, Completion done) override {
    const LayerSpec& layer = batch.layer;
    for (const BatchEntry& entry : batch.entries) {
      for (int64_t token = 0; token < entry.k.shape.tokens; ++token) {
        SerializeKv(layer, entry.k.Tokens(token, 1),
                    layer.v_from_k ? TensorView() : entry.v.Tokens(token, 1),
                    GetTokenAddress(layer, entry, entry.appended_positions().begin + token),
                    entry.key_transform);
      }
      if (entry.q.shape.tokens > 0) Attend(layer, entry);
    }
    done(absl::OkStatus());
  }

  void MoveTokens(std::span<const TokenMoves> moves, Completion done) override {
    for (auto [layer, entry, slot, source_slots] : moves) {
      for (const int64_t source_slot : source_slots) {
        std::memmove(GetTokenAddress(*layer, entry, slot++),
                     GetTokenAddress(*layer, entry, source_slot), GetSerializedTokenBytes(*layer));
      }
    }
    done(absl::OkStatus());
  }

  void SerializePage(const LayerSpec& layer, std::byte* page, int64_t token_count,
                     std::byte* serialized) const override {
    std::memcpy(serialized, page, token_count * GetSerializedTokenBytes(layer));
  }
  void DeserializePage(const LayerSpec& layer, const std::byte* serialized, int64_t token_count,
                       std::byte* page) const override {
    std::memcpy(page, serialized, token_count * GetSerializedTokenBytes(layer));
  }

 private:
  std::byte* GetTokenAddress(const LayerSpec& layer, const BatchEntry& entry, int64_t slot) const {
    const int64_t page_tokens = info().page_tokens;
    return pool() + entry.pages[slot / page_tokens - entry.first_page] + entry.layer_offset +
           slot % page_tokens * GetSerializedTokenBytes(layer);
  }

  void Attend(const LayerSpec& layer, const BatchEntry& entry) const {
    const Range visible_keys = entry.GetVisibleKeys(layer, entry.query_tokens());
    const int64_t bytes_per_token = GetSerializedTokenBytes(layer);
    std::vector<std::byte> serialized(visible_keys.size() * bytes_per_token);
    for (int64_t token = 0; token < visible_keys.size(); ++token)
      std::memcpy(&serialized[token * bytes_per_token],
                  GetTokenAddress(layer, entry, visible_keys.begin + token), bytes_per_token);
    const auto [keys, values] =
        DeserializeKv(layer, serialized.data(), visible_keys.size(), entry.key_transform);
    const ReferenceResult result = ComputeReferenceAttention(
        layer, entry.q, keys, values, [&](int64_t token, int64_t head, int64_t key) {
          return GetVisiblePair(entry.GetKeyRange(layer, token), entry.mask.GetRow(token, head),
                                entry.tree_positions, visible_keys.begin + key);
        });
    StoreOutput({result.out.begin(), result.out.end()}, entry.out);
    if (entry.lse != nullptr) std::ranges::copy(result.lse, entry.lse);
    if (entry.has_nan_row != nullptr && HasNanRow(entry.out)) *entry.has_nan_row = true;
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeReferenceBackend(const BackendOptions& options) {
  ATTND_ASSIGN_OR_RETURN(HostMemory pool, MapHostMemory(options.pool_bytes));
  return std::make_unique<ReferenceBackend>(
      BackendInfo{.name = "reference",
                  .device = GetProcessorName(),
                  .kernels = "f64",
                  .pool_bytes = options.pool_bytes,
                  .page_tokens = options.page_tokens > 0 ? options.page_tokens : 16,
                  .micro_batch_cost = 1e7,
                  .cascade_options = {.is_batch_invariant = options.batch_invariant}},
      std::move(pool));
}

}  // namespace attnd
