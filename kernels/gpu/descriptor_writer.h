// Writes a submission's input tensors and descriptors (descriptors.h) to its staging buffers.
#pragma once

#include <map>
#include <vector>

#include "kernels/core/backend.h"
#include "kernels/gpu/page_store.h"
#include "kernels/plan/planner.h"

namespace attnd::gpu {

// A bump allocator over a Buffer. After the buffer is full it only counts the requested bytes, so
// that the caller can retry with a large enough buffer.
class Arena {
 public:
  struct Allocation {
    descriptor::Address address;
    std::byte* mapped;  // Null if the buffer is full or is not mapped.
  };

  explicit Arena(const Buffer& buffer) : buffer_(buffer) {}

  // Allocations are aligned to 64 bytes.
  Allocation Allocate(int64_t bytes);
  int64_t used_bytes() const { return used_bytes_; }

 private:
  const Buffer& buffer_;
  int64_t used_bytes_ = 0;
};

// A result to copy from a download buffer to the caller's tensor after its submission completes.
struct Readback {
  const std::byte* source;
  MutableTensorView destination;
};

// Writes one submission. `layer_params` arguments hold the fields that depend only on the layer.
class DescriptorWriter {
 public:
  DescriptorWriter(const PageStore& pages, const Buffer& upload, const Buffer& download,
                   const Buffer& scratch)
      : upload(upload), download(download), scratch(scratch), pages_(pages) {}

  // The addresses of the StageParams of a plan's two stages.
  struct StageAddresses {
    descriptor::Address prefix = 0;  // Null if the plan has no prefix stage.
    descriptor::Address suffix = 0;
  };

  // Writes `batch` and its `plan`, which must have been made with `options`. Appends a Readback for
  // each output tensor to `readbacks`.
  StageAddresses WriteBatch(const descriptor::StageParams& layer_params, const Batch& batch,
                            const Plan& plan, const PlanOptions& options,
                            std::vector<Readback>& readbacks);
  // Writes `moves`, and returns the address of their StageParams.
  descriptor::Address WriteMoves(const descriptor::StageParams& layer_params,
                                 const TokenMoves& moves);

  Arena upload;
  Arena download;
  Arena scratch;

 private:
  // Uploads make_element(0), ..., make_element(count − 1), called in that order. Returns null if
  // `count` is 0.
  template <class Generator>
  descriptor::Address UploadArray(int64_t count, Generator make_element);
  descriptor::Address UploadTensor(const TensorView& tensor);
  // Uploads each transform only once, because forks share theirs and a step uses it both to append
  // and to attend. Returns null for the identity.
  descriptor::Address UploadKeyTransform(const descriptor::StageParams& params,
                                         KeyTransform transform);
  // Reserves download space for `destination`, and returns its device address.
  descriptor::Address AddReadback(const MutableTensorView& destination,
                                  std::vector<Readback>& readbacks);

  descriptor::Address GetBlockAddress(const descriptor::StageParams& params,
                                      const BatchEntry& entry, int64_t token_slot) const;
  descriptor::Address WriteAppends(const descriptor::StageParams& params, const Batch& batch);
  descriptor::Entry WriteEntry(const descriptor::StageParams& params, const LayerSpec& layer,
                               const BatchEntry& entry, std::vector<Readback>& readbacks);
  void WriteMask(const BatchEntry& entry, Range keys, descriptor::Entry& result);
  void WriteStage(const Stage& stage, int64_t tile_rows, descriptor::StageParams& params);

  const PageStore& pages_;
  std::map<const float*, descriptor::Address> key_transforms_;
};

// Returns the total number of tokens that the entries of `batch` append.
int64_t CountAppendedTokens(const Batch& batch);

}  // namespace attnd::gpu
