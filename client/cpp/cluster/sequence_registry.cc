#include "client/cpp/cluster/sequence_registry.h"

#include <utility>

#include "common/status.h"

namespace attnd {

SequenceLock::~SequenceLock() {
  if (!sequences_.empty()) registry_.MarkUnlocked(sequences_);
}

SequenceInfo SequenceRegistry::Add(std::unique_ptr<ShardedSequence> sequence) {
  SequenceInfo info = sequence->GetCachedInfo();
  // These are destroyed after the mutex is released.
  std::vector<std::unique_ptr<ShardedSequence>> expired_sequences;
  const MutexLock lock(mutex_);
  if (entries_.size() >= next_sweep_size_) {
    const Clock::time_point now = Clock::now();
    for (auto& [handle, entry] : entries_) {
      if (!entry.is_locked && entry.expiry_time && entry.expiry_time < now)
        expired_sequences.push_back(std::move(entry.sequence));
    }
    for (const auto& expired : expired_sequences) entries_.erase(expired->handle());
    next_sweep_size_ = 2 * entries_.size();
  }
  // Two threads may adopt the same handle concurrently.
  if (Entry& entry = entries_[info.handle]; entry.sequence == nullptr)
    entry.sequence = std::move(sequence);
  return info;
}

absl::StatusOr<SequenceLock> SequenceRegistry::LockSequences(
    std::span<const std::string* const> handles) {
  SequenceLock sequence_lock(*this);
  absl::Status lock_status;
  ATTND_RETURN_IF_ERROR(WaitCancellably([&](TimePoint deadline) {
    MutexLock lock(mutex_);
    const auto are_unlocked = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !IsAnyLocked(handles);
    };
    if (!sequence_unlocked_.wait_until(lock, deadline, are_unlocked)) return false;
    lock_status = MarkLocked(handles, sequence_lock);
    return true;
  }));
  ATTND_RETURN_IF_ERROR(lock_status);
  return sequence_lock;
}

bool SequenceRegistry::IsAnyLocked(std::span<const std::string* const> handles) const {
  for (const std::string* handle : handles) {
    const auto entry = entries_.find(*handle);
    if (entry != entries_.end() && entry->second.is_locked) return true;
  }
  return false;
}

absl::Status SequenceRegistry::MarkLocked(std::span<const std::string* const> handles,
                                          SequenceLock& sequence_lock) {
  EntryErrorList errors;
  for (int64_t index = 0; index < std::ssize(handles); ++index) {
    const auto entry = entries_.find(*handles[index]);
    if (entry == entries_.end()) {
      errors.Add({index, Reason::kUnknownHandle},
                 absl::StrCat("there is no sequence ", EscapeForMessage(*handles[index]),
                              ": it was released, or it is a sharded sequence of another client"));
    } else if (std::exchange(entry->second.is_locked, true)) {
      errors.Add({index, Reason::kBadValue},
                 "sequence is also in an earlier entry; expected each sequence at most once");
    } else {
      sequence_lock.sequences_.push_back(entry->second.sequence.get());
    }
  }
  return errors.ToStatus();
}

void SequenceRegistry::MarkUnlocked(std::span<ShardedSequence* const> sequences) {
  const MutexLock lock(mutex_);
  for (const ShardedSequence* sequence : sequences)
    entries_.at(sequence->handle()).is_locked = false;
  sequence_unlocked_.notify_all();
}

absl::Status SequenceRegistry::Release(const std::string& handle) {
  absl::StatusOr<SequenceLock> sequence = LockSequence(handle);
  if (!sequence.ok())
    return absl::IsNotFound(sequence.status()) ? absl::OkStatus() : sequence.status();
  (*sequence)->ReleaseShards();
  // The entry is erased while it is still locked, so there is nothing left to unlock.
  sequence->sequences_.clear();
  const MutexLock lock(mutex_);
  entries_.erase(handle);
  sequence_unlocked_.notify_all();
  return absl::OkStatus();
}

void SequenceRegistry::Detach(const std::string& handle, std::chrono::milliseconds lease_duration) {
  const absl::StatusOr<SequenceLock> sequence = LockSequence(handle);
  if (!sequence.ok()) return;
  (*sequence)->StopLeaseRenewal();
  const MutexLock lock(mutex_);
  entries_.at(handle).expiry_time = Clock::now() + lease_duration;
}

void SequenceRegistry::Reattach(const std::string& handle) {
  const MutexLock lock(mutex_);
  entries_.at(handle).expiry_time.reset();
}

std::vector<std::string> SequenceRegistry::ListAttachedHandles() {
  const MutexLock lock(mutex_);
  std::vector<std::string> handles;
  for (const auto& [handle, entry] : entries_) {
    if (!entry.expiry_time) handles.push_back(handle);
  }
  return handles;
}

}  // namespace attnd
