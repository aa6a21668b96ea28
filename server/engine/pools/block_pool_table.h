// The table of live block pools, with their leases and their most recently used plans.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/engine/listing.h"
#include "server/engine/pools/block_pool.h"
#include "server/engine/pools/pool_plan.h"

namespace attnd {

// Owns every tenant's block pools. Looking up a pool by handle renews its lease. Only the
// scheduler's executor may use this class.
class BlockPoolTable {
 public:
  BlockPoolTable(OffloadManager& offload, const ModelTable& models, const LeaseClock& clock)
      : offload_(offload), models_(models), clock_(clock) {}

  absl::StatusOr<BlockPoolInfo> GetMaxBlockCount(const std::string& tenant,
                                                 const GetMaxBlockCountCall& call) const;
  absl::StatusOr<BlockPoolInfo> ReservePool(const std::string& tenant,
                                            const ReserveBlockPoolCall& call);
  // Fails if `tenant` has no such pool, or if the device has failed.
  absl::StatusOr<BlockPoolState*> FindPool(const std::string& tenant, const std::string& handle);
  // Validates and stores step.plan if it is set, and otherwise finds the plan with step.plan_id.
  absl::StatusOr<std::shared_ptr<PoolPlan>> GetPlan(BlockPoolState& pool, const PoolStep& step);

  // These two ignore an unknown handle. No job may be using a pool that is released.
  void RenewPool(const std::string& tenant, const std::string& handle);
  void ReleasePool(const std::string& tenant, const std::string& handle);
  // Releases the pools that have been unused for longer than `lease`.
  void ExpirePools(Clock::duration lease);

  // Returns the matching pools in ID order.
  std::vector<SequenceSummary> ListPools(const std::string& tenant,
                                         const SequenceFilter& filter) const;
  // Returns null if `tenant` has no pool with this ID.
  const BlockPoolState* FindPoolById(const std::string& tenant, const std::string& id) const;

  OffloadManager& offload() const { return offload_; }
  // The number of pools that lease expiry has released since construction.
  int64_t expired_pool_count() const { return expired_pool_count_; }

 private:
  struct StoredPlan {
    uint64_t id;
    std::shared_ptr<PoolPlan> plan;  // A job shares it while it runs.
    int64_t last_use;
  };
  struct Entry {
    std::unique_ptr<BlockPoolState> pool;
    std::vector<StoredPlan> plans;  // Declared last, because the plans refer to the pool.
  };
  using Entries = std::map<std::string, Entry>;

  // Returns entries_.end() if `tenant` has no such pool.
  Entries::iterator FindEntry(const std::string& tenant, const std::string& handle);
  Entries::iterator EraseEntry(Entries::iterator entry);
  absl::StatusOr<std::vector<PageId>> AllocateBlocks(int64_t block_count, int64_t block_bytes,
                                                     TenantQuota& quota);
  void ErasePlan(Entry& entry, std::vector<StoredPlan>::iterator stored);
  // Evicts plans until `entry` can take one more of `bytes`. Returns false if those of running jobs
  // leave too little room.
  bool EvictPlans(Entry& entry, int64_t bytes);

  OffloadManager& offload_;
  const ModelTable& models_;
  const LeaseClock& clock_;
  Entries entries_;  // The key is a handle.
  int64_t plan_bytes_ = 0;
  int64_t plan_use_count_ = 0;  // The logical clock for LRU eviction.
  int64_t expired_pool_count_ = 0;
};

}  // namespace attnd
