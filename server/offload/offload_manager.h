// Offloading of KV pages to host memory, and translation of page IDs to device addresses.
//
// Each sequence has a DeviceBlockTable. A job adds the tables that it needs to a ResidencyRequest,
// and polls the request until their pages are resident on the device. Only the scheduler's executor
// may use these classes.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "server/offload/copy_worker.h"
#include "server/offload/residency.h"

namespace attnd {

class DeviceBlockTable;
class ResidencyRequest;

// Holds the state that all tables and requests share. With a host tier, the pool is in host memory
// and the device holds the most recently used pages. Without one, the pool is in device memory, and
// the only work is to copy the pages that the pool relocates.
class OffloadManager {
 public:
  struct SchedulerHooks {
    // Called on any thread when transfers complete, so that waiting requests are polled again.
    std::function<void()> on_progress;
    // Returns whether a batch has been preempted, and so still uses its pages' current addresses.
    std::function<bool()> is_batch_preempted;
  };

  // `host_pool` must be as large as `pool`, or null for no host tier.
  OffloadManager(Backend& backend, PagePool& pool, HostMemory host_pool, SchedulerHooks hooks);

  // Makes the copies of a PagedSequence::AllocationResult, after any pending relocations, and
  // releases their sources. The copies may be deferred, but later jobs observe their results.
  absl::Status CopyPages(std::span<const PageCopy> copies);
  // Returns the usage of both tiers. The `exported` and `imported` fields are left at zero.
  TierInfo GetTierInfo() const;
  Backend& backend() const { return backend_; }
  PagePool& pool() const { return pool_; }

 private:
  friend class DeviceBlockTable;
  friend class ResidencyRequest;
  using Clock = std::chrono::steady_clock;

  struct Protection {
    int64_t protected_use;    // Frames whose `last_use` is at least this must not be evicted.
    bool has_other_requests;  // Whether any of them is protected for another request.
  };

  bool has_host_tier() const { return residency_ != nullptr; }
  absl::Status CopyPagesWithHostTier(std::span<const PageCopy> copies);
  // Runs pending_copies_, unless they relocate pages while a batch is preempted.
  absl::Status FlushPendingCopies();
  // Allocates a frame for each of the request's pages. Returns false if other requests are using
  // the space, and an error if the pages do not fit on an empty device.
  absl::StatusOr<bool> AllocateFrames(const ResidencyRequest& request, bool has_overdue_request);
  // Marks the frames of `request` and of the tables that are in use as newer than all others. A
  // table between two layers of a forward pass is in use unless `has_overdue_request`.
  Protection ProtectFramesInUse(const ResidencyRequest& request, bool has_overdue_request);
  void RaiseLastUse(const DeviceBlockTable& table, int64_t use);
  // Returns the request's distinct pages, the largest first, which is the order that packs best.
  std::vector<Residency::Page> ListPages(const ResidencyRequest& request, bool only_non_resident);

  Backend& backend_;
  PagePool& pool_;
  const std::function<bool()> is_batch_preempted_;
  uint64_t last_table_version_ = 0;

  // These members are used without a host tier. While copies are pending, acquired requests keep
  // their old addresses, and other requests wait.
  std::vector<PageCopy> pending_copies_;
  bool has_pending_relocations_ = false;
  int64_t relocation_epoch_ = 0;
  absl::Status relocation_status_;  // Stays DATA_LOSS once a relocation has failed.
  absl::flat_hash_set<ResidencyRequest*> acquired_requests_;

  // These members are used with a host tier.
  std::unique_ptr<CopyWorker> copy_worker_;
  std::unique_ptr<Residency> residency_;
  int64_t use_counter_ = 0;  // The logical clock for LRU eviction.
  // A step updates only its tables' last use. These tables may be newer than their frames record.
  absl::flat_hash_set<DeviceBlockTable*> recently_used_tables_;
  const ResidencyRequest* oldest_waiting_request_ = nullptr;
};

// Caches the device addresses of the pages in one sequence's block tables.
class DeviceBlockTable {
 public:
  // The arguments must outlive this object. `tables` has one table per layer group, and may change.
  DeviceBlockTable(OffloadManager& manager, const std::vector<BlockTable>& tables,
                   const CacheLayout& layout)
      : manager_(manager), tables_(tables), layout_(layout) {}
  DeviceBlockTable(const DeviceBlockTable&) = delete;
  DeviceBlockTable& operator=(const DeviceBlockTable&) = delete;
  ~DeviceBlockTable() { manager_.recently_used_tables_.erase(this); }

  // Returns a batch entry with the pages of `layer` and no tensors. A request must have acquired
  // this table. The entry's addresses are updated in place if pages are relocated between batches.
  BatchEntry MakeBatchEntry(int64_t layer) const;
  // Whether the table has been added to a request that has not been released.
  bool is_requested() const { return is_requested_; }
  // If `is_expected`, briefly protects the pages from eviction until the next layer's step arrives.
  void SetNextLayerExpected(bool is_expected);

 private:
  friend class OffloadManager;
  friend class ResidencyRequest;
  using Clock = OffloadManager::Clock;

  // The next two are for a host tier. UpdateFromFrames requires a frame for every page.
  bool IsUpToDate() const {
    return epoch_ == manager_.residency_->epoch() && translated_tables_ == tables_;
  }
  void UpdateFromFrames();
  // This is for no host tier. It looks up only the new pages, unless any page has been relocated.
  void UpdateFromPool();

  OffloadManager& manager_;
  const std::vector<BlockTable>& tables_;
  const CacheLayout& layout_;
  bool is_requested_ = false;

  // addresses_ is the translation of translated_tables_ at epoch_, so a step looks up no page if
  // neither has changed.
  std::vector<BlockTable> translated_tables_;
  std::vector<std::vector<PageAddress>> addresses_;
  int64_t epoch_ = -1;
  uint64_t version_ = 0;  // Changes with translated_tables_; see BatchEntry::table_version.

  // These members are used with a host tier.
  int64_t required_transfer_ = 0;  // The sequence number of the last transfer that a frame awaits.
  int64_t last_use_ = 0;
  bool is_locked_ = false;  // Whether a request has locked the frames against eviction.
  Clock::time_point next_layer_deadline_;
};

// Makes the pages of one job resident on the device, and keeps them there until it is released.
class ResidencyRequest {
 public:
  explicit ResidencyRequest(OffloadManager& manager) : manager_(manager) {}

  // Adds all pages of `table`, whose block tables must not change until the request is acquired.
  // The job will write `written_tokens` of `layer`. A table may be added again for another layer.
  void AddTable(DeviceBlockTable& table, int64_t layer = 0, Range written_tokens = {});
  // Returns whether the pages are resident. If not, copies are in progress or other requests are
  // using the device memory, and the caller must try again later.
  absl::StatusOr<bool> TryAcquire();
  // Must be called before the request or its tables are destroyed, even if it was not acquired.
  void Release();

 private:
  friend class OffloadManager;
  using Clock = OffloadManager::Clock;

  // Allocates the frames and locks them against eviction, without waiting for their uploads.
  absl::StatusOr<bool> TryLockFrames();

  OffloadManager& manager_;
  absl::InlinedVector<DeviceBlockTable*, 2> tables_;
  std::vector<PageId> written_pages_;
  // The sequence number of the last transfer to wait for. It is set once the frames are locked.
  std::optional<int64_t> required_transfer_;
  Clock::time_point wait_start_time_;  // When this became the oldest waiting request.
  Clock::time_point next_attempt_time_;
};

}  // namespace attnd
