#include "server/engine/pools/pool_layout.h"

#include <algorithm>

#include "common/status.h"

namespace attnd {
namespace {

constexpr int64_t kUnassignedGroup = -1;

// Records `group_index` as the group of each layer that `group` lists.
absl::Status AssignGroupLayers(const BlockGroup& group, int64_t group_index, int64_t page_tokens,
                               std::vector<CacheLayout::LayerLocation>& locations) {
  ATTND_RETURN_IF_ERROR(
      CheckRange("block_tokens", group.block_tokens, page_tokens, kMaxBlockTokens));
  if (group.block_tokens % page_tokens != 0) {
    return InvalidArgumentError("block_tokens is %d; expected a multiple of page_tokens, %d",
                                group.block_tokens, page_tokens);
  }
  for (const int64_t layer : group.layers) {
    if (layer < 0 || layer >= std::ssize(locations)) {
      return InvalidArgumentError("layers has %d; expected 0 to %d", layer, locations.size() - 1);
    }
    if (locations[layer].group != kUnassignedGroup) {
      return InvalidArgumentError("layers has %d, which is already in group %d; expected it once",
                                  layer, locations[layer].group);
    }
    locations[layer].group = group_index;
  }
  return absl::OkStatus();
}

// Returns the group of each layer, with an offset of 0.
absl::StatusOr<std::vector<CacheLayout::LayerLocation>> AssignLayers(
    const std::vector<BlockGroup>& groups, const ModelState& model) {
  const int64_t layer_count = std::ssize(model.layers);
  ATTND_RETURN_IF_ERROR(CheckRange("the number of groups", std::ssize(groups), 1, layer_count));
  const bool is_default_group = groups.size() == 1 && groups[0].layers.empty();
  std::vector<CacheLayout::LayerLocation> locations(layer_count,
                                                    {is_default_group ? 0 : kUnassignedGroup, 0});
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    if (groups[index].layers.empty() && !is_default_group)
      return InvalidArgumentError("groups[%d].layers is empty; expected a layer", index);
    ATTND_RETURN_IF_ERROR(PrefixErrorPath(
        "groups", index,
        AssignGroupLayers(groups[index], index, model.layout.page_tokens, locations)));
  }
  for (int64_t layer = 0; layer < layer_count; ++layer) {
    const int64_t group = locations[layer].group;
    if (group == kUnassignedGroup)
      return InvalidArgumentError("layer %d is in no group; expected each layer in one", layer);
    const int64_t source = model.spec.layers[layer].kv_from_layer.value_or(layer);
    if (locations[source].group == group) continue;
    return InvalidArgumentError(
        "layer %d is in group %d; expected group %d, with layer %d, whose cache it reads", layer,
        group, locations[source].group, source);
  }
  return locations;
}

}  // namespace

absl::StatusOr<PoolLayout> PoolLayout::Resolve(const BlockPoolLayout& request,
                                               const ModelState& model, const Backend& backend) {
  PoolLayout layout;
  ATTND_ASSIGN_OR_RETURN(layout.layers, AssignLayers(request.groups, model));
  const int64_t page_tokens = model.layout.page_tokens;
  for (const BlockGroup& group : request.groups) {
    layout.groups.push_back(
        {.block_tokens = group.block_tokens,
         .cache_layout = {.page_tokens = page_tokens,
                          .groups = {{.window = kMaxSequenceTokens,
                                      .page_bytes = 0,
                                      .pages_per_block = group.block_tokens / page_tokens}},
                          .layers = {{0, 0}}}});
  }
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const LayerSpec& spec = model.layers[layer];
    Group& group = layout.groups[layout.layers[layer].group];
    group.layers.push_back(layer);
    const auto has_same_window = [&](int64_t other) {
      return model.layers[other].window == spec.window && model.layers[other].chunk == spec.chunk;
    };
    if (std::ranges::none_of(group.window_layers, has_same_window))
      group.window_layers.push_back(layer);
    if (const std::optional<int64_t> source = model.spec.layers[layer].kv_from_layer) {
      layout.layers[layer].offset = layout.layers[*source].offset;
    } else {
      int64_t& page_stride = group.cache_layout.groups[0].page_stride;
      layout.layers[layer].offset = page_stride;
      page_stride += backend.GetLayerPageBytes(spec);
    }
    layout.block_bytes = Max(layout.block_bytes, group.used_bytes());
  }
  for (Group& group : layout.groups) group.cache_layout.groups[0].page_bytes = layout.block_bytes;
  return layout;
}

}  // namespace attnd
