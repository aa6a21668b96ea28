// The engine: the implementation of Service that owns a backend and its KV cache.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/mutex.h"
#include "proto/api/service.h"
#include "server/cache/page_pool.h"
#include "server/engine/listing.h"
#include "server/engine/pools/block_pool_table.h"
#include "server/engine/state/model_table.h"
#include "server/engine/state/pin_table.h"
#include "server/engine/state/sequence_table.h"
#include "server/offload/offload_manager.h"
#include "server/scheduler/scheduler.h"

namespace attnd {

struct EngineOptions {
  // A sequence, a pin holder or a block pool is released after it has been unused for this long.
  std::chrono::milliseconds lease = std::chrono::seconds(60);
  Scheduler::Options scheduler;
  // The time source for leases, which tests replace.
  std::function<Clock::time_point()> now = Clock::now;
  // Called when leases expire, with the number of sequences that were released.
  std::function<void(int64_t sequence_count)> on_expiry;
  // Called once for each new model, on the thread that created it.
  std::function<void(const std::string& tenant, const ModelSpec& spec)> on_model_created;
  // If set, this memory holds the whole cache, and the device holds the most recently used pages.
  HostMemory host_pool;
};

// The measurements of a successful step or stateless call, for metrics.
struct StepReport {
  StepTimes times;
  bool is_windowed = false;
  int64_t token_count = 0;
  ModelKey key;
  PrefixUsage prefix_usage;
};

// Serves models, sequences and steps on one backend, with no transport. It is thread-safe, and each
// call blocks until it completes. A call is validated on the calling thread, and then runs as a
// job. Only the scheduler's executor (see Scheduler) touches the cache and the sequences.
class Engine final : public Service {
 public:
  // Returns the memory for an output of the given shape. It is called only after shape validation.
  using OutputAllocator = absl::FunctionRef<absl::StatusOr<StepOutput>(Shape)>;

  Engine(std::unique_ptr<Backend> backend, EngineOptions options);

  // The functions of Service use the default CallContext: no deadline, and the tenant "".
  absl::StatusOr<ServerInfo> GetInfo() override ABSL_LOCKS_EXCLUDED(transfer_stats_mutex_);
  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) override {
    return Call(call, {});
  }
  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
    return Call(call, {});
  }
  absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall& call) override { return Call(call, {}); }
  absl::StatusOr<std::string> TransferKv(const KvTransferCall& call) override {
    return Call(call, {});
  }
  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& call) override {
    return Call(call, {});
  }
  StepsResult RunSteps(std::span<const Step> steps) override;
  absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override;

  // Transports call these, with the client's deadline and tenant in `context`.
  absl::StatusOr<std::vector<SequenceInfo>> Call(const SequenceCall& call,
                                                 const CallContext& context);
  absl::StatusOr<std::vector<ModelInfo>> Call(const ModelCall& call, const CallContext& context);
  absl::StatusOr<int64_t> Call(const PrefixCall& call, const CallContext& context);
  absl::StatusOr<std::string> Call(const KvTransferCall& call, const CallContext& context)
      ABSL_LOCKS_EXCLUDED(transfer_stats_mutex_);
  absl::StatusOr<BlockPoolInfo> Call(const BlockPoolCall& call, const CallContext& context);
  // These two ignore the request's `output`, and get one from `allocate_output`.
  absl::StatusOr<StepReport> RunStep(Step step, const CallContext& context,
                                     OutputAllocator allocate_output);
  absl::StatusOr<StepReport> RunAttention(AttentionArgs args, const CallContext& context,
                                          OutputAllocator allocate_output);

  // These two are for operators, and identify sequences, pins and pools by ID. See listing.h.
  absl::StatusOr<std::vector<SequenceSummary>> ListSequences(const SequenceFilter& filter,
                                                             const CallContext& context);
  absl::Status RemoveSequences(const std::vector<std::string>& ids, const CallContext& context);

  absl::StatusOr<EngineUsage> GetUsage();

  // Limits the tenant's future allocations. Pages that it already holds are not freed.
  void SetQuota(const std::string& tenant, int64_t limit_bytes);

  // Releases the sequences, pins and block pools whose leases have expired. A timer calls this
  // eight times per lease. At most a quarter of a lease counts between two calls, however long the
  // server paused.
  void ExpireLeases();

  const BackendInfo& backend_info() const { return backend_->info(); }
  int64_t queued_job_count() const { return scheduler_.queued_job_count(); }

 private:
  // Runs `function` as a job, so that it has exclusive access to the cache and the tables.
  template <class T>
  absl::StatusOr<T> RunOnExecutor(const CallContext& context,
                                  absl::FunctionRef<absl::StatusOr<T>()> function);

  EngineOptions options_;
  LeaseClock lease_clock_;
  const std::unique_ptr<Backend> backend_;
  Scheduler scheduler_;
  PagePool pool_;
  OffloadManager offload_;
  ModelTable models_;
  SequenceTable sequences_;
  PinTable pins_;
  BlockPoolTable block_pools_;
  Mutex transfer_stats_mutex_;
  Traffic export_stats_ ABSL_GUARDED_BY(transfer_stats_mutex_);
  Traffic import_stats_ ABSL_GUARDED_BY(transfer_stats_mutex_);
  std::jthread lease_timer_;  // Declared last, so that it stops before the others are destroyed.
};

}  // namespace attnd
