#include "benchmarks/roofline.h"

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "common/status.h"

namespace attnd {
namespace {

constexpr int kRunCount = 5;
constexpr int64_t kCacheLineSize = 64;
constexpr int64_t kPeakLoopIterations = 4'000'000;

// Runs work(thread_index) on all threads at once, kRunCount times, and returns the median seconds
// until the slowest thread finishes.
template <class Work>
double MeasureMedianSeconds(int thread_count, Work work) {
  std::vector<std::chrono::steady_clock::time_point> barrier_times;
  barrier_times.reserve(kRunCount + 1);
  std::barrier barrier(
      thread_count, [&]() noexcept { barrier_times.push_back(std::chrono::steady_clock::now()); });
  std::vector<std::jthread> workers;
  workers.reserve(thread_count);
  for (int thread_index = 0; thread_index < thread_count; ++thread_index) {
    workers.emplace_back([&, thread_index] {
      for (int run_index = 0; run_index < kRunCount; ++run_index) {
        barrier.arrive_and_wait();
        work(thread_index);
      }
      barrier.arrive_and_wait();
    });
  }
  workers.clear();  // Joins the threads.
  double seconds[kRunCount];
  for (int run_index = 0; run_index < kRunCount; ++run_index) {
    seconds[run_index] =
        std::chrono::duration<double>(barrier_times[run_index + 1] - barrier_times[run_index])
            .count();
  }
  std::ranges::sort(seconds);
  return seconds[kRunCount / 2];
}

// Loads 8 bytes of every cache line, interleaving `stream_count` sequential streams.
void ReadCacheLines(const std::byte* data, int64_t bytes, int stream_count) {
  const int64_t stream_bytes = bytes / stream_count / kCacheLineSize * kCacheLineSize;
  uint64_t sum = 0;
  for (int64_t offset = 0; offset < stream_bytes; offset += kCacheLineSize) {
    for (int stream_index = 0; stream_index < stream_count; ++stream_index) {
      sum += *reinterpret_cast<const uint64_t*>(data + stream_index * stream_bytes + offset);
    }
  }
  asm volatile("" : : "r"(sum));  // Keeps the compiler from removing the loads.
}

// The peak-FLOPS loops are in assembly, because a compiler that spilled one accumulator would
// silently halve the result. Fourteen independent dependency chains hide the latency of two FMA
// units.
#define ATTND_REPEAT_FOR_CHAINS(instruction) \
  ".irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" instruction "\n.endr\n"
constexpr int kChainCount = 14;

struct PeakLoop {
  void (*run)();
  int flops_per_instruction;
};

#ifdef __x86_64__
#define ATTND_PEAK_LOOP(clear_registers, instruction)                                             \
  [] {                                                                                            \
    int64_t iterations = kPeakLoopIterations;                                                     \
    asm volatile(clear_registers                                                                  \
                 "\n1:\n" ATTND_REPEAT_FOR_CHAINS(instruction) "dec %0\njnz 1b\n" clear_registers \
                 : "+r"(iterations)                                                               \
                 :                                                                                \
                 : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",  \
                   "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                 \
  }

// The kernels multiply quantized types as pairs of 16-bit values, at the same rate as bf16.
PeakLoop SelectPeakLoop(const std::string& instruction_set, DataType kv_type) {
  if (instruction_set == "avx512_bf16" && GetBitWidth(kv_type) <= 16 && kv_type != DataType::kF16) {
    return {ATTND_PEAK_LOOP("vzeroall", "vdpbf16ps %%zmm15, %%zmm14, %%zmm\\i"), 64};
  }
  if (instruction_set.starts_with("avx512")) {
    return {ATTND_PEAK_LOOP("vzeroall", "vfmadd231ps %%zmm15, %%zmm14, %%zmm\\i"), 32};
  }
  if (instruction_set == "avx2")
    return {ATTND_PEAK_LOOP("vzeroall", "vfmadd231ps %%ymm15, %%ymm14, %%ymm\\i"), 16};
  return {nullptr, 0};
}
#else
PeakLoop SelectPeakLoop(const std::string&, DataType) { return {nullptr, 0}; }
#endif

}  // namespace

CpuRoofline::CpuRoofline(std::string instruction_set, int thread_count, HostMemory buffer)
    : instruction_set_(std::move(instruction_set)),
      thread_count_(thread_count),
      buffer_(std::move(buffer)) {
  std::memset(buffer_.get(), 1, kBufferBytes);
}

double CpuRoofline::MeasureBytesPerSecond() const {
  const int64_t bytes_per_thread = kBufferBytes / thread_count_ / kCacheLineSize * kCacheLineSize;
  double max_bandwidth = 0;
  for (const int stream_count : {1, 2, 4}) {
    const double seconds = MeasureMedianSeconds(thread_count_, [&](int thread_index) {
      ReadCacheLines(buffer_.get() + thread_index * bytes_per_thread, bytes_per_thread,
                     stream_count);
    });
    max_bandwidth =
        std::max(max_bandwidth, static_cast<double>(bytes_per_thread * thread_count_) / seconds);
  }
  return max_bandwidth;
}

double CpuRoofline::MeasureFlopsPerSecond(DataType kv_type) const {
  const PeakLoop loop = SelectPeakLoop(instruction_set_, kv_type);
  if (loop.run == nullptr) return 0;
  const double seconds = MeasureMedianSeconds(thread_count_, [&](int) { loop.run(); });
  return static_cast<double>(kPeakLoopIterations * kChainCount * loop.flops_per_instruction *
                             thread_count_) /
         seconds;
}

absl::StatusOr<double> MeasureDeviceBytesPerSecond(Backend& backend) {
  const int64_t bytes = Min(CpuRoofline::kBufferBytes,
                            Min(backend.info().pool_bytes, backend.info().extent_bytes) / 2);
  const PageCopy copy{0, bytes, bytes};
  double max_bandwidth = 0;
  for (int run_index = 0; run_index < kRunCount; ++run_index) {
    const DeviceTimes before = backend.device_times().value_or(DeviceTimes());
    ATTND_RETURN_IF_ERROR(
        CallAndWait([&](auto done) { backend.CopyPages({&copy, 1}, std::move(done)); }));
    const std::chrono::duration<double> copy_time =
        backend.device_times().value_or(before).total - before.total;
    max_bandwidth = std::max(max_bandwidth, static_cast<double>(2 * bytes) / copy_time.count());
  }
  return max_bandwidth;
}

}  // namespace attnd
