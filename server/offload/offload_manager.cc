#include "server/offload/offload_manager.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "proto/api/entry_error.h"
#include "server/offload/ordered_copies.h"

namespace attnd {
namespace {

using std::chrono::milliseconds;

// A page holds all layers of its group, so two forward passes that evicted each other at every step
// would transfer each page once per layer. A sequence in mid-pass therefore stays resident for this
// long after each step.
constexpr milliseconds kNextLayerTimeout(20);
// A request that has waited this long takes priority over sequences in mid-pass.
constexpr milliseconds kOverdueWaitTime(1000);
// A failed attempt to allocate frames scans every frame, and the executor polls before every batch,
// so attempts are spaced by this interval.
constexpr milliseconds kFrameRetryInterval(1);

}  // namespace

OffloadManager::OffloadManager(Backend& backend, PagePool& pool, HostMemory host_pool,
                               SchedulerHooks hooks)
    : backend_(backend), pool_(pool), is_batch_preempted_(std::move(hooks.is_batch_preempted)) {
  if (host_pool == nullptr) {
    pool.set_listener({.on_relocate = [this](const PageRelocation& relocation) {
      pending_copies_.push_back(relocation.copy);
      has_pending_relocations_ = true;
    }});
    return;
  }
  pool.set_device({backend.info().pool_bytes, backend.info().extent_bytes});
  copy_worker_ =
      std::make_unique<CopyWorker>(backend, std::move(host_pool), std::move(hooks.on_progress));
  residency_ = std::make_unique<Residency>(
      pool, std::bind_front(&CopyWorker::EnqueueTransfer, copy_worker_.get()));
  pool.set_listener(
      {.on_free = std::bind_front(&Residency::OnPageFreed, residency_.get()),
       .on_relocate = std::bind_front(&Residency::OnPageRelocated, residency_.get())});
}

absl::Status OffloadManager::CopyPages(std::span<const PageCopy> copies) {
  absl::Status status;
  if (!has_host_tier()) {
    for (const auto& [source, destination, bytes] : copies)
      pending_copies_.push_back({pool_.GetAddress(source), pool_.GetAddress(destination), bytes});
    status = FlushPendingCopies();
  } else if (!copies.empty()) {
    status = CopyPagesWithHostTier(copies);
  }
  for (const PageCopy& copy : copies) pool_.ReleaseReference(copy.source);
  return status;
}

absl::Status OffloadManager::CopyPagesWithHostTier(std::span<const PageCopy> copies) {
  ATTND_ASSIGN_OR_RETURN(const int64_t completed_count, copy_worker_->GetCompletedTransferCount());
  std::vector<PageCopy> device_copies;
  for (const PageCopy& copy : copies) {
    if (const auto device_copy = residency_->CopyPage(copy, completed_count))
      device_copies.push_back(*device_copy);
  }
  return CopyPagesInOrder(backend_, device_copies);
}

absl::Status OffloadManager::FlushPendingCopies() {
  if (pending_copies_.empty() || (has_pending_relocations_ && is_batch_preempted_()))
    return absl::OkStatus();
  absl::Status status = CopyPagesInOrder(backend_, std::exchange(pending_copies_, {}));
  if (!std::exchange(has_pending_relocations_, false)) return status;
  ++relocation_epoch_;
  for (const ResidencyRequest* request : acquired_requests_) {
    for (DeviceBlockTable* table : request->tables_) table->UpdateFromPool();
  }
  if (!status.ok()) {
    relocation_status_.Update(absl::DataLossError(
        absl::StrCat("pages were lost while the cache was compacted: ", status.message())));
  }
  return relocation_status_;
}

TierInfo OffloadManager::GetTierInfo() const {
  if (!has_host_tier()) {
    return {.device_capacity = pool_.device().bytes,
            .device_bytes = pool_.capacity() - pool_.free_bytes() + pool_.idle_bytes()};
  }
  return {.device_capacity = pool_.device().bytes,
          .device_bytes = residency_->device_bytes(),
          .host_bytes = residency_->host_bytes(),
          .to_host = copy_worker_->GetTransferStats(PageTransfer::Kind::kToHost),
          .to_device = copy_worker_->GetTransferStats(PageTransfer::Kind::kToDevice)};
}

std::vector<Residency::Page> OffloadManager::ListPages(const ResidencyRequest& request,
                                                       bool only_non_resident) {
  std::vector<Residency::Page> pages;
  absl::flat_hash_set<PageId> listed_pages;
  for (const DeviceBlockTable* table : request.tables_) {
    if (only_non_resident && table->IsUpToDate()) continue;
    for (size_t group = 0; group < table->tables_.size(); ++group) {
      for (const PageId page : table->tables_[group].pages) {
        if (only_non_resident && residency_->FindFrame(page) != nullptr) continue;
        if (listed_pages.insert(page).second)
          pages.push_back({page, table->layout_.groups[group].page_bytes});
      }
    }
  }
  std::ranges::sort(pages, {},
                    [](const Residency::Page& page) { return std::pair(-page.bytes, page.id); });
  return pages;
}

void OffloadManager::RaiseLastUse(const DeviceBlockTable& table, int64_t use) {
  for (const BlockTable& group_table : table.tables_) {
    for (const PageId page : group_table.pages) {
      if (Residency::Frame* frame = residency_->FindFrame(page))
        frame->last_use = Max(frame->last_use, use);
    }
  }
}

OffloadManager::Protection OffloadManager::ProtectFramesInUse(const ResidencyRequest& request,
                                                              bool has_overdue_request) {
  const Clock::time_point now = Clock::now();
  Protection protection{.protected_use = ++use_counter_, .has_other_requests = false};
  const absl::flat_hash_set<DeviceBlockTable*> requested_tables(request.tables_.begin(),
                                                                request.tables_.end());
  for (DeviceBlockTable* table : requested_tables) RaiseLastUse(*table, protection.protected_use);
  absl::erase_if(recently_used_tables_, [&](DeviceBlockTable* table) {
    if (requested_tables.contains(table)) return false;
    const bool is_in_use =
        table->is_locked_ || (!has_overdue_request && now < table->next_layer_deadline_);
    RaiseLastUse(*table, is_in_use ? protection.protected_use : table->last_use_);
    protection.has_other_requests |= is_in_use;
    return !is_in_use;
  });
  return protection;
}

absl::StatusOr<bool> OffloadManager::AllocateFrames(const ResidencyRequest& request,
                                                    bool has_overdue_request) {
  const std::vector<Residency::Page> missing_pages = ListPages(request, /*only_non_resident=*/true);
  if (residency_->AllocateFrames(missing_pages)) return true;
  const std::vector<Residency::Page> all_pages = ListPages(request, /*only_non_resident=*/false);
  int64_t total_bytes = 0;
  for (const Residency::Page& page : all_pages) total_bytes += page.bytes;
  if (total_bytes <= pool_.device().bytes) {
    const Protection protection = ProtectFramesInUse(request, has_overdue_request);
    if (residency_->EvictAndAllocateFrames(missing_pages, protection.protected_use)) return true;
    if (protection.has_other_requests) return false;
    // Only the request's own frames fragment the free memory, so allocate all of them again.
    residency_->EvictAll();
    if (residency_->AllocateFrames(all_pages)) return true;
  }
  return EntryErrorList::FailAllEntries(
      std::ssize(request.tables_), Reason::kCanNeverFit,
      absl::StrFormat("these sequences need %d bytes of pages on the device at once, which do not "
                      "fit in its %d bytes; send fewer in one call",
                      total_bytes, pool_.device().bytes));
}

BatchEntry DeviceBlockTable::MakeBatchEntry(int64_t layer) const {
  const auto [group, offset] = layout_.layers[layer];
  return {.pages = addresses_[group],
          .first_page = tables_[group].first_page,
          .layer_offset = offset,
          .table_version = version_};
}

void DeviceBlockTable::SetNextLayerExpected(bool is_expected) {
  if (manager_.has_host_tier())
    next_layer_deadline_ = is_expected ? Clock::now() + kNextLayerTimeout : Clock::time_point();
}

void DeviceBlockTable::UpdateFromFrames() {
  translated_tables_ = tables_;
  version_ = ++manager_.last_table_version_;
  epoch_ = manager_.residency_->epoch();
  addresses_.resize(tables_.size());
  for (size_t group = 0; group < tables_.size(); ++group) {
    addresses_[group].clear();
    for (const PageId page : tables_[group].pages) {
      Residency::Frame& frame = *manager_.residency_->FindFrame(page);
      addresses_[group].push_back(frame.address +
                                  layout_.groups[group].GetPageOffset(addresses_[group].size()));
      frame.last_use = last_use_;
      required_transfer_ = Max(required_transfer_, frame.required_transfer);
    }
  }
}

void DeviceBlockTable::UpdateFromPool() {
  const bool is_same_epoch =
      std::exchange(epoch_, manager_.relocation_epoch_) == manager_.relocation_epoch_;
  translated_tables_.resize(tables_.size());
  addresses_.resize(tables_.size());
  for (size_t group = 0; group < tables_.size(); ++group) {
    const std::vector<PageId>& pages = tables_[group].pages;
    std::vector<PageId>& translated_pages = translated_tables_[group].pages;
    if (is_same_epoch && translated_pages == pages) continue;
    const size_t first_changed =
        is_same_epoch ? std::ranges::mismatch(pages, translated_pages).in1 - pages.begin() : 0;
    translated_pages = pages;
    version_ = ++manager_.last_table_version_;
    addresses_[group].resize(pages.size());
    for (size_t index = first_changed; index < pages.size(); ++index) {
      addresses_[group][index] =
          manager_.pool_.GetAddress(pages[index]) + layout_.groups[group].GetPageOffset(index);
    }
  }
}

void ResidencyRequest::AddTable(DeviceBlockTable& table, int64_t layer, Range written_tokens) {
  if (!std::exchange(table.is_requested_, true)) tables_.push_back(&table);
  if (!manager_.has_host_tier() || written_tokens.size() == 0) return;
  const int64_t page_tokens = table.layout_.page_tokens;
  const BlockTable& group_table = table.tables_[table.layout_.layers[layer].group];
  for (int64_t page_index = written_tokens.begin / page_tokens;
       page_index * page_tokens < written_tokens.end; ++page_index) {
    written_pages_.push_back(group_table.pages[page_index - group_table.first_page]);
  }
}

absl::StatusOr<bool> ResidencyRequest::TryAcquire() {
  if (tables_.empty()) return true;
  if (!manager_.has_host_tier()) {
    ATTND_RETURN_IF_ERROR(manager_.relocation_status_);
    ATTND_RETURN_IF_ERROR(manager_.FlushPendingCopies());
    if (!manager_.pending_copies_.empty()) return false;
    for (DeviceBlockTable* table : tables_) table->UpdateFromPool();
    manager_.acquired_requests_.insert(this);
    return true;
  }
  if (!required_transfer_) {
    ATTND_ASSIGN_OR_RETURN(const bool is_locked, TryLockFrames());
    if (!is_locked) return false;
  }
  ATTND_ASSIGN_OR_RETURN(const int64_t completed_count,
                         manager_.copy_worker_->GetCompletedTransferCount());
  return completed_count >= required_transfer_;
}

absl::StatusOr<bool> ResidencyRequest::TryLockFrames() {
  // Requests are FIFO, except that a sequence in mid-pass goes first until the oldest request has
  // waited kOverdueWaitTime.
  const Clock::time_point now = Clock::now();
  const ResidencyRequest* const oldest = manager_.oldest_waiting_request_;
  const bool has_overdue_request =
      oldest != nullptr && now - oldest->wait_start_time_ > kOverdueWaitTime;
  const bool is_mid_pass = std::ranges::any_of(
      tables_, [&](const DeviceBlockTable* table) { return now < table->next_layer_deadline_; });
  const bool should_yield =
      oldest != nullptr && oldest != this && (has_overdue_request || !is_mid_pass);
  if (now < next_attempt_time_ || should_yield) return false;

  ATTND_ASSIGN_OR_RETURN(const bool has_frames,
                         manager_.AllocateFrames(*this, has_overdue_request));
  if (!has_frames) {
    next_attempt_time_ = now + kFrameRetryInterval;
    if (oldest == nullptr) {
      manager_.oldest_waiting_request_ = this;
      wait_start_time_ = now;
    }
    return false;
  }
  if (oldest == this) manager_.oldest_waiting_request_ = nullptr;

  int64_t last_transfer = 0;
  for (DeviceBlockTable* table : tables_) {
    table->last_use_ = ++manager_.use_counter_;
    table->is_locked_ = true;
    manager_.recently_used_tables_.insert(table);
    if (!table->IsUpToDate()) table->UpdateFromFrames();
    last_transfer = Max(last_transfer, table->required_transfer_);
  }
  for (const PageId page : written_pages_) {
    Residency::Frame& frame = *manager_.residency_->FindFrame(page);
    frame.is_dirty = true;
    last_transfer = Max(last_transfer, frame.required_transfer);
  }
  required_transfer_ = last_transfer;
  return true;
}

void ResidencyRequest::Release() {
  for (DeviceBlockTable* table : tables_) table->is_requested_ = table->is_locked_ = false;
  tables_.clear();
  manager_.acquired_requests_.erase(this);
  if (manager_.oldest_waiting_request_ == this) manager_.oldest_waiting_request_ = nullptr;
}

}  // namespace attnd
