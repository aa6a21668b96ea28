// Measures the two limits of the roofline model: memory bandwidth and peak arithmetic throughput.
#pragma once

#include <string>

#include "common/system_info.h"
#include "kernels/core/backend.h"

namespace attnd {

// Each measurement is the median of five runs on `thread_count` threads.
class CpuRoofline {
 public:
  static constexpr int64_t kBufferBytes = 512 << 20;  // Much larger than the CPU's caches.

  // `instruction_set` is a value of BackendInfo::kernels. `buffer` must hold kBufferBytes.
  CpuRoofline(std::string instruction_set, int thread_count, HostMemory buffer);

  // Returns the read bandwidth of the fastest of several access patterns.
  double MeasureBytesPerSecond() const;
  // Returns the throughput of the fastest multiply-add instruction for `kv_type`, with operands in
  // registers. Returns 0 for an instruction set other than AVX2 and AVX-512.
  double MeasureFlopsPerSecond(DataType kv_type) const;

 private:
  std::string instruction_set_;
  int thread_count_;
  HostMemory buffer_;
};

// Returns a GPU's bandwidth: the bytes read plus the bytes written per second by a copy within the
// backend's pool. The copy overwrites pages, so none may be in use.
absl::StatusOr<double> MeasureDeviceBytesPerSecond(Backend& backend);

}  // namespace attnd
