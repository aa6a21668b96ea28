#include "kernels/core/data_type.h"

#include <cmath>
#include <utility>

#include "absl/strings/match.h"
#include "common/status.h"
#include "kernels/numerics/convert.h"

namespace attnd {
namespace {

constexpr char kCacheTypeNames[] = "f32, f16, bf16, int8, fp8 or int4";

constexpr struct {
  DataType type;
  const char* short_name;
  const char* long_name;
} kTypeNames[] = {{DataType::kF32, "f32", "float32"},       {DataType::kF16, "f16", "float16"},
                  {DataType::kBf16, "bf16", "bfloat16"},    {DataType::kInt8, "int8", "int8"},
                  {DataType::kFp8, "fp8", "float8_e4m3fn"}, {DataType::kInt4, "int4", "int4"},
                  {DataType::kBool, "bool", "bool"}};

// PyTorch and vLLM also use these names.
constexpr std::pair<const char*, DataType> kTypeAliases[] = {
    {"fp32", DataType::kF32}, {"float", DataType::kF32},  {"fp16", DataType::kF16},
    {"half", DataType::kF16}, {"float8", DataType::kFp8}, {"fp8_e4m3", DataType::kFp8}};

}  // namespace

const char* GetTypeName(DataType type) {
  for (const auto& names : kTypeNames) {
    if (names.type == type) return names.short_name;
  }
  return "unknown";
}

absl::StatusOr<DataType> ParseDataType(absl::string_view name) {
  for (const auto& [type, short_name, long_name] : kTypeNames) {
    if (absl::EqualsIgnoreCase(name, short_name) || absl::EqualsIgnoreCase(name, long_name))
      return type;
  }
  for (const auto& [alias, type] : kTypeAliases) {
    if (absl::EqualsIgnoreCase(name, alias)) return type;
  }
  return InvalidArgumentError(
      "type is %s; expected f32, f16 or bf16, or for a cache int8, fp8 or int4",
      EscapeForMessage(name));
}

absl::Status CheckFloatType(absl::string_view field, DataType type) {
  if (IsFloat(type)) return absl::OkStatus();
  return InvalidArgumentError("%s is %s; expected f32, f16 or bf16", field, GetTypeName(type));
}

absl::Status CheckCacheType(absl::string_view field, DataType type) {
  if (IsFloat(type) || IsQuantized(type)) return absl::OkStatus();
  return InvalidArgumentError("%s is %s; expected %s", field, GetTypeName(type), kCacheTypeNames);
}

bool IsFiniteIn(DataType type, float value) {
  if (IsQuantized(type)) return std::abs(value) <= kMaxQuantized;
  // ConvertFromFloat<F16> saturates, so compare with the threshold at which IEEE rounding
  // overflows: halfway between 65504 and 2^16.
  if (type == DataType::kF16) return std::abs(value) < 65520.0F;
  return std::isfinite(type == DataType::kBf16 ? ConvertToFloat(ConvertFromFloat<Bf16>(value))
                                               : value);
}

}  // namespace attnd
