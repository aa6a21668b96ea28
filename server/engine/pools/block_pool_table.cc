#include "server/engine/pools/block_pool_table.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/status.h"
#include "common/tenant_limit.h"
#include "server/engine/state/page_allocation.h"

namespace attnd {
namespace {

constexpr TenantLimit kBlockPoolLimit{"block pools", kMaxBlockPools};
// A pool keeps two plans for each group, so that forward passes can overlap, and at least this
// many.
constexpr int64_t kMinStoredPlans = 8;
// This covers all pools. Evicting a plan only makes its client send it again.
constexpr int64_t kMaxStoredPlanBytes = 256 << 20;
// Each pool may exceed that limit by one plan of this size, which has about 37,000 pages, so that
// another client's huge plans cannot stop ordinary steps.
constexpr int64_t kAlwaysAdmittedPlanBytes = 1 << 20;

BlockPoolInfo DescribePool(const BlockPoolState& pool) {
  return {pool.handle, pool.block_count(), pool.layout.block_bytes};
}

bool HaveSameGroups(const PoolLayout& a, const PoolLayout& b) {
  return std::ranges::equal(a.groups, b.groups, [](const auto& left, const auto& right) {
    return left.block_tokens == right.block_tokens && left.layers == right.layers;
  });
}

}  // namespace

absl::StatusOr<BlockPoolInfo> BlockPoolTable::GetMaxBlockCount(
    const std::string& tenant, const GetMaxBlockCountCall& call) const {
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<ModelState> model,
                         models_.FindModel(tenant, call.layout.model));
  ATTND_ASSIGN_OR_RETURN(const PoolLayout layout,
                         PoolLayout::Resolve(call.layout, *model, offload_.backend()));
  const int64_t bytes = layout.block_bytes;
  const PagePool& pages = offload_.pool();
  const TenantQuota& quota = *model->layout.quota;
  return BlockPoolInfo{
      .block_count =
          std::min({pages.CountAllocatablePages(bytes), pages.device().GetMaxPageCount(bytes),
                    Max(0, quota.limit_bytes - quota.used_bytes) / bytes, kMaxPoolBlocks}),
      .block_bytes = bytes};
}

absl::StatusOr<BlockPoolInfo> BlockPoolTable::ReservePool(const std::string& tenant,
                                                          const ReserveBlockPoolCall& call) {
  if (!call.request_id.empty()) {
    ATTND_RETURN_IF_ERROR(CheckRange("request_id's length", std::ssize(call.request_id),
                                     kMinSecretRequestIdBytes, kMaxRequestIdBytes));
  }
  ATTND_RETURN_IF_ERROR(CheckRange("block_count", call.block_count, 1, kMaxPoolBlocks));
  ATTND_RETURN_IF_ERROR(offload_.backend().health());
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<ModelState> model,
                         models_.FindModel(tenant, call.layout.model));
  ATTND_ASSIGN_OR_RETURN(PoolLayout layout,
                         PoolLayout::Resolve(call.layout, *model, offload_.backend()));

  int64_t tenant_pool_count = 0;
  for (const Entry& entry : entries_ | std::views::values) {
    const BlockPoolState& pool = *entry.pool;
    if (pool.model->tenant != tenant) continue;
    ++tenant_pool_count;
    if (call.request_id.empty() || pool.request_id != call.request_id) continue;
    if (pool.model != model || pool.block_count() != call.block_count ||
        !HaveSameGroups(pool.layout, layout)) {
      return InvalidArgumentError(
          "request_id has reserved a block pool with another layout or block_count; expected a "
          "new id");
    }
    RenewPool(tenant, pool.handle);
    return DescribePool(pool);
  }
  if (const auto excess =
          kBlockPoolLimit.DescribeExcess(tenant, {tenant_pool_count, std::ssize(entries_)}, 1)) {
    return EntryErrorList::FailAllEntries(1, Reason::kQuota, *excess);
  }

  ATTND_ASSIGN_OR_RETURN(
      std::vector<PageId> blocks,
      AllocateBlocks(call.block_count, layout.block_bytes, *model->layout.quota));
  auto pool =
      std::make_unique<BlockPoolState>(model, std::move(layout), std::move(blocks), offload_);
  // The allocation may have relocated other pages.
  ATTND_RETURN_IF_ERROR(offload_.CopyPages({}));
  pool->request_id = call.request_id;
  pool->last_used_time = clock_.Now();
  BlockPoolInfo info = DescribePool(*pool);
  entries_[info.handle].pool = std::move(pool);
  return info;
}

absl::StatusOr<std::vector<PageId>> BlockPoolTable::AllocateBlocks(int64_t block_count,
                                                                   int64_t block_bytes,
                                                                   TenantQuota& quota) {
  PagePool& pages = offload_.pool();
  const DeviceMemory& device = pages.device();
  // With a host tier, the pool may exceed the device, but each block must fit there.
  int64_t max_count = device.GetMaxPageCount(block_bytes);
  if (max_count > 0 && pages.capacity() > device.bytes) max_count = pages.capacity() / block_bytes;
  if (block_count > max_count) {
    return EntryErrorList::FailAllEntries(
        1, Reason::kCanNeverFit,
        absl::StrFormat("%d blocks of %d bytes can never fit: the empty cache holds %d",
                        block_count, block_bytes, max_count));
  }
  auto [error, blocks] = pages.ReleaseAndAllocate({}, std::vector(block_count, block_bytes), quota);
  if (error == PagePool::AllocationError::kOverQuota)
    return EntryErrorList::FailAllEntries(1, Reason::kQuota, FormatOverQuotaMessage(quota));
  if (error == PagePool::AllocationError::kNone) return std::move(blocks);
  return EntryErrorList::FailAllEntries(
      1, Reason::kCacheFull,
      absl::StrFormat("the cache is full: cannot reserve %d blocks of %d bytes; %d fit now",
                      block_count, block_bytes, pages.CountAllocatablePages(block_bytes)));
}

BlockPoolTable::Entries::iterator BlockPoolTable::FindEntry(const std::string& tenant,
                                                            const std::string& handle) {
  const auto found = entries_.find(handle);
  if (found == entries_.end() || found->second.pool->model->tenant != tenant) return entries_.end();
  found->second.pool->last_used_time = clock_.Now();
  return found;
}

absl::StatusOr<BlockPoolState*> BlockPoolTable::FindPool(const std::string& tenant,
                                                         const std::string& handle) {
  ATTND_RETURN_IF_ERROR(offload_.backend().health());
  const auto found = FindEntry(tenant, handle);
  if (found != entries_.end()) return found->second.pool.get();
  return EntryErrorList::FailAllEntries(
      1, Reason::kUnknownHandle,
      absl::StrCat("there is no block pool ", EscapeForMessage(handle),
                   ": it was released, its lease expired, or the server restarted"));
}

absl::StatusOr<std::shared_ptr<PoolPlan>> BlockPoolTable::GetPlan(BlockPoolState& pool,
                                                                  const PoolStep& step) {
  Entry& entry = entries_.at(pool.handle);
  const auto stored = std::ranges::find(entry.plans, step.plan_id, &StoredPlan::id);
  if (step.plan == nullptr) {
    if (stored == entry.plans.end()) {
      return EntryErrorList::FailAllEntries(
          1, Reason::kUnknownPlan,
          absl::StrFormat("the block pool has no plan with the id %d; send the step with its plan",
                          step.plan_id));
    }
    stored->last_use = ++plan_use_count_;
    return stored->plan;
  }
  // An earlier plan with this ID is dropped even if the new one is invalid, so that the steps that
  // follow cannot run on its tables.
  if (stored != entry.plans.end()) ErasePlan(entry, stored);
  ATTND_ASSIGN_OR_RETURN(std::shared_ptr<PoolPlan> plan, PoolPlan::Create(*step.plan, pool));
  const int64_t bytes = plan->CountBytes();
  if (!EvictPlans(entry, bytes) && bytes > kAlwaysAdmittedPlanBytes) {
    return EntryErrorList::FailAllEntries(
        1, Reason::kQueueFull,
        absl::StrFormat(
            "the plan needs %d bytes, and those of running steps hold %d of %d; try again", bytes,
            plan_bytes_, kMaxStoredPlanBytes));
  }
  plan_bytes_ += bytes;
  entry.plans.push_back({step.plan_id, plan, ++plan_use_count_});
  return plan;
}

void BlockPoolTable::ErasePlan(Entry& entry, std::vector<StoredPlan>::iterator stored) {
  plan_bytes_ -= stored->plan->CountBytes();
  entry.plans.erase(stored);
}

bool BlockPoolTable::EvictPlans(Entry& entry, int64_t bytes) {
  // A running job's plan is the newest of its pool, so it is never the one erased here.
  const auto erase_oldest_plan = [&](Entry& owner) {
    ErasePlan(owner, std::ranges::min_element(owner.plans, {}, &StoredPlan::last_use));
  };
  if (std::ssize(entry.plans) >= Max(kMinStoredPlans, 2 * std::ssize(entry.pool->layout.groups)))
    erase_oldest_plan(entry);
  const auto count_idle_bytes = [](const Entries::value_type& owner) {
    int64_t total = 0;
    for (const StoredPlan& stored : owner.second.plans)
      total += stored.plan.use_count() == 1 ? stored.plan->CountBytes() : 0;
    return total;
  };
  // The pool with the largest plans loses one, so that a client cannot evict others' small plans.
  while (plan_bytes_ + bytes > kMaxStoredPlanBytes) {
    Entries::value_type& largest = *std::ranges::max_element(entries_, {}, count_idle_bytes);
    if (count_idle_bytes(largest) == 0) return false;
    erase_oldest_plan(largest.second);
  }
  return true;
}

BlockPoolTable::Entries::iterator BlockPoolTable::EraseEntry(Entries::iterator entry) {
  for (const StoredPlan& stored : entry->second.plans) plan_bytes_ -= stored.plan->CountBytes();
  return entries_.erase(entry);
}

void BlockPoolTable::RenewPool(const std::string& tenant, const std::string& handle) {
  FindEntry(tenant, handle);
}

void BlockPoolTable::ReleasePool(const std::string& tenant, const std::string& handle) {
  if (const auto found = FindEntry(tenant, handle); found != entries_.end()) EraseEntry(found);
}

void BlockPoolTable::ExpirePools(Clock::duration lease) {
  const Clock::time_point now = clock_.Now();
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const BlockPoolState& pool = *entry->second.pool;
    if (pool.has_started_job || now - pool.last_used_time <= lease) {
      ++entry;
    } else {
      entry = EraseEntry(entry);
      ++expired_pool_count_;
    }
  }
}

std::vector<SequenceSummary> BlockPoolTable::ListPools(const std::string& tenant,
                                                       const SequenceFilter& filter) const {
  std::vector<SequenceSummary> summaries;
  for (const Entry& entry : entries_ | std::views::values) {
    const BlockPoolState& pool = *entry.pool;
    const std::string& model = pool.model->spec.name;
    if (pool.model->tenant != tenant || pool.id() <= filter.after ||
        (!filter.model.empty() && filter.model != model)) {
      continue;
    }
    const int64_t block_tokens = std::ranges::max(
        pool.layout.groups | std::views::transform(&PoolLayout::Group::block_tokens));
    summaries.push_back({.id = pool.id(),
                         .model = model,
                         .token_count = pool.block_count() * block_tokens,
                         .bytes = pool.block_count() * pool.layout.block_bytes,
                         .idle_time = clock_.Now() - pool.last_used_time,
                         .block_count = pool.block_count()});
  }
  return summaries;
}

const BlockPoolState* BlockPoolTable::FindPoolById(const std::string& tenant,
                                                   const std::string& id) const {
  // An ID is a prefix of its handle, so it sorts just before it.
  const auto found = entries_.lower_bound(id);
  if (found == entries_.end()) return nullptr;
  const BlockPoolState& pool = *found->second.pool;
  return pool.id() == id && pool.model->tenant == tenant ? &pool : nullptr;
}

}  // namespace attnd
