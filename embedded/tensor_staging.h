// Copies the tensors of a call that the engine cannot use in place. A transport does the same for a
// server, so both accept the same layouts and give the same results.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "common/range.h"
#include "kernels/core/tensor.h"
#include "proto/api/steps.h"

namespace attnd {

// The staging buffers of one call. It allocates nothing for aligned tensors with non-negative
// strides and an output that overlaps no input. The tensors must have valid shapes.
class TensorStaging {
 public:
  // Redirects `input` to a dense copy if it is unaligned or has a negative stride.
  void StageInput(BatchedTensorView& input);
  void StageInput(std::optional<TensorView>& input);
  // Redirects each part of `output` to a buffer if it has such a layout or overlaps an input, which
  // the kernels may still read after they have written some output. Call it after StageInput.
  void StageOutput(StepOutput& output);
  // Copies the staged results to the caller's output. Call it only after a successful call.
  void CopyOutput() const;

 private:
  struct OutputCopy {
    TensorView source;
    MutableTensorView destination;
  };

  void StageOutputTensor(MutableTensorView& output);

  absl::InlinedVector<Range, 5> input_addresses_;
  std::vector<Tensor> buffers_;
  std::vector<OutputCopy> output_copies_;
};

}  // namespace attnd
