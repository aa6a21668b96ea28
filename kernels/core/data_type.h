// Names, parsing and validation for DataType.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/numerics/data_type_traits.h"

namespace attnd {

// Returns the short name, such as "bf16".
const char* GetTypeName(DataType type);

// Accepts short names ("bf16") and long names ("bfloat16"), ignoring case.
absl::StatusOr<DataType> ParseDataType(absl::string_view name);

// These return INVALID_ARGUMENT, naming `field`, unless `type` is in kFloatTypes or kCacheTypes
// respectively.
absl::Status CheckFloatType(absl::string_view field, DataType type);
absl::Status CheckCacheType(absl::string_view field, DataType type);

// Returns whether `value` is still finite after rounding to `type`. The quantised types accept
// magnitudes up to kMaxQuantized.
bool IsFiniteIn(DataType type, float value);

}  // namespace attnd
