// Allocates pages for the sequences of a call, and reports failures as errors of its entries.
#pragma once

#include <string>
#include <vector>

#include "server/engine/state/sequence_state.h"

namespace attnd {

struct EntryPageRequest {
  int64_t entry_index;  // The entry of the call that an error refers to.
  SequenceState* sequence;
  int64_t position;
};

// Gives each sequence writable pages up to its request's `position`, atomically, and makes the
// copy-on-write copies. The sequences must be distinct, and belong to one tenant.
absl::Status AllocateSequencePages(const std::vector<EntryPageRequest>& requests,
                                   PagedSequence::Purpose purpose, OffloadManager& offload);

// Makes the pages from `request.position` on writable again, by copying or evicting those that are
// shared or cached. The position must be at least the sequence's pass_begin.
absl::Status MakePagesWritable(const EntryPageRequest& request, OffloadManager& offload);

std::string FormatOverQuotaMessage(const TenantQuota& quota);

}  // namespace attnd
