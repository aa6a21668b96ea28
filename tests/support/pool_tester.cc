#include "tests/support/pool_tester.h"

#include <algorithm>
#include <set>

#include "kernels/reference/attention.h"
#include "kernels/reference/random_tensor.h"

namespace attnd::test {
namespace {

// These two are indexed by group.
constexpr int64_t kGroupBlockTokens[] = {kPageTokens, 2 * kPageTokens};
constexpr int64_t kStoringLayers[] = {0, 2};
constexpr int64_t kMaxRowCount = 5;
constexpr int64_t kMaxRowBlocks = PoolTester::kMaxPlanBlocks / kMaxRowCount;
constexpr int64_t kRopeDim = 8;

int64_t GetLayerGroup(int64_t layer) { return layer == kStoringLayers[1] ? 1 : 0; }

std::vector<Layer> MakePoolLayers(const Layer& layer) {
  Layer reader = layer;
  reader.kv_from_layer = 0;
  reader.window = Min(layer.window.value_or(40), 40);
  return {layer, reader, layer};
}

BlockPoolLayout CreatePoolModel(Service& service, const Layer& layer, DataType type) {
  ValueOrDie(
      service.RunModelCall({ModelCall::Operation::kCreate,
                            {{.name = "pool", .layers = MakePoolLayers(layer), .kv_type = type}}}));
  return {"pool", {{{0, 1}, kGroupBlockTokens[0]}, {{2}, kGroupBlockTokens[1]}}};
}

int64_t GetPoolSlot(const PoolRow& row, int64_t position, int64_t block_tokens) {
  return row.block_ids[position / block_tokens] * block_tokens + position % block_tokens;
}

// Returns the floats of one slot.
std::span<float> ViewSlot(std::vector<float>& array, int64_t slot, int64_t block_tokens) {
  const int64_t size = std::ssize(array) / (PoolTester::kBlockCount * block_tokens);
  return std::span(array).subspan(slot * size, size);
}

// Moves the last kRopeDim values of each head of `tensor` to `rope`.
void SplitRope(std::optional<TensorView>& tensor, std::optional<TensorView>& rope) {
  if (!tensor) return;
  tensor->shape.dim -= kRopeDim;
  TensorView last_values = *tensor;
  last_values.data += tensor->shape.dim * GetElementSize(tensor->type);
  last_values.shape.dim = kRopeDim;
  rope = last_values;
}

}  // namespace

PoolTester::PoolTester(Service& service, const Layer& layer, DataType type, uint32_t seed,
                       int64_t chunk_bytes)
    : random_(seed),
      chunk_bytes_(chunk_bytes),
      pool_(service, kBlockCount, CreatePoolModel(service, layer, type)) {
  for (const Layer& config : MakePoolLayers(layer)) {
    const LayerSpec spec = ValueOrDie(LayerSpec::Resolve(config, type));
    const int64_t head_count =
        kBlockCount * kGroupBlockTokens[GetLayerGroup(std::ssize(layers_))] * spec.kv_heads;
    layers_.push_back({spec, std::vector<float>(head_count * spec.qk_dim),
                       std::vector<float>(head_count * spec.v_dim)});
  }
}

// Each group mostly uses every other block, and sometimes takes one from the other group.
int32_t PoolTester::DrawBlock(int64_t group) {
  const int64_t parity = DrawInteger(random_, 0, 9) == 0 ? 1 - group : group;
  return static_cast<int32_t>(2 * DrawInteger(random_, 0, kBlockCount / 2 - 1) + parity);
}

std::vector<PoolRow> PoolTester::DrawRows(int64_t group) {
  const int64_t block_tokens = kGroupBlockTokens[group];
  std::vector<PoolRow> rows;
  std::set<int64_t> written_slots;
  for (int64_t count = DrawInteger(random_, 2, kMaxRowCount); std::ssize(rows) < count;) {
    const int64_t length = DrawInteger(random_, 1, kMaxRowBlocks * kPageTokens);
    const int64_t query_count = Min(length, DrawChoice<int64_t>(random_, {0, 1, 1, 1, 3, 20, 60}));
    PoolRow row{{}, static_cast<int32_t>(length), static_cast<int32_t>(query_count)};
    if (!rows.empty() && DrawInteger(random_, 0, 1) == 0) {
      row.block_ids = rows[DrawInteger(random_, 0, std::ssize(rows) - 1)].block_ids;
      row.block_ids.resize(Min(std::ssize(row.block_ids), CeilDiv(length, block_tokens)));
    }
    while (std::ssize(row.block_ids) * block_tokens < length)
      row.block_ids.push_back(DrawBlock(group));
    std::set<int64_t> slots = written_slots;
    for (int64_t position = length - query_count; position < length; ++position)
      slots.insert(GetPoolSlot(row, position, block_tokens));
    if (std::ssize(slots) != std::ssize(written_slots) + query_count) continue;
    written_slots.swap(slots);
    rows.push_back(row);
  }
  std::ranges::shuffle(rows, random_);

  // The entries before the first one that a query attends to become null.
  for (PoolRow& row : rows) {
    const int64_t first_query = row.context_length - row.query_count;
    int64_t first_key = row.query_count == 0 ? row.context_length + block_tokens - 1 : 0;
    while (first_key < first_query &&
           !IsInWindow(layers_[kStoringLayers[group]].spec, first_query, first_key)) {
      ++first_key;
    }
    std::fill_n(row.block_ids.begin(), first_key / block_tokens, -1);
  }
  return rows;
}

void PoolTester::AssignBlock(int64_t block, int64_t group) {
  if (block < 0 || std::exchange(block_groups_[block], group) == group) return;
  const int64_t block_tokens = kGroupBlockTokens[group];
  LayerState& layer = layers_[kStoringLayers[group]];
  for (int64_t slot = block * block_tokens; slot < (block + 1) * block_tokens; ++slot) {
    for (std::vector<float>* array : {&layer.keys, &layer.values})
      std::ranges::fill(ViewSlot(*array, slot, block_tokens), 0);
  }
}

void PoolTester::RunPass(const std::vector<PoolRow>& rows, int64_t group, bool has_queries) {
  for (const PoolRow& row : rows) {
    for (const int64_t block : row.block_ids) AssignBlock(block, group);
  }
  PoolStep plan = pool_.MakePlan(rows, group);
  RunLayer(rows, plan, kStoringLayers[group], has_queries);
  if (group != 0 || !has_queries) return;
  if (chunk_bytes_ == INT64_MAX) plan.plan = nullptr;
  RunLayer(rows, plan, /*layer=*/1, has_queries);
}

void PoolTester::RunLayer(const std::vector<PoolRow>& rows, const PoolStep& plan, int64_t layer,
                          bool has_queries) {
  LayerState& state = layers_[layer];
  const LayerSpec& spec = state.spec;
  int64_t token_count = 0;
  for (const PoolRow& row : rows) token_count += row.query_count;
  const auto make_tensor = [&](int64_t head_count, int64_t dim) {
    return MakeRandomTensor(DataType::kF32, {token_count, head_count, dim}, random_);
  };
  const Tensor q = make_tensor(has_queries ? spec.q_heads : 0, spec.qk_dim);
  const Tensor k = make_tensor(spec.kv_heads, spec.qk_dim);
  const Tensor v = make_tensor(spec.kv_heads, spec.v_dim);
  Tensor out(DataType::kF32, {token_count, spec.q_heads, spec.v_dim});
  if (token_count == 0)
    return ValueOrDie(
        pool_.RunStep({.layer = layer, .q = q, .output = {out.mutable_view()}}, plan));

  const int64_t group = GetLayerGroup(layer);
  const bool stores_kv = layer == kStoringLayers[group];
  Step step{.layer = layer, .output = {out.mutable_view()}};
  if (has_queries) step.q = q.view();
  if (stores_kv) step.k = k.view();
  if (stores_kv && !spec.v_from_k) step.v = v.view();
  if (spec.v_from_k) {
    SplitRope(step.q, step.q_rope);
    SplitRope(step.k, step.k_rope);
  }
  ValueOrDie(pool_.RunStep(step, plan, chunk_bytes_));

  const int64_t block_tokens = kGroupBlockTokens[group];
  int64_t token = 0;
  for (const PoolRow& row : rows) {
    for (int64_t offset = -row.query_count; stores_kv && offset < 0; ++offset, ++token) {
      const int64_t slot = GetPoolSlot(row, row.context_length + offset, block_tokens);
      std::ranges::copy(ToFloats(k.view().Tokens(token, 1)),
                        ViewSlot(state.keys, slot, block_tokens).begin());
      std::ranges::copy(ToFloats(v.view().Tokens(token, 1)),
                        ViewSlot(state.values, slot, block_tokens).begin());
    }
  }
  if (!has_queries) return;
  state.outputs.append_range(ToFloats(out));
  token = 0;
  for (const PoolRow& row : rows) {
    if (row.query_count > 0)
      AddExpectedOutputs(row, layer, q.view().Tokens(token, row.query_count));
    token += row.query_count;
  }
}

void PoolTester::AddExpectedOutputs(const PoolRow& row, int64_t layer, const TensorView& q) {
  const int64_t block_tokens = kGroupBlockTokens[GetLayerGroup(layer)];
  LayerState& source = layers_[kStoringLayers[GetLayerGroup(layer)]];
  const auto gather_context = [&](std::vector<float>& array, int64_t dim) {
    std::vector<float> context;
    // Slot 0 stands in for the tokens of null entries, which no query attends to.
    for (int64_t position = 0; position < row.context_length; ++position) {
      context.append_range(
          ViewSlot(array, Max(0, GetPoolSlot(row, position, block_tokens)), block_tokens));
    }
    return Tensor::FromFloats(DataType::kF32, {row.context_length, source.spec.kv_heads, dim},
                              context);
  };
  layers_[layer].expected_outputs.append_range(
      ComputeReferenceAttention(layers_[layer].spec, q,
                                gather_context(source.keys, source.spec.qk_dim),
                                gather_context(source.values, source.spec.v_dim))
          .out);
}

void PoolTester::CopyRandomSlots(int64_t group) {
  const int64_t block_tokens = kGroupBlockTokens[group];
  const int64_t slot_count = kBlockCount * block_tokens;
  const int64_t count = DrawInteger(random_, 1, 3 * block_tokens);
  const int64_t first_source = DrawInteger(random_, 0, slot_count - 1);
  const int64_t distance = DrawInteger(random_, count, slot_count - count);
  LayerState& layer = layers_[kStoringLayers[group]];
  std::vector<int64_t> sources;
  std::vector<int64_t> destinations;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t source = sources.emplace_back((first_source + index) % slot_count);
    const int64_t destination = destinations.emplace_back((source + distance) % slot_count);
    AssignBlock(source / block_tokens, group);
    AssignBlock(destination / block_tokens, group);
    for (std::vector<float>* array : {&layer.keys, &layer.values}) {
      std::ranges::copy(ViewSlot(*array, source, block_tokens),
                        ViewSlot(*array, destination, block_tokens).begin());
    }
  }
  ValueOrDie(pool_.CopySlots(sources, destinations, group));
}

void PoolTester::RunRandomPasses(int pass_count) {
  // Most blocks start with tokens, so that reading a wrong one changes the output.
  for (const int32_t group : {0, 1}) {
    PoolRow row{};
    for (int32_t block = group; block < kBlockCount - 8; block += 2) row.block_ids.push_back(block);
    row.context_length = row.query_count =
        static_cast<int32_t>(std::ssize(row.block_ids) * kGroupBlockTokens[group]);
    RunPass({row}, group, /*has_queries=*/false);
  }
  // The error bounds need at least 64 rows.
  const auto has_too_few_rows = [](const LayerState& layer) {
    return std::ssize(layer.outputs) < 64 * layer.spec.v_dim;
  };
  for (int pass = 0; pass < pass_count || std::ranges::any_of(layers_, has_too_few_rows); ++pass) {
    for (const int64_t group : {0, 1}) {
      RunPass(DrawRows(group), group, /*has_queries=*/true);
      CopyRandomSlots(group);
    }
  }
  for (const LayerState& layer : layers_) {
    EXPECT_LE(ComputeRelativeError(layer.outputs, layer.expected_outputs),
              GetErrorBounds(layer.spec).against_inputs)
        << "layer " << &layer - layers_.data();
  }
}

}  // namespace attnd::test
