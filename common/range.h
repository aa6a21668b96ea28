// Integer helpers and half-open ranges.
#pragma once

#include <cstdint>

// Marks functions that the per-instruction-set objects also use. If one had an out-of-line copy,
// the linker could keep the AVX-512 copy for all callers, and that would crash other processors.
#define ATTND_INLINE [[gnu::always_inline]] inline

namespace attnd {

// These replace std::min and std::max, which can have out-of-line copies; see ATTND_INLINE.
ATTND_INLINE constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
ATTND_INLINE constexpr int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }

ATTND_INLINE constexpr int64_t CeilDiv(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit;
}
ATTND_INLINE constexpr int64_t RoundUp(int64_t value, int64_t unit) {
  return CeilDiv(value, unit) * unit;
}

// The half-open range [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  ATTND_INLINE int64_t size() const { return end - begin; }
  // Returns the intersection. If the ranges are disjoint, it is an empty range inside `other`.
  ATTND_INLINE Range Intersect(Range other) const {
    const int64_t first = Min(other.end, Max(begin, other.begin));
    return {first, Max(first, Min(end, other.end))};
  }
  // Returns the shortest range that contains both. An empty range is ignored.
  ATTND_INLINE Range BoundingRange(Range other) const {
    if (size() <= 0 || other.size() <= 0) return size() > 0 ? *this : other;
    return {Min(begin, other.begin), Max(end, other.end)};
  }
  bool operator==(const Range&) const = default;
};

}  // namespace attnd
