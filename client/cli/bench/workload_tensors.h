// Allocates and fills the input and output tensors of a workload's step.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "client/cli/bench/workload.h"

namespace attnd {

// A tensor that the workload's call does not take is empty.
struct WorkloadTensors {
  std::vector<std::shared_ptr<std::byte>> buffers;  // Owns the memory of the views below.
  MutableTensorView q, k, v, mask, out;

  int64_t bytes() const { return q.bytes() + k.bytes() + v.bytes() + mask.bytes() + out.bytes(); }
};

// Allocates the tensors through `client`, so they are in shared memory if it has any. Their values
// are copied from `source`, which must belong to the same workload, or are random if it is null.
absl::StatusOr<WorkloadTensors> MakeWorkloadTensors(const Client& client, const Workload& workload,
                                                    const LayerSpec& layer,
                                                    const WorkloadTensors* source = nullptr);

// Adds `bias` to channel 0 of every head of every key.
void AddKeyBias(const MutableTensorView& keys, int64_t bias);

}  // namespace attnd
