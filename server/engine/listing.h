// Listing and removal of sequences, pins and block pools by operators. Neither renews a lease, and
// both must run on the scheduler's executor.
#pragma once

#include <string>
#include <vector>

#include "server/engine/state/sequence_table.h"

namespace attnd {

class BlockPoolTable;
class PinTable;

struct SequenceFilter {
  std::string model;  // If empty, every model matches.
  std::string after;  // Only IDs greater than this match, for pagination.
};

struct SequenceSummary {
  // For a sequence or a block pool, this is the first half of its handle, which identifies it but
  // gives no access.
  std::string id;
  std::string model;
  int64_t token_count = 0;
  int64_t bytes = 0;
  Clock::duration idle_time{0};  // The time since its lease was last renewed.
  bool is_pinned = false;        // Whether this is a pinned prefix and not a sequence.
  int64_t block_count = 0;       // Nonzero only for a block pool.
};

// Returns the first kMaxCallEntries matching sequences, pins and block pools, in ID order.
std::vector<SequenceSummary> ListCacheUsers(const SequenceTable& table, const PinTable& pins,
                                            const BlockPoolTable& pools, const std::string& tenant,
                                            const SequenceFilter& filter, Clock::time_point now);

// Removes the pins among `ids`, and returns a call that releases the sequences and block pools
// among them. If an ID is unknown, it fails and changes nothing.
absl::StatusOr<ReleaseCall> RemovePinsAndPrepareRelease(const SequenceTable& table, PinTable& pins,
                                                        const BlockPoolTable& pools,
                                                        const std::string& tenant,
                                                        const std::vector<std::string>& ids);

}  // namespace attnd
