#include "kernels/self_test.h"

#include "common/status.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/random_tensor.h"
#include "kernels/reference/stored_kv.h"

namespace attnd {
namespace {

// This covers more than one 64-token key block, and ends in a partial block of 16.
constexpr int64_t kTokenCount = 83;

absl::Status TestCacheType(Backend& backend, DataType type) {
  ATTND_ASSIGN_OR_RETURN(const LayerSpec layer,
                         LayerSpec::Resolve({.q_heads = 4, .kv_heads = 1, .qk_dim = 32}, type));
  std::mt19937 random(1);
  const Tensor q =
      MakeRandomTensor(DataType::kBf16, {kTokenCount, layer.q_heads, layer.qk_dim}, random);
  const Tensor k = MakeRandomTensor(DataType::kBf16, {kTokenCount, 1, layer.qk_dim}, random);
  const Tensor v = MakeRandomTensor(DataType::kBf16, {kTokenCount, 1, layer.v_dim}, random);
  std::vector<PageAddress> pages;
  for (int64_t page = CeilDiv(kTokenCount, backend.info().page_tokens); page > 0; --page) {
    pages.push_back((page - 1) * backend.GetLayerPageBytes(layer));
  }
  Tensor out(DataType::kF32, q.view().shape);
  for (const auto [first, end] : {Range{0, kTokenCount - 1}, Range{kTokenCount - 1, kTokenCount}}) {
    const Batch batch{layer,
                      {{.pages = pages,
                        .length = end,
                        .k = k.view().Tokens(first, end - first),
                        .v = v.view().Tokens(first, end - first),
                        .q = q.view().Tokens(first, end - first),
                        .out = out.mutable_view().Tokens(first, end - first)}}};
    ATTND_RETURN_IF_ERROR(CallAndWait([&](auto done) { backend.Submit(batch, std::move(done)); }));
  }
  const KvTensors stored = RoundTripThroughCache(layer, k, v);
  const double error = ComputeRelativeError(
      ToFloats(out), ComputeReferenceAttention(layer, q, stored.k, stored.v).out);
  const double max_error = GetErrorBounds(layer).against_stored;
  if (error <= max_error) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("backend %s failed its start-up check: relative error with cache type %s is "
                      "%g; expected at most %g",
                      backend.info().name, GetTypeName(type), error, max_error));
}

}  // namespace

absl::Status RunSelfTest(Backend& backend) {
  for (const DataType type : kCacheTypes) ATTND_RETURN_IF_ERROR(TestCacheType(backend, type));
  return absl::OkStatus();
}

}  // namespace attnd
