// The error messages for K and V values that the cache cannot store.
#pragma once

#include "absl/strings/string_view.h"
#include "common/status.h"
#include "kernels/core/layer.h"

namespace attnd {

// Checks `max_magnitude`, the largest absolute value in the tensor `name`, before the tensor is
// stored as `cache_type`. Values must stay finite, because kernels give a masked key weight 0, and
// 0 × infinity is NaN. Values that are read as V are summed, so they have a lower limit.
inline absl::Status CheckKvMagnitude(absl::string_view name, float max_magnitude,
                                     DataType cache_type, bool is_read_as_v) {
  const MagnitudeCheck result = ClassifyMagnitude(cache_type, max_magnitude, is_read_as_v);
  if (result == MagnitudeCheck::kValid) return absl::OkStatus();
  if (result == MagnitudeCheck::kValueTooLarge) {
    return InvalidArgumentError("%s holds a value of magnitude %g; expected at most %g", name,
                                max_magnitude, kMaxValueMagnitude);
  }
  return InvalidArgumentError(
      "%s holds a value of magnitude %g; expected values that are finite in %s%s", name,
      max_magnitude, GetTypeName(cache_type),
      IsQuantized(cache_type) ? absl::StrCat(": at most ", kMaxQuantized) : "");
}

}  // namespace attnd
