#include "proto/api/entry_error.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace attnd {
namespace {

constexpr char kPayloadName[] = "attnd/faults";
constexpr size_t kMaxErrorsInMessage = 3;

struct ReasonTraits {
  const char* name;
  absl::StatusCode code;
};

ReasonTraits GetReasonTraits(Reason reason) {
  using enum absl::StatusCode;
  switch (reason) {
    case Reason::kUnknownHandle:
      return {"UNKNOWN_HANDLE", kNotFound};
    case Reason::kWrongPosition:
      return {"WRONG_POSITION", kFailedPrecondition};
    case Reason::kCacheFull:
      return {"CACHE_FULL", kResourceExhausted};
    case Reason::kCanNeverFit:
      return {"CAN_NEVER_FIT", kResourceExhausted};
    case Reason::kQuota:
      return {"QUOTA", kResourceExhausted};
    case Reason::kQueueFull:
      return {"QUEUE_FULL", kResourceExhausted};
    case Reason::kBadValue:
      return {"BAD_VALUE", kInvalidArgument};
    case Reason::kRecycled:
      return {"RECYCLED", kFailedPrecondition};
    case Reason::kMidPass:
      return {"MID_PASS", kFailedPrecondition};
    case Reason::kTreePending:
      return {"TREE_PENDING", kFailedPrecondition};
    case Reason::kServerLost:
      return {"SERVER_LOST", kDataLoss};
    case Reason::kUnknownPlan:
      return {"UNKNOWN_PLAN", kFailedPrecondition};
  }
  return {"UNSPECIFIED", kUnknown};  // The value came from the wire, and can be any number.
}

}  // namespace

const char* NameOf(Reason reason) { return GetReasonTraits(reason).name; }

std::vector<Fault> FaultsOf(const absl::Status& status) {
  const std::string bytes(status.GetPayload(kPayloadName).value_or(absl::Cord()));
  std::vector<Fault> faults(bytes.size() / sizeof(Fault));
  std::copy_n(bytes.data(), faults.size() * sizeof(Fault), reinterpret_cast<char*>(faults.data()));
  return faults;
}

absl::Status AttachEntryErrors(absl::Status status, std::span<const Fault> faults) {
  if (!faults.empty()) {
    const absl::string_view bytes(reinterpret_cast<const char*>(faults.data()),
                                  faults.size_bytes());
    status.SetPayload(kPayloadName, absl::Cord(bytes));
  }
  return status;
}

void EntryErrorList::Add(const Fault& fault, const std::string& message) {
  if (faults_.size() < kMaxErrorsInMessage) {
    absl::StrAppend(&message_, faults_.empty() ? "" : ". ", "entries[", fault.entry,
                    "]: ", message);
  }
  faults_.push_back(fault);
}

absl::Status EntryErrorList::ToStatus() const {
  if (faults_.empty()) return absl::OkStatus();
  std::string message = message_;
  if (faults_.size() > kMaxErrorsInMessage) {
    absl::StrAppend(&message, ". ", faults_.size() - kMaxErrorsInMessage, " more entries failed");
  }
  return AttachEntryErrors({GetReasonTraits(faults_[0].reason).code, message}, faults_);
}

absl::Status EntryErrorList::FailAllEntries(int64_t entry_count, Reason reason,
                                            const std::string& message) {
  std::vector<Fault> faults(entry_count);
  for (int64_t entry = 0; entry < entry_count; ++entry) faults[entry] = {entry, reason};
  return AttachEntryErrors({GetReasonTraits(reason).code, message}, faults);
}

}  // namespace attnd
