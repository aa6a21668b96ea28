// Software prefetching of KV tiles, which overlaps memory reads with the GEMMs.
#pragma once

#include "kernels/cpu/isa/page_layout.h"
#include "kernels/cpu/isa/simd.h"
#include "kernels/cpu/kernel.h"

namespace attnd::cpu::ATTND_ISA {

ATTND_INLINE void PrefetchBytes(const std::byte* first, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(first + offset);
}

// Prefetches a rectangle of `matrix`.
template <class Layout>
ATTND_INLINE void PrefetchElements(const MatrixLayout& matrix, std::byte* kv_tile,
                                   Range reduction_range, Range columns) {
  asm volatile("");  // Otherwise GCC removes calls to a function that only prefetches.
  for (int64_t column = columns.begin, count = 0; column < columns.end; column += count) {
    count = Min(columns.end - column, matrix.CountColumnsToBlockEnd(column));
    const auto* elements = matrix.GetElement<Layout>(kv_tile, reduction_range.begin, column);
    for (int64_t reduction_index = reduction_range.begin; reduction_index < reduction_range.end;
         reduction_index += Layout::kValuesPerElement) {
      PrefetchBytes(reinterpret_cast<const std::byte*>(elements), count * sizeof(*elements));
      elements += matrix.GetBlockWidth(column);
    }
  }
}

// A cursor that moves through a list of KV tiles ahead of the attention loop. Every iteration of a
// GEMM microkernel advances it, which issues memory reads at a steady rate while the core computes.
class Prefetcher {
 public:
  // The addresses that one microkernel call prefetches: `first`, advancing by `stride` bytes at
  // each iteration.
  struct AddressRun {
    const std::byte* first;
    int64_t stride;
  };

  // Each KV tile is read `reader_count` times. Each read prefetches 1 / reader_count as many bytes
  // as it consumes.
  ATTND_INLINE Prefetcher(int64_t kv_tile_bytes, int64_t reader_count)
      : kv_tile_bytes_(kv_tile_bytes),
        fraction_per_reader_(CeilDiv(kFixedPointOne, reader_count)) {}

  // Places the cursor `distance_bytes` into a list of `count` KV tiles, where count ≥ 1.
  ATTND_INLINE void SetPrefetchTargets(const std::byte* const* kv_tiles, int64_t count,
                                       int64_t distance_bytes) {
    kv_tile_ = kv_tiles;
    last_kv_tile_ = kv_tiles + count - 1;
    offset_ = distance_bytes;
  }

  // Advances the cursor for kBytes that are read outside a microkernel, such as scales.
  template <int64_t kBytes>
  ATTND_INLINE void PrefetchNext() {
    PrefetchBytes(Advance(1, kBytes).first, kBytes);
  }

  // Postpones prefetching `bytes`. PrefetchDeferred issues them in small steps, from code that
  // reads no pages, and returns false when less than one step remains.
  ATTND_INLINE void Defer(int64_t bytes) { deferred_bytes_ += bytes; }
  ATTND_INLINE bool PrefetchDeferred() {
    constexpr int64_t kBytes = 128;
    if (deferred_bytes_ < kBytes) return false;
    deferred_bytes_ -= kBytes;
    PrefetchNext<kBytes>();
    return true;
  }

  // Advances the cursor for `iteration_count` iterations that each read `iteration_bytes`. Past the
  // last KV tile, it returns a stride of 0.
  ATTND_INLINE AddressRun Advance(int64_t iteration_count, int64_t iteration_bytes) {
    while (__builtin_expect(offset_ >= kv_tile_bytes_, 0)) {
      if (kv_tile_ == last_kv_tile_) return {*kv_tile_, 0};
      offset_ -= kv_tile_bytes_;
      ++kv_tile_;
    }
    const AddressRun run{
        *kv_tile_ + offset_,
        (iteration_bytes * fraction_per_reader_ + kFixedPointOne - 1) >> kFixedPointBits};
    offset_ += iteration_count * run.stride;
    return run;
  }

 private:
  // The fixed-point format of `fraction_per_reader_`.
  static constexpr int kFixedPointBits = 8;
  static constexpr int64_t kFixedPointOne = 1 << kFixedPointBits;

  int64_t kv_tile_bytes_;
  int64_t fraction_per_reader_;
  const std::byte* const* kv_tile_ = nullptr;
  const std::byte* const* last_kv_tile_ = nullptr;
  int64_t offset_ = 0;
  int64_t deferred_bytes_ = 0;
};

}  // namespace attnd::cpu::ATTND_ISA
