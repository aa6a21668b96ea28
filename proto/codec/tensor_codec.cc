#include "proto/codec/tensor_codec.h"

#include <bit>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace attnd {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used without a byte swap");

void EncodeTypeAndShape(DataType type, std::span<const int64_t> outer,
                        std::initializer_list<int64_t> inner, v1::Tensor& message) {
  message.set_type(static_cast<v1::DataType>(type));
  message.mutable_shape()->Reserve(4);
  message.mutable_shape()->Add(outer.begin(), outer.end());
  message.mutable_shape()->Add(inner.begin(), inner.end());
}

// Validates the tensor's shape, and returns the size of its values in bytes.
absl::StatusOr<int64_t> CheckSizes(const v1::Tensor& tensor, const char* name, DataType type) {
  // A size of 0 counts as 1, so that no product of a subset of the sizes can overflow.
  int64_t bytes = GetElementSize(type);
  bool is_empty = false;
  for (int axis = 0; axis < tensor.shape_size(); ++axis) {
    const int64_t size = tensor.shape(axis);
    const int64_t max_size = Min(kMaxSequenceTokens, (int64_t{1} << 56) / bytes);
    if (size < 0 || size > max_size) {
      return InvalidArgumentError("%s.shape[%d] is %d; expected 0 to %d", name, axis, size,
                                  max_size);
    }
    bytes *= Max(size, 1);
    is_empty |= size == 0;
  }
  return is_empty ? 0 : bytes;
}

// Returns a view of the first batch entry of the tensor at `location`. Fails unless every value of
// the tensor is within `region`.
absl::StatusOr<MutableTensorView> LocateTensor(const v1::Place& location, const char* name,
                                               DataType type, int64_t batch_size, Shape shape,
                                               ShmRegionView region) {
  if (region.empty())
    return InvalidArgumentError("%s.place is set; it is valid only on a shared-memory connection",
                                name);
  const int64_t capacity = std::ssize(region) / GetElementSize(type);
  // The element count is bounded too, since strides of 0 could describe unbounded work.
  bool fits = location.offset() >= 0 && location.offset() % GetElementSize(type) == 0 &&
              batch_size * shape.size() <= capacity;
  __int128_t end = location.offset() / GetElementSize(type);
  end += shape.dim;
  for (const auto& [size, stride] : {std::pair(batch_size, location.row_stride()),
                                     std::pair(shape.tokens, location.token_stride()),
                                     std::pair(shape.heads, location.head_stride())}) {
    fits = fits && stride >= 0 && stride <= capacity;
    end += static_cast<__int128_t>(Max(0, size - 1)) * stride;
  }
  if (!fits || end > capacity) {
    return InvalidArgumentError(
        "%s, of %d × %s, has offset %d and strides [%d, %d, %d]; expected it aligned and within "
        "the region's %d bytes",
        name, batch_size, shape.ToString(), location.offset(), location.row_stride(),
        location.token_stride(), location.head_stride(), region.size());
  }
  return MutableTensorView{region.data() + location.offset(), type, shape, location.token_stride(),
                           location.head_stride()};
}

absl::StatusOr<StepOutput> LocateOutput(const OutputSpec& spec, DataType type,
                                        const Payload& payload) {
  if (payload.out_place == nullptr) return InvalidArgumentError("out_place is missing");
  if (spec.has_lse != (payload.lse_place != nullptr))
    return InvalidArgumentError("expected lse_place if and only if return_lse is set");
  StepOutput output;
  ATTND_ASSIGN_OR_RETURN(
      output.out, LocateTensor(*payload.out_place, "out", type, 1, spec.shape, payload.region));
  if (!spec.has_lse) return output;
  ATTND_ASSIGN_OR_RETURN(
      const MutableTensorView lse,
      LocateTensor(*payload.lse_place, "lse", DataType::kF32, 1,
                   {1, 1, spec.shape.tokens * spec.shape.heads}, payload.region));
  output.lse = reinterpret_cast<float*>(lse.data);
  return output;
}

}  // namespace

void AddInput(const BatchedTensorView& values, bool has_batch_axis, v1::Tensor& tensor,
              int field_number, OutgoingCall& call) {
  const auto [tokens, heads, dim] = values.first.shape;
  EncodeTypeAndShape(values.first.type, {&values.batch_size, has_batch_axis ? 1U : 0U},
                     {tokens, heads, dim}, tensor);
  call.inputs.push_back({values, &tensor, field_number});
}

void PackTensor(const BatchedTensorView& values, std::byte* destination) {
  const TensorView& first = values.first;
  for (int64_t row = 0; row < values.batch_size; ++row, destination += first.bytes()) {
    CopyTensor(values.GetRow(row), MutableTensorView::Dense(destination, first.type, first.shape));
  }
}

absl::StatusOr<BatchedTensorView> Decode(const v1::Tensor& tensor, const char* name,
                                         std::initializer_list<const char*> dimensions,
                                         ShmRegionView region) {
  const std::string type_field = std::string(name) + ".type";
  ATTND_ASSIGN_OR_RETURN(const DataType type, Decode(tensor.type(), type_field));
  if (IsQuantized(type)) return CheckFloatType(type_field, type);
  const int rank = tensor.shape_size();
  if (rank != std::ssize(dimensions)) {
    return InvalidArgumentError("%s.shape has %d dimensions; expected [%s]", name, rank,
                                absl::StrJoin(dimensions, ", "));
  }
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, CheckSizes(tensor, name, type));
  const int64_t batch_size = rank == 4 ? tensor.shape(0) : 1;
  const Shape shape{tensor.shape(rank - 3), tensor.shape(rank - 2), tensor.shape(rank - 1)};
  if (tensor.has_place()) {
    if (!tensor.data().empty())
      return InvalidArgumentError("%s has both data and a place; expected one", name);
    ATTND_ASSIGN_OR_RETURN(const TensorView first,
                           LocateTensor(tensor.place(), name, type, batch_size, shape, region));
    return BatchedTensorView{first, batch_size, tensor.place().row_stride()};
  }
  if (std::ssize(tensor.data()) == bytes)
    return BatchedTensorView::Dense(tensor.data().data(), type, batch_size, shape);
  return InvalidArgumentError("%s.data has %d bytes; expected %d for [%s] of %s", name,
                              tensor.data().size(), bytes, absl::StrJoin(tensor.shape(), ", "),
                              GetTypeName(type));
}

absl::StatusOr<StepOutput> AllocateOutput(const OutputSpec& spec, v1::StepResponse& response,
                                          Payload& payload) {
  ATTND_ASSIGN_OR_RETURN(const DataType type, Decode(spec.type, "out_type"));
  ATTND_RETURN_IF_ERROR(CheckFloatType("out_type", type));
  const Shape shape = spec.shape;
  const int64_t out_bytes = shape.size() * GetElementSize(type);
  const int64_t lse_bytes = spec.has_lse ? shape.tokens * shape.heads * 4 : 0;
  if (out_bytes + lse_bytes > kMaxMessageBytes) {
    return InvalidArgumentError(
        "the output would have %d bytes; expected at most %d, so send fewer tokens at once",
        out_bytes + lse_bytes, kMaxMessageBytes);
  }
  if (!payload.region.empty() || payload.out_place != nullptr || payload.lse_place != nullptr) {
    return LocateOutput(spec, type, payload);
  }
  EncodeTypeAndShape(type, spec.leading_axes, {shape.heads, shape.dim}, *response.mutable_out());
  // The buffer need not be zeroed: a successful step writes all of it, and a failed one sends none.
  payload.out = std::make_unique_for_overwrite<std::byte[]>(out_bytes);
  payload.out_bytes = out_bytes;
  StepOutput output{MutableTensorView::Dense(payload.out.get(), type, shape)};
  if (spec.has_lse) {
    v1::Tensor& lse = *response.mutable_lse();
    EncodeTypeAndShape(DataType::kF32, spec.leading_axes, {shape.heads}, lse);
    lse.mutable_data()->resize(lse_bytes);
    output.lse = reinterpret_cast<float*>(lse.mutable_data()->data());
  }
  return output;
}

}  // namespace attnd
