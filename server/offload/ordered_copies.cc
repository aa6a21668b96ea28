#include "server/offload/ordered_copies.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <vector>

#include "common/status.h"

namespace attnd {
namespace {

// This bounds the dependency check, which compares each copy with all others in its submission.
constexpr size_t kMaxCopiesPerSubmission = 256;
// A copy that overlaps itself takes one submission per chunk. With more chunks than this, staging
// it through host memory is cheaper.
constexpr int64_t kMaxChunksPerCopy = 16;
constexpr int64_t kMaxStagingBytes = 4 << 20;

bool DependsOn(const PageCopy& later, const PageCopy& earlier) {
  const auto overlaps = [&](PageAddress later_address, PageAddress earlier_address) {
    return later_address < earlier_address + earlier.bytes &&
           earlier_address < later_address + later.bytes;
  };
  return overlaps(later.destination, earlier.source) ||
         overlaps(later.destination, earlier.destination) ||
         overlaps(later.source, earlier.destination);
}

// Copies through a staging buffer in ascending order. If the ranges overlap, the destination is
// lower, so each chunk overwrites only bytes that have already been read.
absl::Status CopyThroughHost(Backend& backend, const PageCopy& copy) {
  std::vector<std::byte> staging(Min(copy.bytes, kMaxStagingBytes));
  for (int64_t offset = 0; offset < copy.bytes; offset += kMaxStagingBytes) {
    const auto chunk = std::span(staging).first(Min(kMaxStagingBytes, copy.bytes - offset));
    ATTND_RETURN_IF_ERROR(backend.Download({{{copy.source + offset, chunk}}}));
    ATTND_RETURN_IF_ERROR(backend.Upload({{{copy.destination + offset, chunk}}}));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CopyPagesInOrder(Backend& backend, std::span<const PageCopy> copies) {
  std::vector<PageCopy> submission;
  const auto flush_submission = [&] {
    if (submission.empty()) return absl::OkStatus();
    const std::vector<PageCopy> submitted_copies = std::exchange(submission, {});
    return CallAndWait([&](auto done) { backend.CopyPages(submitted_copies, std::move(done)); });
  };
  for (const PageCopy& copy : copies) {
    // A device cannot copy between overlapping ranges, so a chunk is at most as long as the
    // distance between the source and the destination.
    const int64_t chunk_bytes = Min(copy.bytes, std::abs(copy.source - copy.destination));
    if (chunk_bytes * kMaxChunksPerCopy < copy.bytes) {
      ATTND_RETURN_IF_ERROR(flush_submission());
      ATTND_RETURN_IF_ERROR(CopyThroughHost(backend, copy));
      continue;
    }
    for (int64_t offset = 0; offset < copy.bytes; offset += chunk_bytes) {
      const PageCopy chunk{copy.source + offset, copy.destination + offset,
                           Min(chunk_bytes, copy.bytes - offset)};
      if (submission.size() == kMaxCopiesPerSubmission ||
          std::ranges::any_of(submission, std::bind_front(DependsOn, chunk))) {
        ATTND_RETURN_IF_ERROR(flush_submission());
      }
      submission.push_back(chunk);
    }
  }
  return flush_submission();
}

}  // namespace attnd
