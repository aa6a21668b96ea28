#include "embedded/tensor_staging.h"

#include <algorithm>

#include "client/cpp/transport/tensor_layout.h"

namespace attnd {

void TensorStaging::StageInput(BatchedTensorView& input) {
  if (input.bytes() == 0) return;
  if (IsUsableInPlace(input)) return input_addresses_.push_back(GetAddressRange(input));
  const DataType type = input.first.type;
  const Shape row_shape = input.first.shape;
  const Shape shape{input.batch_size * row_shape.tokens, row_shape.heads, row_shape.dim};
  const MutableTensorView copy = buffers_.emplace_back(type, shape).mutable_view();
  for (int64_t row = 0; row < input.batch_size; ++row)
    CopyTensor(input.GetRow(row), copy.Tokens(row * row_shape.tokens, row_shape.tokens));
  input = BatchedTensorView::Dense(copy.data, type, input.batch_size, row_shape);
}

void TensorStaging::StageInput(std::optional<TensorView>& input) {
  if (!input) return;
  BatchedTensorView batch{*input};
  StageInput(batch);
  input = batch.first;
}

void TensorStaging::StageOutput(StepOutput& output) {
  StageOutputTensor(output.out);
  if (output.lse == nullptr) return;
  const Shape& shape = output.out.shape;
  auto lse = MutableTensorView::Dense(output.lse, DataType::kF32, {shape.tokens, 1, shape.heads});
  StageOutputTensor(lse);
  output.lse = reinterpret_cast<float*>(lse.data);
}

void TensorStaging::StageOutputTensor(MutableTensorView& output) {
  if (output.bytes() == 0) return;
  const Range addresses = GetAddressRange({output});
  const auto overlaps_output = [&](Range input) { return input.Intersect(addresses).size() > 0; };
  if (IsUsableInPlace({output}) && std::ranges::none_of(input_addresses_, overlaps_output)) return;
  const MutableTensorView buffer = buffers_.emplace_back(output.type, output.shape).mutable_view();
  output_copies_.push_back({buffer, output});
  output = buffer;
}

void TensorStaging::CopyOutput() const {
  for (const auto& [source, destination] : output_copies_) CopyTensor(source, destination);
}

}  // namespace attnd
