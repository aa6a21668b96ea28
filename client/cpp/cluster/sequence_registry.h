// A cluster client's table of sequences, with a lock for each one.
#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/cpp/cluster/sharded_sequence.h"
#include "common/mutex.h"

namespace attnd {

class SequenceRegistry;

// Gives exclusive access to one or more sequences until it is destroyed.
class SequenceLock {
 public:
  SequenceLock(SequenceLock&&) = default;
  ~SequenceLock();

  // The first sequence.
  ShardedSequence* operator->() const { return sequences_[0]; }
  const std::vector<ShardedSequence*>& sequences() const { return sequences_; }

 private:
  friend class SequenceRegistry;
  explicit SequenceLock(SequenceRegistry& registry) : registry_(registry) {}

  SequenceRegistry& registry_;
  std::vector<ShardedSequence*> sequences_;
};

// Owns sharded sequences, and finds them by handle. Thread-safe.
class SequenceRegistry {
 public:
  // Returns the sequence's description. If its handle is already registered, `sequence` is dropped.
  SequenceInfo Add(std::unique_ptr<ShardedSequence> sequence) ABSL_LOCKS_EXCLUDED(mutex_);

  // Waits until all the sequences are unlocked, and then locks them together, so two callers cannot
  // deadlock. An unknown handle is NOT_FOUND, and a repeated one is INVALID_ARGUMENT.
  absl::StatusOr<SequenceLock> LockSequences(std::span<const std::string* const> handles)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<SequenceLock> LockSequence(const std::string& handle) ABSL_LOCKS_EXCLUDED(mutex_) {
    const std::string* const handles[] = {&handle};
    return LockSequences(handles);
  }

  // Removes a sequence and releases its shards. It ignores an unknown handle, and fails only if it
  // is cancelled.
  absl::Status Release(const std::string& handle) ABSL_LOCKS_EXCLUDED(mutex_);
  // Stops renewing the leases of a sequence's shards. Its entry may be removed after
  // `lease_duration`, unless Reattach is called first.
  void Detach(const std::string& handle, std::chrono::milliseconds lease_duration)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Cancels that removal. The caller must hold the sequence's lock.
  void Reattach(const std::string& handle) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the handles of the sequences that are not detached.
  std::vector<std::string> ListAttachedHandles() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  friend class SequenceLock;

  using Clock = std::chrono::steady_clock;
  struct Entry {
    std::unique_ptr<ShardedSequence> sequence;
    bool is_locked = false;
    std::optional<Clock::time_point> expiry_time;  // It is set while the sequence is detached.
  };

  bool IsAnyLocked(std::span<const std::string* const> handles) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Adds each valid sequence to `sequence_lock`, even if it returns an error for another.
  absl::Status MarkLocked(std::span<const std::string* const> handles, SequenceLock& sequence_lock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkUnlocked(std::span<ShardedSequence* const> sequences) ABSL_LOCKS_EXCLUDED(mutex_);

  Mutex mutex_;
  std::condition_variable sequence_unlocked_;
  std::unordered_map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  // Add removes the expired entries whenever the table has doubled, which is amortized O(1).
  size_t next_sweep_size_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnd
