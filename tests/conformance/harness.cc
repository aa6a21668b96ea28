#include "tests/conformance/harness.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "kernels/plan/cascade.h"

namespace attnd::test {
namespace {

constexpr float kGuardValue = -768;  // Exactly representable in every float type.
// A nonzero offset simulates another layer at the start of each page.
constexpr int64_t kLayerOffset = 192;

// The matrix kernels run one float type and one quantized type under each set of device limits.
bool IsInShortRun(const BackendChoice& choice, DataType type) {
  using enum DataType;
  if (choice.backend == "cpu") return true;
  if (choice.has_minimum_limits) return type == kF16 || type == kInt4;
  if (choice.kernels == "matrix") return type == kBf16 || type == kInt8;
  return type == kF32 || type == kFp8;
}

int GetTypeIndex(DataType type) {
  return static_cast<int>(std::ranges::find(kCacheTypes, type) - kCacheTypes);
}

// An output tensor with a guard value after each head, and a token of guard values at each end.
struct GuardedOutput {
  GuardedOutput(DataType type, Shape output_shape)
      : shape(output_shape),
        padded_out(Tensor::FromFloats(type, GetPaddedShape(),
                                      std::vector<float>(GetPaddedShape().size(), kGuardValue))),
        lse(output_shape.tokens * output_shape.heads + 2, kGuardValue) {}

  Shape GetPaddedShape() const { return {shape.tokens + 2, shape.heads, shape.dim + 1}; }
  MutableTensorView GetOutputView() {
    MutableTensorView view = padded_out.mutable_view().Tokens(1, shape.tokens);
    view.shape = shape;
    return view;
  }

  Harness::Result CheckGuardsAndGetResult() {
    Harness::Result result{Tensor(padded_out.view().type, shape), {lse.begin() + 1, lse.end() - 1}};
    CopyTensor(GetOutputView(), result.out.mutable_view());
    CopyTensor(GuardedOutput(padded_out.view().type, shape).GetOutputView(), GetOutputView());
    EXPECT_EQ(std::ranges::count(ToFloats(padded_out), kGuardValue), GetPaddedShape().size())
        << "a guard was overwritten";
    EXPECT_EQ(lse.front(), kGuardValue);
    EXPECT_EQ(lse.back(), kGuardValue);
    return result;
  }

  Shape shape;
  Tensor padded_out;
  std::vector<float> lse;
};

}  // namespace

Harness::Harness(const BackendChoice& choice, const LayerSpec& layer, BackendOptions options,
                 int64_t page_count, PageAddress first_address)
    : layer_(layer) {
  options.pool_bytes = 1 << 20;
  const std::unique_ptr<Backend> probe_backend = choice.CreateBackend(options);
  page_bytes_ = kLayerOffset + probe_backend->GetLayerPageBytes(layer);
  const int64_t extent_bytes = probe_backend->info().extent_bytes;
  PageAddress next_address = first_address;
  for (int64_t page = 0; page < page_count; ++page, next_address += page_bytes_) {
    if (next_address % extent_bytes + page_bytes_ > extent_bytes)
      next_address = RoundUp(next_address, extent_bytes);
    free_pages_.push_back(next_address);
  }
  options.pool_bytes += next_address;
  backend_ = choice.CreateBackend(options);
  std::ranges::shuffle(free_pages_, std::mt19937(1));
}

PageAddress Harness::AllocatePage() {
  const PageAddress page = free_pages_.at(free_pages_.size() - 1);
  free_pages_.pop_back();
  FillWithNan(*backend_, page, page_bytes_);
  return page;
}

std::vector<Harness::Result> Harness::RunBatch(const std::vector<Entry>& entries,
                                               DataType out_type) {
  const int64_t page_tokens = backend_->info().page_tokens;
  Batch batch{layer_};
  std::vector<GuardedOutput> outputs;
  outputs.reserve(entries.size());
  for (const auto& [sequence, q, k, v, entry_out_type] : entries) {
    BatchEntry entry{.layer_offset = kLayerOffset,
                     .k = k.value_or(TensorView()),
                     .v = layer_.v_from_k ? TensorView() : v.value_or(TensorView()),
                     .q = q.value_or(TensorView())};
    entry.length = sequence->length += entry.k.shape.tokens;
    while (std::ssize(sequence->pages) * page_tokens < entry.length)
      sequence->pages.push_back(AllocatePage());
    // Omit the pages that a sliding window could have freed.
    const int64_t first_key =
        layer_
            .GetVisibleKeys(
                {entry.length - Max(entry.q.shape.tokens, entry.k.shape.tokens), entry.length})
            .begin;
    entry.first_page = first_key / page_tokens;
    entry.pages = std::span(sequence->pages).subspan(entry.first_page);
    outputs.emplace_back(entry_out_type.value_or(out_type),
                         Shape{entry.q.shape.tokens, layer_.q_heads, layer_.v_dim});
    entry.out = outputs.back().GetOutputView();
    entry.lse = &outputs.back().lse[1];
    batch.entries.push_back(entry);
  }
  ValueOrDie(CallAndWait([&](auto done) { backend_->Submit(batch, std::move(done)); }));
  saved_key_count_ = CountKeysSavedByCascade(batch, backend_->info().cascade_options);
  std::vector<Result> results;
  results.reserve(outputs.size());
  for (GuardedOutput& output : outputs) results.push_back(output.CheckGuardsAndGetResult());
  return results;
}

std::vector<int> ConformanceTest::SelectSeeds(int count, int type_count) {
  if (IsLongRun()) return std::views::iota(0, count) | std::ranges::to<std::vector>();
  const int stride = choice().backend == "cpu" ? type_count : 3 * type_count;
  return std::views::iota(GetTypeIndex(type()) % count, count) | std::views::stride(stride) |
         std::ranges::to<std::vector>();
}

std::vector<std::tuple<BackendChoice, DataType>> ListConformanceCases(
    std::span<const DataType> types) {
  std::vector<std::tuple<BackendChoice, DataType>> cases;
  for (const BackendChoice& choice : ListBackendChoices()) {
    for (const DataType type : types) {
      if (IsLongRun() || IsInShortRun(choice, type)) cases.emplace_back(choice, type);
    }
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Each, ConformanceTest,
                         testing::ValuesIn(ListConformanceCases(kCacheTypes)),
                         ConformanceTest::GetCaseName);
INSTANTIATE_TEST_SUITE_P(Each, TwoTypesTest,
                         testing::ValuesIn(ListConformanceCases(std::array{DataType::kF16,
                                                                           DataType::kInt8})),
                         ConformanceTest::GetCaseName);

}  // namespace attnd::test
