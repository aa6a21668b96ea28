// A slow backend for debugging, which gathers each sequence from its pages and calls
// ComputeReferenceAttention.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/core/backend.h"

namespace attnd {

absl::StatusOr<std::unique_ptr<Backend>> MakeReferenceBackend(const BackendOptions& options);

}  // namespace attnd
