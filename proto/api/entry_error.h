// Per-entry errors. When a batched call fails, its absl::Status has a payload that says which
// entries caused the failure, and why.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace attnd {

// The values equal those of attnd.v1.Reason, which documents them.
enum class Reason : int64_t {  // NOLINT(performance-enum-size): leaves Fault without padding.
  kUnknownHandle = 1,
  kWrongPosition = 2,
  kCacheFull = 3,
  kCanNeverFit = 4,
  kQuota = 5,
  kQueueFull = 6,
  kBadValue = 7,
  kRecycled = 8,
  kMidPass = 9,
  kTreePending = 10,
  kServerLost = 11,
  kUnknownPlan = 12,
};

// Returns the reason's name, such as "CACHE_FULL".
const char* NameOf(Reason reason);

// The error of one entry.
struct Fault {
  int64_t entry = 0;  // The entry's index in the request.
  Reason reason = Reason::kBadValue;
  int64_t position = 0;  // With kWrongPosition, the sequence's actual length and version.
  uint64_t version = 0;

  bool operator==(const Fault&) const = default;
};

// Returns the entry errors of `status`. The result is empty if the error concerns the whole call.
std::vector<Fault> FaultsOf(const absl::Status& status);
// Returns `status` with `faults` attached.
absl::Status AttachEntryErrors(absl::Status status, std::span<const Fault> faults);

// Collects a call's entry errors into one status, whose code is that of the first error.
class EntryErrorList {
 public:
  void Add(const Fault& fault, const std::string& message);
  // Returns OK if no error was added.
  absl::Status ToStatus() const;

  // Returns a status that gives `reason` for each of a call's `entry_count` entries.
  static absl::Status FailAllEntries(int64_t entry_count, Reason reason,
                                     const std::string& message);

 private:
  std::vector<Fault> faults_;
  std::string message_;
};

}  // namespace attnd
