#include "server/transport/grpc/call_slots.h"

#include "absl/strings/str_format.h"
#include "server/transport/request_memory.h"

namespace attnd {

CallSlots::Slot::~Slot() {
  const MutexLock lock(slots_.mutex_);
  slots_.ReleaseSlot(*this);
}

absl::Status CallSlots::Slot::Acquire(const std::string& tenant, int64_t capacity,
                                      Clock::time_point now) {
  const MutexLock lock(slots_.mutex_);
  while (!slots_.usage_.TryAdd(tenant, 1, capacity)) {
    if (slots_.EvictIdleCall(tenant, now)) continue;
    return QueueFullError(
        absl::StrFormat("the server has %d open calls of at most %d, %d of them from this tenant",
                        slots_.held_slots_.size(), capacity, slots_.usage_.GetUsage(tenant)));
  }
  tenant_ = tenant;
  position_ = slots_.held_slots_.insert(slots_.held_slots_.end(), this);
  return absl::OkStatus();
}

void CallSlots::Slot::MarkIdle(Clock::time_point now) {
  const MutexLock lock(slots_.mutex_);
  idle_since_ = now;
  // Moving the slot to the back keeps the idle calls in the order in which they became idle.
  if (position_)
    slots_.held_slots_.splice(slots_.held_slots_.end(), slots_.held_slots_, *position_);
}

bool CallSlots::Slot::MarkBusy() {
  const MutexLock lock(slots_.mutex_);
  idle_since_.reset();
  return position_.has_value();
}

// A tenant may evict only its own calls and those of tenants that hold more slots, so that a heavy
// user cannot evict a light one.
bool CallSlots::EvictIdleCall(const std::string& tenant, Clock::time_point now) {
  const int64_t tenant_call_count = usage_.GetUsage(tenant);
  for (Slot* slot : held_slots_) {
    if (!slot->idle_since_ || now - *slot->idle_since_ < kMinIdleTime) continue;
    if (slot->tenant_ != tenant && usage_.GetUsage(slot->tenant_) <= tenant_call_count) continue;
    ReleaseSlot(*slot);
    slot->on_eviction_();
    return true;
  }
  return false;
}

void CallSlots::ReleaseSlot(Slot& slot) {
  if (!slot.position_) return;
  held_slots_.erase(*slot.position_);
  slot.position_.reset();
  usage_.Subtract(slot.tenant_, 1);
}

}  // namespace attnd
