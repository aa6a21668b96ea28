// The interface between the engine and a compute backend (CPU, Vulkan or reference).
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/core/batch.h"
#include "kernels/core/cascade_options.h"

namespace attnd {

// A copy within the page pool.
struct PageCopy {
  PageAddress source = 0;
  PageAddress destination = 0;
  int64_t bytes = 0;
};

// A transfer of host.size() bytes between `host` and the page pool at `address`.
struct HostCopy {
  PageAddress address = 0;
  std::span<std::byte> host;
};

// Compacts one layer of a sequence, as after accepting a path of a speculation tree. The token in
// source_slots[i] is copied bit for bit to first_destination_slot + i. The source slots must
// increase, and none may precede its destination.
struct TokenMoves {
  const LayerSpec* layer = nullptr;
  BatchEntry entry;  // Only its block table is used: pages, first_page and layer_offset.
  int64_t first_destination_slot = 0;
  std::span<const int64_t> source_slots;
};

struct BackendOptions {
  int64_t pool_bytes = 0;
  int64_t max_host_bytes = INT64_MAX;  // The limit on pool_bytes if the pool is in host memory.
  int64_t page_tokens = 0;             // 0 lets the backend choose.
  int thread_count = 0;                // 0 uses every core that is available to the process.
  std::string device;   // A Vulkan device's index, or part of its name. Empty selects the best.
  std::string kernels;  // The kernel variant. Empty selects the fastest that the device supports.
  // If true, an output row depends, bit for bit, only on its query and its keys, and not on the
  // rest of the batch or on the thread count.
  bool batch_invariant = false;
  // Whether idle CPU workers spin briefly before they sleep. Turn it off if another thread pool,
  // such as PyTorch's, uses the same cores between batches.
  bool should_spin_when_idle = true;
  int forced_split_count = 0;  // For tests; see PlanOptions::forced_split_count.
  bool force_cascade = false;  // For tests; see CascadeOptions::is_forced.
};

struct BackendInfo {
  std::string name;
  std::string device;
  std::string kernels;
  int thread_count = 1;
  int64_t pool_bytes = 0;
  bool has_device_memory = false;    // Whether the pool is separate from host memory.
  int64_t extent_bytes = INT64_MAX;  // No page may cross an address that is a multiple of this.
  int64_t page_tokens = 0;
  // The cost (see plan/cost_model.h) that keeps the device busy for a few milliseconds.
  double micro_batch_cost = 0;
  CascadeOptions cascade_options;  // The options with which the backend finds shared prefixes.
};

// Cumulative execution time, measured by the device's own timestamps.
struct DeviceTimes {
  std::chrono::nanoseconds total{0};
  // Includes merging KV splits. Excludes appends and packing Q.
  std::chrono::nanoseconds attention{0};
};

// A device that owns a pool of KV cache pages and computes attention over them. The layout within
// a page is private to the backend.
class Backend {
 public:
  using Completion = std::function<void(absl::Status)>;

  virtual ~Backend() = default;

  // May be called from any thread.
  virtual const BackendInfo& info() const = 0;

  // The next four methods must be called from one thread at a time, and take effect in call order.
  // Memory that their arguments refer to must stay valid until `done` has run. `done` may run on
  // any thread, and may run before the method returns.

  // Returns nullopt if the duration of Submit is the device time, as on the CPU.
  virtual std::optional<DeviceTimes> device_times() const { return std::nullopt; }
  // Appends each entry's K and V to its pages, then computes attention for its Q.
  virtual void Submit(const Batch& batch, Completion done) = 0;
  virtual void MoveTokens(std::span<const TokenMoves> moves, Completion done) = 0;
  virtual void CopyPages(std::span<const PageCopy> copies, Completion done) = 0;

  // The remaining methods may be called from any thread at any time.

  // Returns DATA_LOSS once the device has failed. All later calls then fail in the same way.
  virtual absl::Status health() const { return absl::OkStatus(); }
  // Returns the bytes that one layer occupies in a page, which is a multiple of 64.
  virtual int64_t GetLayerPageBytes(const LayerSpec& layer) const = 0;
  // Does any slow setup, such as compiling shaders, that would otherwise delay the first batch.
  virtual absl::Status PrepareLayer(const LayerSpec& /*layer*/, bool /*has_bias*/) {
    return absl::OkStatus();
  }

  // These copy from and to the pool, in order, and block until they finish. No concurrent call may
  // write their sources or access their destinations.
  virtual absl::Status Download(std::span<const HostCopy> copies) = 0;
  virtual absl::Status Upload(std::span<const HostCopy> copies) = 0;

  // These convert the first `token_count` tokens of a page to and from the format of
  // kv_serialization.h. `page` is a host copy of one layer's part of the page, aligned to 64 bytes.
  // DeserializePage requires `page` to be zeroed.
  virtual void SerializePage(const LayerSpec& layer, std::byte* page, int64_t token_count,
                             std::byte* serialized) const = 0;
  virtual void DeserializePage(const LayerSpec& layer, const std::byte* serialized,
                               int64_t token_count, std::byte* page) const = 0;
};

// Calls `start`, which must pass its argument to a Backend method, and blocks until that completion
// has run. Returns the completion's status.
absl::Status CallAndWait(absl::FunctionRef<void(Backend::Completion)> start);

}  // namespace attnd
