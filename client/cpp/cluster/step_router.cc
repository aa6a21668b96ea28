#include "client/cpp/cluster/step_router.h"

#include <algorithm>
#include <numeric>

#include "common/status.h"
#include "proto/api/step_validation.h"

namespace attnd {
namespace {

// Every earlier shard returns an f32 partial result for each query. To bound the memory of a long
// prefill, one cross-shard request's output is limited to this size.
constexpr int64_t kMaxCrossShardOutputBytes = 16 << 20;

// Returns the position of each of the entry's queries. A tree node's position follows its parent's.
std::vector<int64_t> ComputeQueryPositions(const StepEntry& entry, Range slots) {
  const auto& [parents, spans, query_positions, key_offset] = entry.layout;
  if (!query_positions.empty()) return query_positions;
  std::vector<int64_t> positions(entry.tokens);
  std::iota(positions.begin(), positions.end(), key_offset + slots.begin);
  for (size_t node = 0; node < parents.size(); ++node)
    positions[node] = parents[node] < 0 ? key_offset + slots.begin : positions[parents[node]] + 1;
  return positions;
}

// Copies the tree and the spans within `tokens` to `slice`, renumbered from `tokens.begin`.
absl::Status SliceLayout(const TokenLayout& layout, Range tokens, TokenLayout& slice) {
  bool crosses_boundary = !layout.parents.empty() && tokens.size() != std::ssize(layout.parents);
  slice.parents = layout.parents;
  for (const Range& span : layout.spans) {
    const Range overlap = span.Intersect(tokens);
    if (overlap.size() == 0) continue;
    crosses_boundary |= overlap != span;
    slice.spans.push_back({span.begin - tokens.begin, span.end - tokens.begin});
  }
  if (!crosses_boundary) return absl::OkStatus();
  return InvalidArgumentError(
      "a span or tree crosses a shard boundary; pass the same spans or parents in layer 0, where "
      "boundaries are chosen");
}

class StepRouter {
 public:
  StepRouter(const Step& step, const Layer& layer)
      : step_(step),
        layer_(layer),
        mask_spec_{.window = layer.window.value_or(kMaxSequenceTokens),
                   .chunk = layer.chunk.value_or(kMaxSequenceTokens)},
        max_cross_shard_tokens_(std::clamp<int64_t>(
            kMaxCrossShardOutputBytes / (4 * layer.q_heads * layer.v_dim.value_or(layer.qk_dim)), 1,
            kMaxStepEntries)) {}

  // Routes one entry of the full step, whose tokens start at `first_token` in the step's tensors.
  absl::Status RouteEntry(int64_t entry_index, int64_t first_token,
                          const std::vector<Shard>& shards) {
    const StepEntry& entry = step_.entries[entry_index];
    const Range slots = GetSlotRange(step_, entry, layer_);
    // Queries with explicit positions have no owner, so they use only cross-shard requests.
    const bool has_explicit_positions = !entry.layout.query_positions.empty();
    const std::vector<int64_t> positions = step_.q && shards.size() > 1
                                               ? ComputeQueryPositions(entry, slots)
                                               : entry.layout.query_positions;
    for (const Shard& shard : shards) {
      const bool is_last_shard = &shard == &shards.back();
      // The first shard also owns the negative slots, which exist if queries outnumber keys.
      const Range shard_slots{shard.offset > 0 ? shard.offset : -kMaxSequenceTokens,
                              is_last_shard ? kMaxSequenceTokens : (&shard + 1)->offset};
      const ShardRequest::Entry base_entry{entry_index, shard.sequence.get(),
                                           MakeEmptyEntry(entry, shard), first_token};
      Range cross_shard_tokens{0, entry.tokens};
      if (!has_explicit_positions) {
        ATTND_RETURN_IF_ERROR(AddOwnedTokens(base_entry, shard, slots, shard_slots));
        cross_shard_tokens.begin = Min(entry.tokens, Max(0, shard_slots.end - slots.begin));
      }
      if (positions.empty()) continue;
      // Trailing queries whose windows start after this shard are skipped. The last shard skips
      // none, so that every query gets a result.
      const auto attends_to_shard = [&](int64_t token) {
        return is_last_shard ||
               mask_spec_.GetVisibleKeys({positions[token], positions[token] + 1}).begin <
                   entry.layout.key_offset + shard_slots.end;
      };
      while (cross_shard_tokens.size() > 0 && !attends_to_shard(cross_shard_tokens.end - 1))
        --cross_shard_tokens.end;
      route_.needs_merge |= !is_last_shard && cross_shard_tokens.size() > 0;
      AddCrossShardQueries(base_entry, shard, shard_slots, cross_shard_tokens, positions);
    }
    return absl::OkStatus();
  }

  StepRoute TakeRoute() && { return std::move(route_); }

 private:
  // Returns an entry with no tokens, positioned after the shard's last stored token.
  StepEntry MakeEmptyEntry(const StepEntry& full_entry, const Shard& shard) const {
    return {.sequence = shard.sequence->handle,
            .position = shard.GetLength(layer_.kv_from_layer.value_or(step_.layer)),
            .version = shard.sequence->GetVersion(),
            .layout = {.key_offset = full_entry.layout.key_offset + shard.offset}};
  }

  // Adds the tokens whose `slots` lie in `shard_slots` to the server's owner request.
  absl::Status AddOwnedTokens(ShardRequest::Entry entry, const Shard& shard, Range slots,
                              Range shard_slots) {
    const StepEntry& full_entry = step_.entries[entry.full_entry_index];
    Range owned_slots = slots.Intersect(shard_slots);
    // A layer with `kv_from_layer` may skip a shard's positions, which would leave that shard in
    // the middle of its forward pass. A dummy query at its last position advances the layer's
    // length.
    const bool is_skipped = layer_.kv_from_layer && full_entry.tokens > 0 &&
                            shard_slots.end <= slots.begin &&
                            shard.offset + shard.GetLength(step_.layer) < shard_slots.end;
    if (is_skipped) owned_slots = {shard_slots.end - 1, shard_slots.end};
    if (owned_slots.size() == 0) return absl::OkStatus();
    entry.discards_output = is_skipped;
    entry.step_entry.tokens = entry.step_entry.total_tokens = owned_slots.size();
    if (AdvancesLayerLength(step_, full_entry, layer_))
      entry.step_entry.position = owned_slots.begin - shard.offset;
    if (!is_skipped) {
      const Range tokens{owned_slots.begin - slots.begin, owned_slots.end - slots.begin};
      entry.first_token += tokens.begin;
      ATTND_RETURN_IF_ERROR(SliceLayout(full_entry.layout, tokens, entry.step_entry.layout));
    }
    std::vector<ShardRequest>& requests = GetServerRequests(shard.server);
    if (requests.empty() || !requests[0].is_owner_request)
      requests.insert(requests.begin(), {.server = shard.server, .is_owner_request = true});
    requests[0].token_count += owned_slots.size();
    requests[0].entries.push_back(std::move(entry));
    return absl::OkStatus();
  }

  // Adds the queries in `tokens`, which are indices into `positions`, to cross-shard requests.
  void AddCrossShardQueries(const ShardRequest::Entry& base_entry, const Shard& shard,
                            Range shard_slots, Range tokens,
                            const std::vector<int64_t>& positions) {
    while (tokens.size() > 0) {
      std::vector<ShardRequest>& requests = GetServerRequests(shard.server);
      if (requests.empty() || requests.back().is_owner_request ||
          requests.back().token_count == max_cross_shard_tokens_)
        requests.push_back({.server = shard.server});
      ShardRequest& request = requests.back();
      const int64_t token_count = Min(tokens.size(), max_cross_shard_tokens_ - request.token_count);
      ShardRequest::Entry& entry = request.entries.emplace_back(base_entry);
      entry.first_token += tokens.begin;
      entry.step_entry.tokens = entry.step_entry.total_tokens = token_count;
      const auto first_position = positions.begin() + tokens.begin;
      entry.step_entry.layout.query_positions.assign(first_position, first_position + token_count);
      // The owner request runs first, and fills the shard.
      if (step_.k) entry.step_entry.position = shard_slots.end - shard.offset;
      request.token_count += token_count;
      tokens.begin += token_count;
    }
  }

  // If the returned list is new, the caller must add a request to it before the next call.
  std::vector<ShardRequest>& GetServerRequests(const ServerPtr& server) {
    for (std::vector<ShardRequest>& requests : route_.requests_by_server) {
      if (requests[0].server == server) return requests;
    }
    return route_.requests_by_server.emplace_back();
  }

  const Step& step_;
  const Layer& layer_;
  const LayerSpec mask_spec_;  // Only its `window` and `chunk` are set.
  const int64_t max_cross_shard_tokens_;
  StepRoute route_;
};

}  // namespace

absl::StatusOr<StepRoute> RouteStep(const Step& step, const ModelSpec& model,
                                    std::span<ShardedSequence* const> sequences) {
  StepRouter router(step, model.layers[step.layer]);
  int64_t first_token = 0;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const absl::Status status = router.RouteEntry(index, first_token, sequences[index]->shards());
    ATTND_RETURN_IF_ERROR(PrefixErrorPath("entries", index, status));
    first_token += step.entries[index].tokens;
  }
  return std::move(router).TakeRoute();
}

}  // namespace attnd
