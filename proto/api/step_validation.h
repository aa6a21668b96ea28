// Validates steps and stateless calls. Both the client and the server run these checks.
#pragma once

#include "absl/status/statusor.h"
#include "proto/api/entry_error.h"
#include "proto/api/service.h"

namespace attnd {

// Checks a step's entries and input tensors against each other and against its layer, and returns
// the shape of its output. A client must call this before it splits a step into chunks.
absl::StatusOr<Shape> CheckStepShapes(const Step& step, const Layer& layer);

// Checks the stateless call's arguments, and returns an equivalent layer that has no window.
absl::StatusOr<LayerSpec> CheckAttentionShapes(const AttentionArgs& args);

// Returns the cache slots of an entry's tokens: those that the step appends, or for a step with Q
// alone, those that its queries correspond to. The step must be valid.
Range GetSlotRange(const Step& step, const StepEntry& entry, const Layer& layer);
// Returns whether the step increases the layer's length to the end of those slots.
bool AdvancesLayerLength(const Step& step, const StepEntry& entry, const Layer& layer);

// The length of one layer of a sequence, and the sequence's version.
struct SequencePosition {
  int64_t length = 0;
  uint64_t version = 0;
};

// Returns whether step.entries[entry_index] has the version of `actual`, and starts at its length.
// `allows_any_position` skips the second condition. Adds a WRONG_POSITION error if it returns
// false.
bool CheckEntryPosition(const Step& step, int64_t entry_index, SequencePosition actual,
                        bool allows_any_position, EntryErrorList& errors);

// Checks that `tensor` has a float type and the expected shape, and is in host memory.
absl::Status CheckTensor(const char* name, const TensorView& tensor, Shape expected_shape);

absl::Status CheckLayerIndex(int64_t layer_index, size_t layer_count);

}  // namespace attnd
