#include "client/cpp/transport/shm_region.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "client/cpp/transport/tensor_layout.h"

namespace attnd {
namespace {

int64_t AlignBlockSize(int64_t bytes) { return RoundUp(bytes, 64); }

}  // namespace

ShmRegion::ShmRegion(HostMemory memory)
    : memory_(std::move(memory)), creator_pid_(getpid()), allocator_(size()) {}

ShmRegion::Block ShmRegion::Allocate(int64_t bytes) {
  bytes = AlignBlockSize(Max(bytes, 1));
  MutexLock lock(mutex_);
  const std::optional<int64_t> offset = allocator_.FindBestFit(bytes);
  if (!offset) return nullptr;
  allocator_.Allocate(*offset, bytes);
  lock.Unlock();
  auto free_block = [region = shared_from_this(), bytes](const std::byte* block) {
    // In a forked child, the mutex may be held by a thread that no longer exists.
    if (getpid() != region->creator_pid_) return;
    const MutexLock free_lock(region->mutex_);
    region->allocator_.Free(block - region->memory_.get(), bytes);
  };
  return {memory_.get() + *offset, std::move(free_block)};
}

bool ShmRegion::ContainsTensor(const BatchedTensorView& tensor) const {
  const int64_t region_address = ToAddress(memory_.get());
  const Range addresses = GetAddressRange(tensor);
  return tensor.bytes() > 0 && tensor.bytes() <= size() && IsUsableInPlace(tensor) &&
         addresses.Intersect({region_address, region_address + size()}) == addresses;
}

int64_t ShmRegion::GetStagingBytes(const OutgoingCall& call) const {
  int64_t bytes = AlignBlockSize(call.output.lse_bytes()) + AlignBlockSize(call.output.out.bytes());
  for (const OutgoingCall::Input& input : call.inputs) {
    if (input.must_be_copied || !ContainsTensor(input.values))
      bytes += AlignBlockSize(input.values.bytes());
  }
  return bytes;
}

void ShmRegion::EncodeLocation(const BatchedTensorView& tensor, v1::Place& location,
                               v1::StreamRequest& request) const {
  const TensorView& first_row = tensor.first;
  location.set_offset(first_row.data - memory_.get());
  request.set_region_reach(
      std::max({request.region_reach(), location.offset() + GetAddressRange(tensor).size(),
                tensor.bytes()}));
  // An axis of size 1 can have an arbitrary stride, so that stride is not sent.
  if (tensor.batch_size > 1) location.set_row_stride(tensor.batch_stride);
  if (first_row.shape.tokens > 1) location.set_token_stride(first_row.token_stride);
  if (first_row.shape.heads > 1) location.set_head_stride(first_row.head_stride);
}

StepOutput ShmRegion::StageTensors(OutgoingCall& call, std::byte* staging) const {
  const auto allocate_staging = [&](int64_t bytes) {
    return std::exchange(staging, staging + AlignBlockSize(bytes));
  };
  call.request.set_region_reach(0);
  for (const auto& [tensor, message, field_number, must_be_copied] : call.inputs) {
    if (!must_be_copied && ContainsTensor(tensor)) {
      EncodeLocation(tensor, *message->mutable_place(), call.request);
    } else if (tensor.bytes() > 0) {
      std::byte* const copy = allocate_staging(tensor.bytes());
      PackTensor(tensor, copy);
      EncodeLocation(
          BatchedTensorView::Dense(copy, tensor.first.type, tensor.batch_size, tensor.first.shape),
          *message->mutable_place(), call.request);
    }
  }
  StepOutput output = call.output;
  MutableTensorView& out = output.out;
  if (out.shape.dim == 0) return output;
  out = MutableTensorView::Dense(allocate_staging(out.bytes()), out.type, out.shape);
  EncodeLocation({out}, *call.request.mutable_out_place(), call.request);
  if (output.lse != nullptr) {
    std::byte* const lse = allocate_staging(output.lse_bytes());
    EncodeLocation(BatchedTensorView::Dense(lse, DataType::kF32, 1,
                                            {1, 1, out.shape.tokens * out.shape.heads}),
                   *call.request.mutable_lse_place(), call.request);
    output.lse = reinterpret_cast<float*>(lse);
  }
  return output;
}

}  // namespace attnd
