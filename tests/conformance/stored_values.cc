#include "tests/conformance/stored_values.h"

#include "kernels/core/kv_serialization.h"
#include "kernels/core/page_serialization.h"

namespace attnd::test {

KvTensors GetStoredKv(const BackendChoice& choice, const LayerSpec& layer, TensorView k,
                      TensorView v) {
  if (choice.backend != "vulkan" || (IsFloat(layer.k_type) && IsFloat(layer.v_type)))
    return RoundTripThroughCache(layer, k, v);

  constexpr int64_t kPageTokens = 16;
  const BackendChoice scalar_choice{"vulkan", "scalar"};
  // An upper bound for every cache type, since a head has at most 4 bytes more than when
  // serialized.
  const int64_t page_bytes = kPageTokens * (GetSerializedTokenBytes(layer) + 8 * layer.kv_heads);
  std::vector<PageAddress> pages(CeilDiv(k.shape.tokens, kPageTokens));
  for (int64_t page = 0; page < std::ssize(pages); ++page) pages[page] = page * page_bytes;
  const std::unique_ptr<Backend> backend = scalar_choice.CreateBackend(
      {.pool_bytes = std::ssize(pages) * page_bytes + 64, .page_tokens = kPageTokens});
  const Batch batch{
      layer,
      {{.pages = pages, .length = k.shape.tokens, .k = k, .v = layer.v_from_k ? TensorView() : v}}};
  ValueOrDie(CallAndWait([&](auto done) { backend->Submit(batch, std::move(done)); }));
  PageSerializer serializer(*backend, layer, {0, k.shape.tokens});
  ValueOrDie(serializer.Download({pages}));
  const std::string serialized = serializer.Serialize();
  return DeserializeKv(layer, reinterpret_cast<const std::byte*>(serialized.data()),
                       k.shape.tokens);
}

}  // namespace attnd::test
