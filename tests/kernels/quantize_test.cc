// Tests the size and the accuracy of the quantized cache types.
#include "kernels/numerics/quantize.h"

#include <cmath>

#include "kernels/reference/attention.h"
#include "kernels/reference/random_tensor.h"
#include "kernels/reference/stored_kv.h"
#include "tests/support/backends.h"

namespace attnd::test {
namespace {

constexpr DataType kQuantizedTypes[] = {DataType::kInt8, DataType::kFp8, DataType::kInt4};

LayerSpec MakeSingleHeadLayer(DataType type, int64_t dim) {
  return ValueOrDie(LayerSpec::Resolve({1, 1, dim}, type));
}

double ComputeStorageError(const Tensor& stored, const std::vector<float>& values) {
  return ComputeRelativeError(ToFloats(stored), std::vector<double>(values.begin(), values.end()));
}

TEST(Quantize, PageSizeIsWithinBitsPerValueLimit) {
  const std::unique_ptr<Backend> backend =
      BackendChoice{"cpu"}.CreateBackend({.pool_bytes = 1 << 20});
  for (const DataType type : kQuantizedTypes) {
    for (const int64_t dim : {64, 80, 96, 128, 192, 256, 576}) {
      EXPECT_LE(8 * backend->GetLayerPageBytes(MakeSingleHeadLayer(type, dim)),
                (type == DataType::kInt4 ? 5 : 8.5) * 2 * dim * backend->info().page_tokens)
          << GetTypeName(type) << " at " << dim;
    }
  }
}

TEST(Quantize, LatentPageStoresOnlyK) {
  const std::unique_ptr<Backend> backend =
      BackendChoice{"cpu"}.CreateBackend({.pool_bytes = 1 << 20});
  const Layer layer{.q_heads = 16, .kv_heads = 1, .qk_dim = 576, .v_dim = 512, .v_from_k = true};
  EXPECT_EQ(backend->GetLayerPageBytes(ValueOrDie(LayerSpec::Resolve(layer, DataType::kBf16))),
            backend->info().page_tokens * 576 * 2);
}

TEST(Quantize, ErrorBoundHoldsAtEveryMagnitude) {
  std::mt19937 random(1);
  const Shape shape{200, 1, 64};
  const std::vector<float> unit_values = ToFloats(MakeRandomTensor(DataType::kF32, shape, random));
  for (const auto& [type, bound] :
       {std::pair{DataType::kInt8, 0.007}, {DataType::kFp8, 0.03}, {DataType::kInt4, 0.09}}) {
    for (const float magnitude : {1e-30F, 1.0F, kMaxQuantized / 8}) {
      std::vector<float> values = unit_values;
      for (float& value : values) value *= magnitude;
      const Tensor tensor = Tensor::FromFloats(DataType::kF32, shape, values);
      EXPECT_LT(ComputeStorageError(
                    RoundTripThroughCache(MakeSingleHeadLayer(type, 64), tensor, tensor).k, values),
                bound);
      EXPECT_LT(ComputeStorageError(
                    RoundTripThroughCache(MakeSingleHeadLayer(type, 64), tensor, tensor).v, values),
                bound);
    }
  }
}

TEST(Quantize, RotationReducesErrorFromOutlierChannel) {
  std::mt19937 random(1);
  std::vector<float> values = ToFloats(MakeRandomTensor(DataType::kF32, {200, 1, 128}, random));
  for (size_t i = 5; i < values.size(); i += 128) values[i] = 40;
  const Tensor tensor = Tensor::FromFloats(DataType::kF32, {200, 1, 128}, values);
  const LayerSpec layer = MakeSingleHeadLayer(DataType::kInt8, 128);
  EXPECT_LT(ComputeStorageError(RoundTripThroughCache(layer, tensor, tensor).k, values),
            ComputeStorageError(RoundTripThroughCache(layer, tensor, tensor).v, values) / 4);
}

TEST(Quantize, Fp8CodesMatchE4m3) {
  // 448 is the largest e4m3 value, so the codes are the inputs' own e4m3 encodings. Ties round to
  // even.
  float values[kBlock] = {448, -448, 1, 1.0625F, 1.1875F, 0x1p-6F, -240};
  uint8_t codes[kBlock];
  uint32_t scale = 0;
  Quantize(KvHeadFormat::ForKeys(DataType::kFp8, kBlock), values, codes, &scale);
  EXPECT_THAT(std::vector(codes, codes + 7),
              testing::ElementsAre(0x7e, 0xfe, 0x38, 0x38, 0x3a, 0x08, 0xf7));
}

}  // namespace
}  // namespace attnd::test
