#include "server/transport/request_memory.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "common/status.h"
#include "proto/api/entry_error.h"
#include "server/transport/process_limits.h"

namespace attnd {
namespace {

// A reply is overdue after one second plus its transfer time at 100 MB/s.
constexpr std::chrono::seconds kReplyBaseTimeout{1};
constexpr std::chrono::nanoseconds kReplyTimeoutPerByte{10};
// How long a call waits for the replies that it cancelled to release their memory.
constexpr std::chrono::milliseconds kCancellationTimeout{100};

}  // namespace

RequestMemoryBudget::Reservation::~Reservation() {
  if (counted_bytes_ == 0) return;
  const MutexLock lock(budget_.mutex_);
  if (!reply_.has_value()) {
    budget_.running_bytes_ -= counted_bytes_;
    return;
  }
  budget_.reply_bytes_ -= counted_bytes_;
  budget_.unsent_replies_.erase(*reply_);
  budget_.reply_released_.notify_all();
}

absl::Status RequestMemoryBudget::Reservation::Add(int64_t added_bytes) {
  const int64_t new_bytes = reserved_bytes_ + added_bytes;
  if (new_bytes > budget_.single_call_bytes_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the call needs %d bytes, and the limit for one call is %d; split it, or raise "
        "--queue_size",
        new_bytes, budget_.single_call_bytes_));
  }
  if (new_bytes > kMaxUncountedBytes) {
    ATTND_RETURN_IF_ERROR(budget_.GrowRunningCall(
        counted_bytes_, new_bytes, is_continuation_ || new_bytes <= kMaxSmallCallBytes));
    counted_bytes_ = new_bytes;
  }
  reserved_bytes_ = new_bytes;
  return absl::OkStatus();
}

void RequestMemoryBudget::Reservation::ReplaceWithReply(int64_t reply_bytes,
                                                        std::function<void()> cancel) {
  if (counted_bytes_ == 0 && reply_bytes <= kMaxUncountedBytes) return;
  const MutexLock lock(budget_.mutex_);
  budget_.running_bytes_ -= std::exchange(counted_bytes_, 0);
  if (reply_bytes <= kMaxUncountedBytes) return;
  // A reply cannot be rejected, because its call has already taken effect.
  counted_bytes_ = reply_bytes;
  budget_.reply_bytes_ += reply_bytes;
  if (budget_.running_bytes_ + budget_.reply_bytes_ > budget_.max_total_bytes_)
    budget_.CancelOverdueReplies();
  const Clock::time_point overdue_time =
      Clock::now() + kReplyBaseTimeout + reply_bytes * kReplyTimeoutPerByte;
  reply_ = budget_.unsent_replies_.insert(budget_.unsent_replies_.end(),
                                          UnsentReply{overdue_time, std::move(cancel)});
}

absl::Status RequestMemoryBudget::GrowRunningCall(int64_t old_bytes, int64_t new_bytes,
                                                  bool can_use_headroom) {
  MutexLock lock(mutex_);
  const auto fits_beside = [&](int64_t other_bytes, int64_t limit) {
    // A call that exceeds the limit is admitted when it is alone, or it could never run.
    return other_bytes == 0 || other_bytes + new_bytes <= limit;
  };
  const auto fits_in_queue = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return can_use_headroom || fits_beside(running_bytes_ - old_bytes, queue_bytes_);
  };
  const auto fits_in_total = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return fits_beside(running_bytes_ - old_bytes + reply_bytes_, max_total_bytes_);
  };
  if (fits_in_queue() && !fits_in_total() && CancelOverdueReplies())
    reply_released_.wait_for(lock, kCancellationTimeout, fits_in_total);

  const int64_t other_call_bytes = running_bytes_ - old_bytes;
  if (!fits_in_queue() || !fits_in_total()) {
    return QueueFullError(absl::StrFormat(
        "the call needs %d bytes, running calls hold %d of %d, and unread replies hold %d",
        new_bytes, other_call_bytes, queue_bytes_, reply_bytes_));
  }
  // Other calls may not yet have allocated what they reserved, so their bytes are included.
  const int64_t added_bytes = new_bytes - old_bytes;
  if (absl::Status status = CheckAddressSpace(added_bytes + other_call_bytes); !status.ok())
    return other_call_bytes == 0 ? status : QueueFullError(std::string(status.message()));
  running_bytes_ += added_bytes;
  return absl::OkStatus();
}

bool RequestMemoryBudget::CancelOverdueReplies() {
  const Clock::time_point now = Clock::now();
  bool has_cancelled = false;
  for (UnsentReply& reply : unsent_replies_) {
    if (!reply.cancel || now < reply.overdue_time) continue;
    std::exchange(reply.cancel, nullptr)();
    has_cancelled = true;
  }
  return has_cancelled;
}

absl::Status QueueFullError(const std::string& detail) {
  return EntryErrorList::FailAllEntries(1, Reason::kQueueFull,
                                        "the queue is full: " + detail + "; try again");
}

}  // namespace attnd
