// Encodes and decodes tensors, for the codecs of steps and of the stateless call.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "proto/codec/codec.h"

namespace attnd {

// Writes the type and shape of `values` to `tensor`, and adds it to call.inputs. Without
// `has_batch_axis`, the batch size must be 1, and the encoded shape has three dimensions.
void AddInput(const BatchedTensorView& values, bool has_batch_axis, v1::Tensor& tensor,
              int field_number, OutgoingCall& call);

// Requests the type of `output`, and the LSE if it has one.
template <class Request>
void EncodeOutputSpec(const StepOutput& output, Request& request, OutgoingCall& call) {
  request.set_out_type(static_cast<v1::DataType>(output.out.type));
  request.set_return_lse(output.lse != nullptr);
  call.output = output;
}

// Returns a view of the tensor's values, in its message or in `region`. `dimensions` names its
// three or four axes. Fails if the rank differs, or if the values do not fit the shape.
absl::StatusOr<BatchedTensorView> Decode(const v1::Tensor& tensor, const char* name,
                                         std::initializer_list<const char*> dimensions,
                                         ShmRegionView region);

// The output that a request asks for.
struct OutputSpec {
  v1::DataType type;
  bool has_lse;
  Shape shape;
  std::span<const int64_t> leading_axes;  // [tokens] for a step, or [batch, queries].

  // The default type and the leading axes are those of Q.
  template <class Request>
  static OutputSpec FromRequest(const Request& request, Shape shape) {
    const v1::Tensor& q = request.q();
    return {request.out_type() == v1::DATA_TYPE_UNSPECIFIED ? q.type() : request.out_type(),
            request.return_lse(), shape, std::span(q.shape().data(), q.shape_size() - 2)};
  }
};
absl::StatusOr<StepOutput> AllocateOutput(const OutputSpec& spec, v1::StepResponse& response,
                                          Payload& payload);

}  // namespace attnd
