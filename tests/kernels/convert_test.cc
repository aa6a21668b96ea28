// Tests conversions between float types, and the parsing of type names.
#include "kernels/numerics/convert.h"

#include <cmath>

#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace attnd::test {
namespace {

// Checks that every finite value round-trips, and that the floats at and next to each midpoint
// round to nearest even.
template <class T>
void CheckEveryValue(uint16_t largest_finite) {
  for (const uint16_t sign : {0, 0x8000}) {
    for (uint16_t magnitude = 0; magnitude < largest_finite; ++magnitude) {
      const auto low = static_cast<uint16_t>(sign | magnitude);
      const auto high = static_cast<uint16_t>(low + 1);
      const auto midpoint =
          static_cast<float>((double{ConvertToFloat(T{low})} + ConvertToFloat(T{high})) / 2);
      ASSERT_EQ(ConvertFromFloat<T>(ConvertToFloat(T{low})).bits, low);
      ASSERT_EQ(ConvertFromFloat<T>(midpoint).bits, low % 2 == 0 ? low : high);
      ASSERT_EQ(ConvertFromFloat<T>(std::nextafter(midpoint, ConvertToFloat(T{low}))).bits, low);
      ASSERT_EQ(ConvertFromFloat<T>(std::nextafter(midpoint, ConvertToFloat(T{high}))).bits, high);
    }
  }
  EXPECT_TRUE(std::isnan(ConvertToFloat(ConvertFromFloat<T>(NAN))));
  EXPECT_TRUE(std::isnan(ConvertToFloat(ConvertFromFloat<T>(BitsToFloat(0x7fffffff)))));
}

TEST(Convert, F16RoundsToNearestEven) {
  CheckEveryValue<F16>(0x7bff);
  EXPECT_EQ(ConvertToFloat(F16{0x0001}), 0x1p-24F);
  EXPECT_EQ(ConvertToFloat(F16{0xc100}), -2.5F);
  EXPECT_EQ(ConvertToFloat(F16{0x7c00}), INFINITY);
  EXPECT_EQ(ConvertToFloat(ConvertFromFloat<F16>(1e9)), 65504);
}

TEST(Convert, Bf16RoundsToNearestEven) {
  CheckEveryValue<Bf16>(0x7f7f);
  EXPECT_EQ(ConvertToFloat(Bf16{0xc020}), -2.5F);
}

TEST(Convert, FinitenessIsCheckedAfterRounding) {
  EXPECT_TRUE(IsFiniteIn(DataType::kF16, 65519));
  EXPECT_FALSE(IsFiniteIn(DataType::kF16, -65520));
  EXPECT_TRUE(IsFiniteIn(DataType::kF32, 3.4e38F));
  EXPECT_FALSE(IsFiniteIn(DataType::kBf16, 3.4e38F));
  for (const DataType type : kFloatTypes) EXPECT_FALSE(IsFiniteIn(type, NAN));
}

TEST(Convert, MaxMagnitudeHandlesNegativeValuesAndNan) {
  for (const DataType type : kFloatTypes) {
    EXPECT_EQ(ComputeMaxMagnitude(Tensor::FromFloats(type, {1, 1, 3}, {1, -5, 2})), 5);
    EXPECT_TRUE(std::isnan(ComputeMaxMagnitude(Tensor::FromFloats(type, {1, 1, 3}, {1, -NAN, 2}))));
  }
}

TEST(Convert, ParseDataTypeAcceptsCommonSpellings) {
  for (const char* name : {"bf16", "BF16", "bfloat16"})
    EXPECT_EQ(ValueOrDie(ParseDataType(name)), DataType::kBf16);
  EXPECT_TRUE(FailsWith(ParseDataType("f8\n"), absl::StatusCode::kInvalidArgument, R"("f8\n")"));
}

}  // namespace
}  // namespace attnd::test
