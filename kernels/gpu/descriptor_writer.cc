#include "kernels/gpu/descriptor_writer.h"

#include <cstring>
#include <utility>

namespace attnd::gpu {
namespace {

using descriptor::Address;
using descriptor::kBlockTokens;

// Request validation bounds every count and position by 2^31, so the cast is lossless.
uint32_t ToUint32(int64_t value) { return static_cast<uint32_t>(value); }
uint32_t ToUint32(DataType type) { return static_cast<uint32_t>(type); }

}  // namespace

int64_t CountAppendedTokens(const Batch& batch) {
  int64_t token_count = 0;
  for (const BatchEntry& entry : batch.entries) token_count += entry.appended_positions().size();
  return token_count;
}

Arena::Allocation Arena::Allocate(int64_t bytes) {
  const int64_t offset = std::exchange(used_bytes_, used_bytes_ + RoundUp(bytes, 64));
  const bool is_mapped = used_bytes_ <= buffer_.bytes && buffer_.mapped != nullptr;
  return {buffer_.address + offset, is_mapped ? buffer_.mapped + offset : nullptr};
}

template <class Generator>
Address DescriptorWriter::UploadArray(int64_t count, Generator make_element) {
  using Element = decltype(make_element(0));
  const auto [address, mapped] = upload.Allocate(count * int64_t{sizeof(Element)});
  for (int64_t index = 0; index < count; ++index) {
    const Element element = make_element(index);
    if (mapped != nullptr) std::memcpy(mapped + index * sizeof element, &element, sizeof element);
  }
  return count > 0 ? address : 0;
}

Address DescriptorWriter::UploadTensor(const TensorView& tensor) {
  const auto [address, mapped] = upload.Allocate(tensor.bytes());
  if (mapped != nullptr)
    CopyTensor(tensor, MutableTensorView::Dense(mapped, tensor.type, tensor.shape));
  return address;
}

Address DescriptorWriter::UploadKeyTransform(const descriptor::StageParams& params,
                                             KeyTransform transform) {
  if (transform.is_identity()) return 0;
  const auto [cached, is_new] = key_transforms_.try_emplace(transform.values);
  if (is_new) {
    cached->second = UploadTensor(
        TensorView::Dense(transform.values, DataType::kF32,
                          {params.kv_heads, KeyTransform::kVectorCount, transform.padded_dim}));
  }
  return cached->second;
}

Address DescriptorWriter::AddReadback(const MutableTensorView& destination,
                                      std::vector<Readback>& readbacks) {
  const auto [address, mapped] = download.Allocate(destination.bytes());
  readbacks.push_back({mapped, destination});
  return address;
}

Address DescriptorWriter::GetBlockAddress(const descriptor::StageParams& params,
                                          const BatchEntry& entry, int64_t token_slot) const {
  const int64_t block = (token_slot & ((int64_t{1} << params.page_shift) - 1)) / kBlockTokens;
  return pages_.GetLayerAddress(entry, token_slot >> params.page_shift) +
         block * params.kv_heads * params.block_bytes;
}

Address DescriptorWriter::WriteAppends(const descriptor::StageParams& params, const Batch& batch) {
  auto next_entry = batch.entries.begin();
  const BatchEntry* entry = nullptr;
  Range pending_slots;
  Address k = 0;
  Address v = 0;
  Address key_transform = 0;
  return UploadArray(CountAppendedTokens(batch), [&](int64_t) {
    while (pending_slots.size() == 0) {
      entry = &*next_entry++;
      pending_slots = entry->appended_positions();
      k = UploadTensor(entry->k);
      v = UploadTensor(entry->v);
      key_transform = UploadKeyTransform(params, entry->key_transform);
    }
    const int64_t token_slot = pending_slots.begin++;
    // A block that this batch starts is uninitialized, so the entry's last token zeroes the rest.
    const bool is_new_block =
        !entry->are_pages_initialized &&
        token_slot - token_slot % kBlockTokens >= entry->appended_positions().begin;
    return descriptor::Append{
        .block = GetBlockAddress(params, *entry, token_slot),
        .k = std::exchange(k, k + entry->k.bytes() / entry->appended_positions().size()),
        .v = std::exchange(v, v + entry->v.bytes() / entry->appended_positions().size()),
        .key_transform = key_transform,
        .k_type = ToUint32(entry->k.type),
        .v_type = ToUint32(entry->v.type),
        .token_index = ToUint32(token_slot % kBlockTokens),
        .should_clear_tail = pending_slots.size() == 0 && is_new_block};
  });
}

void DescriptorWriter::WriteMask(const BatchEntry& entry, Range keys, descriptor::Entry& result) {
  const MaskView& mask = entry.mask;
  const int64_t token_count = mask.token_stride != 0 ? entry.query_tokens().size() : 1;
  const int64_t head_count = mask.head_stride != 0 ? entry.q.shape.heads : 1;
  const int64_t first_block = Max(mask.first_block, keys.begin / kMaskBlock);
  const int64_t block_count = Max(0, CeilDiv(keys.end, kMaskBlock) - first_block);
  bool is_biased = false;
  result.mask = UploadArray(token_count * head_count * block_count, [&](int64_t index) {
    const int64_t row = index / block_count;
    const MaskWord word = mask.GetRow(row / head_count, row % head_count)
                              .GetWord((first_block + index % block_count) * kMaskBlock);
    is_biased |= word.biased != 0;
    return word;
  });
  result.mask_first_block = ToUint32(first_block);
  result.mask_block_count = ToUint32(block_count);
  result.mask_token_stride = ToUint32(token_count > 1 ? head_count : 0);
  result.mask_head_stride = head_count > 1 ? 1 : 0;
  if (!is_biased) return;
  TensorView bias = mask.bias;
  bias.shape = {token_count, head_count, keys.end};
  result.bias = UploadTensor(bias);
  result.bias_type = ToUint32(bias.type);
  result.bias_key_count = ToUint32(keys.end);
}

descriptor::Entry DescriptorWriter::WriteEntry(const descriptor::StageParams& params,
                                               const LayerSpec& layer, const BatchEntry& entry,
                                               std::vector<Readback>& readbacks) {
  const int64_t token_count = entry.query_tokens().size();
  if (token_count == 0) return {};
  const Range keys = entry.GetAllVisibleKeys(layer);
  const int64_t first_page = keys.begin >> params.page_shift;
  const int64_t page_count =
      keys.size() > 0 ? ((keys.end - 1) >> params.page_shift) + 1 - first_page : 0;
  const TreeKeyPositions& tree_keys = entry.tree_positions;
  descriptor::Entry result{
      .pages = UploadArray(
          page_count,
          [&](int64_t index) { return pages_.GetLayerAddress(entry, first_page + index); }),
      .key_ranges = UploadArray(token_count,
                                [&](int64_t token) {
                                  const auto [position, visible_keys] =
                                      entry.GetKeyRange(layer, token);
                                  return descriptor::QueryKeyRange{static_cast<int32_t>(position),
                                                                   ToUint32(visible_keys.begin),
                                                                   ToUint32(visible_keys.end)};
                                }),
      .q = UploadTensor(entry.q),
      .result = AddReadback(entry.out, readbacks),
      .tree_positions =
          UploadArray(std::ssize(tree_keys.nodes),
                      [&](int64_t node) { return ToUint32(tree_keys.nodes[node].position); }),
      .key_transform = UploadKeyTransform(params, entry.key_transform),
      .first_page = ToUint32(first_page),
      .q_type = ToUint32(entry.q.type),
      .result_type = ToUint32(entry.out.type),
      .first_tree_slot = ToUint32(tree_keys.first_slot)};
  if (entry.lse != nullptr) {
    result.lse = AddReadback(
        MutableTensorView::Dense(entry.lse, DataType::kF32, {token_count, layer.q_heads, 1}),
        readbacks);
  }
  if (entry.mask.words != nullptr) WriteMask(entry, keys, result);
  return result;
}

void DescriptorWriter::WriteStage(const Stage& stage, int64_t tile_rows,
                                  descriptor::StageParams& params) {
  params.tile_rows = ToUint32(tile_rows);
  params.tiles = UploadArray(std::ssize(stage.tiles), [&](int64_t index) {
    const RowTile& tile = stage.tiles[index];
    return descriptor::Tile{ToUint32(tile.entry_index),         ToUint32(tile.kv_heads.begin),
                            ToUint32(tile.rows.begin),          ToUint32(tile.row_count()),
                            ToUint32(tile.first_partial_index), ToUint32(tile.split_count),
                            ToUint32(tile.level_count),         ToUint32(tile.first_prefix_row)};
  });
  params.items = UploadArray(std::ssize(stage.items), [&](int64_t index) {
    const WorkItem& item = stage.items[index];
    return descriptor::WorkItem{ToUint32(item.tile_index), ToUint32(item.split_index),
                                ToUint32(item.keys.begin), ToUint32(item.keys.end)};
  });
  const int64_t row_count = std::ssize(stage.tiles) * tile_rows;
  params.queries =
      scratch.Allocate(row_count * params.query_padded_dim * (params.has_f16_queries != 0 ? 2 : 4))
          .address;
  params.query_scales =
      scratch.Allocate(row_count * int64_t{sizeof(descriptor::QueryScale)}).address;
}

DescriptorWriter::StageAddresses DescriptorWriter::WriteBatch(
    const descriptor::StageParams& layer_params, const Batch& batch, const Plan& plan,
    const PlanOptions& options, std::vector<Readback>& readbacks) {
  const LayerSpec& layer = batch.layer;
  descriptor::StageParams params = layer_params;
  params.appends = WriteAppends(params, batch);
  params.entries = UploadArray(std::ssize(batch.entries), [&](int64_t index) {
    return WriteEntry(params, layer, batch.entries[index], readbacks);
  });
  params.alibi_slopes = UploadArray(std::ssize(layer.alibi_slopes),
                                    [&](int64_t head) { return layer.alibi_slopes[head]; });
  params.sinks =
      UploadArray(std::ssize(layer.sinks), [&](int64_t head) { return layer.sinks[head]; });
  params.partials = scratch.Allocate(plan.partial_count * params.v_padded_dim * 4).address;
  params.partial_stats =
      scratch.Allocate(plan.partial_count * int64_t{sizeof(descriptor::PartialStats)}).address;

  StageAddresses stages;
  if (!plan.prefix_stage.tiles.empty()) {
    descriptor::StageParams prefix_params = params;
    WriteStage(plan.prefix_stage, options.max_prefix_tile_rows, prefix_params);
    prefix_params.prefix_tokens = UploadArray(std::ssize(plan.prefix_tokens), [&](int64_t index) {
      const auto [entry, token] = plan.prefix_tokens[index];
      return descriptor::QueryToken{ToUint32(entry), ToUint32(token)};
    });
    stages.prefix = UploadArray(1, [&](int64_t) { return prefix_params; });
    params.prefix_tiles = prefix_params.tiles;
    params.prefix_rows = UploadArray(std::ssize(plan.prefix_rows), [&](int64_t index) {
      const auto [tile, row] = plan.prefix_rows[index];
      return descriptor::PrefixRow{ToUint32(tile), ToUint32(row)};
    });
  }
  WriteStage(plan.suffix_stage, options.max_tile_rows, params);
  stages.suffix = UploadArray(1, [&](int64_t) { return params; });
  return stages;
}

Address DescriptorWriter::WriteMoves(const descriptor::StageParams& layer_params,
                                     const TokenMoves& moves) {
  descriptor::StageParams params = layer_params;
  params.move_count = ToUint32(std::ssize(moves.source_slots));
  params.moves = UploadArray(params.move_count, [&](int64_t index) {
    const int64_t source_slot = moves.source_slots[index];
    const int64_t destination_slot = moves.first_destination_slot + index;
    return descriptor::Move{GetBlockAddress(params, moves.entry, source_slot),
                            GetBlockAddress(params, moves.entry, destination_slot),
                            ToUint32(source_slot % kBlockTokens),
                            ToUint32(destination_slot % kBlockTokens)};
  });
  return UploadArray(1, [&](int64_t) { return params; });
}

}  // namespace attnd::gpu
