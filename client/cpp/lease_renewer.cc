#include "client/cpp/lease_renewer.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "client/cpp/errors.h"
#include "common/status.h"

namespace attnd {
namespace {

// Sends `handles` in as many calls as the limit on entries requires. `Request` is RenewCall or
// ReleaseCall.
template <class Request>
absl::Status SendHandles(Service& service, const std::vector<std::string>& handles) {
  for (const auto chunk : handles | std::views::chunk(kMaxCallEntries)) {
    const SequenceCall call = Request{std::ranges::to<std::vector>(chunk)};
    ATTND_RETURN_IF_ERROR(service.RunSequenceCall(call).status());
  }
  return absl::OkStatus();
}

}  // namespace

LeaseRenewer::~LeaseRenewer() {
  shutdown_deadline_ = std::chrono::steady_clock::now() + kShutdownTimeout;
  {
    const MutexLock lock(mutex_);
    is_stopping_ = true;
  }
  state_changed_.notify_all();
  renewal_thread_.join();
}

void LeaseRenewer::SetLeaseDuration(std::chrono::milliseconds lease_duration) {
  const std::chrono::milliseconds interval =
      std::max(lease_duration / 4, std::chrono::milliseconds(1));
  const MutexLock lock(mutex_);
  if (std::exchange(renewal_interval_, interval) != interval) state_changed_.notify_all();
}

void LeaseRenewer::StartRenewal(const std::string& handle) {
  const MutexLock lock(mutex_);
  renewed_handles_.insert(handle);
  std::erase_if(failed_releases_,
                [&](const QueuedRelease& release) { return release.handle == handle; });
}

void LeaseRenewer::StopRenewal(const std::string& handle, bool should_release,
                               std::optional<SequenceCall> pending_change) {
  MutexLock lock(mutex_);
  renewed_handles_.extract(handle);  // Unlike erase, this removes only one reference.
  if (renewed_handles_.contains(handle)) return;
  if (!should_release) {
    lock.Unlock();
    return transport_hooks_.StopLeaseRenewal(handle);
  }
  queued_releases_.push_back({handle, std::move(pending_change)});
  ++unsent_release_count_;
  state_changed_.notify_all();
}

void LeaseRenewer::RunRenewalLoop() {
  const CancellationScope scope(
      [this] { return std::chrono::steady_clock::now() > shutdown_deadline_.load(); });
  MutexLock lock(mutex_);
  TimePoint last_renewal_time = std::chrono::steady_clock::now();
  bool has_renewed = true;
  while (!is_stopping_) {
    const bool should_retry = !has_renewed || !failed_releases_.empty();
    const TimePoint next_renewal_time =
        last_renewal_time +
        (should_retry ? std::min(renewal_interval_, kRetryInterval) : renewal_interval_);
    if (std::chrono::steady_clock::now() >= next_renewal_time) {
      last_renewal_time = std::chrono::steady_clock::now();
      const std::vector<std::string> handles(renewed_handles_.begin(), renewed_handles_.end());
      lock.Unlock();
      has_renewed = SendHandles<RenewCall>(service_, handles).ok();
      lock.Lock();
      if (has_renewed) RequeueFailedReleases();
    } else if (queued_releases_.empty() || is_sending_releases_) {
      state_changed_.wait_until(lock, next_renewal_time);
    }
    if (!is_sending_releases_) {
      lock.Unlock();
      FlushReleases().IgnoreError();
      lock.Lock();
    }
  }
  RequeueFailedReleases();
  lock.Unlock();
  FlushReleases().IgnoreError();
}

void LeaseRenewer::RequeueFailedReleases() {
  unsent_release_count_ += std::ssize(failed_releases_);
  queued_releases_.append_range(std::exchange(failed_releases_, {}));
}

absl::Status LeaseRenewer::FlushReleases() {
  if (unsent_release_count_ == 0) return absl::OkStatus();
  std::vector<QueuedRelease> releases;
  ATTND_RETURN_IF_ERROR(WaitCancellably([&](TimePoint deadline) {
    MutexLock lock(mutex_);
    const auto can_send = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !is_sending_releases_;
    };
    if (!state_changed_.wait_until(lock, deadline, can_send)) return false;
    is_sending_releases_ = true;
    releases.swap(queued_releases_);
    return true;
  }));
  const absl::Status status = SendReleases(releases);
  {
    const MutexLock lock(mutex_);
    unsent_release_count_ -= std::ssize(releases);
    if (!status.ok()) failed_releases_.append_range(releases);
    is_sending_releases_ = false;
    state_changed_.notify_all();
  }
  return CancellationScope::CheckCancellation();
}

absl::Status LeaseRenewer::SendReleases(const std::vector<QueuedRelease>& releases) {
  std::vector<std::string> handles;
  handles.reserve(releases.size());
  for (const auto& [handle, pending_change] : releases) {
    handles.push_back(handle);
    if (!pending_change) continue;
    if (absl::Status status = service_.RunSequenceCall(*pending_change).status();
        IsOutcomeUnknown(status))
      return status;
  }
  return SendHandles<ReleaseCall>(service_, handles);
}

}  // namespace attnd
