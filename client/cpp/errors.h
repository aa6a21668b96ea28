// Functions that create and classify the client library's errors.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "proto/api/entry_error.h"

namespace attnd {

// Returns whether a call that failed with `status` may still have taken effect on the server.
inline bool IsOutcomeUnknown(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) || absl::IsUnavailable(status) ||
         absl::IsCancelled(status) || absl::IsUnknown(status) || absl::IsInternal(status) ||
         absl::IsUnauthenticated(status);
}

// Takes the error of a call on one sequence, and assigns its entry errors to `entry_index`, which
// is that sequence's index in the caller's step.
inline absl::Status AttributeToEntry(const absl::Status& status, size_t entry_index) {
  if (status.ok() || entry_index == 0) return status;
  std::vector<Fault> entry_errors = FaultsOf(status);
  if (entry_errors.empty()) return status;
  for (Fault& error : entry_errors) error.entry = static_cast<int64_t>(entry_index);
  return AttachEntryErrors({status.code(), absl::StrCat("in a separate call for sequences[",
                                                        entry_index, "], ", status.message())},
                           entry_errors);
}

// Returns INTERNAL unless a reply has exactly one result. `result_name` is a plural noun.
inline absl::Status CheckSingleResult(const char* result_name, size_t result_count) {
  if (result_count == 1) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("the server's reply has ", result_count, " ", result_name, "; expected 1"));
}

// Returns the error for using a parent process's connection in a forked child.
inline absl::Status ForkedProcessError() {
  return absl::FailedPreconditionError(
      "this process was forked after attnd had connected or started an engine, and lacks the "
      "threads that the client needs; "
      "fork first, or start a new program (\"spawn\" in Python's multiprocessing)");
}

}  // namespace attnd
