#include "server/engine/state/page_allocation.h"

#include "common/status.h"

namespace attnd {
namespace {

// Makes the copies of a successful allocation, or returns the errors of a failed one.
// `action_format` describes the allocation, and takes the request's position as its argument.
absl::Status ApplyAllocation(std::span<const EntryPageRequest> requests,
                             const PagedSequence::AllocationResult& result,
                             const absl::FormatSpec<int64_t>& action_format,
                             OffloadManager& offload) {
  if (result.failed_requests.empty()) return offload.CopyPages(result.copies);
  EntryErrorList errors;
  for (const int64_t request_index : result.failed_requests) {
    const auto [entry_index, sequence, position] = requests[request_index];
    if (result.is_over_quota) {
      errors.Add({entry_index, Reason::kQuota},
                 FormatOverQuotaMessage(*sequence->model->layout.quota));
    } else {
      errors.Add({entry_index, Reason::kCacheFull},
                 absl::StrFormat("the cache is full: cannot %s, with %d of %d bytes free",
                                 absl::StrFormat(action_format, position),
                                 offload.pool().free_bytes(), offload.pool().capacity()));
    }
  }
  return errors.ToStatus();
}

}  // namespace

absl::Status AllocateSequencePages(const std::vector<EntryPageRequest>& requests,
                                   PagedSequence::Purpose purpose, OffloadManager& offload) {
  EntryErrorList errors;
  std::vector<PagedSequence::PageRequest> cache_requests;
  cache_requests.reserve(requests.size());
  for (const auto& [entry_index, sequence, end] : requests) {
    cache_requests.push_back({&sequence->cache, end});
    if (sequence->cache.FitsOnEmptyDevice(end, purpose)) continue;
    errors.Add({entry_index, Reason::kCanNeverFit},
               absl::StrFormat("%d tokens can never fit: they need %d bytes, and the cache has %d",
                               end, sequence->cache.CountBytesAfterAllocation(end, purpose),
                               offload.pool().device().bytes));
  }
  ATTND_RETURN_IF_ERROR(errors.ToStatus());
  return ApplyAllocation(requests, PagedSequence::AllocatePages(cache_requests, purpose),
                         "allocate pages for a length of %d tokens", offload);
}

absl::Status MakePagesWritable(const EntryPageRequest& request, OffloadManager& offload) {
  return ApplyAllocation({&request, 1}, request.sequence->cache.MakeWritableFrom(request.position),
                         "copy the pages from position %d on, which other sequences share",
                         offload);
}

std::string FormatOverQuotaMessage(const TenantQuota& quota) {
  return absl::StrFormat(
      "the call would exceed the tenant's quota of %d bytes, of which it uses %d",
      quota.limit_bytes, quota.used_bytes);
}

}  // namespace attnd
