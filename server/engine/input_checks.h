// Checks and memory estimates for a request, which run on the caller's thread before it is queued.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "proto/api/service.h"

namespace attnd {

// Validates the fields and tensor shapes of `step` against `model`, and returns the output's shape.
absl::StatusOr<Shape> CheckStepFields(const Step& step, const ModelSpec& model);

// Fails with an error for each entry whose K or V cannot be stored in the cache types of `layer`.
// `step` must have passed CheckStepFields, and any `k_rope` must have been joined to `k`.
absl::Status CheckStepKvValues(const Step& step, const LayerSpec& layer);

// Each overload estimates the memory that the engine will allocate for a request, apart from its
// output. A step or a stateless call must have valid shapes.
int64_t EstimateWorkingBytes(const Step& step);
int64_t EstimateWorkingBytes(const AttentionArgs& args);
int64_t EstimateWorkingBytes(const ModelCall& call);

}  // namespace attnd
