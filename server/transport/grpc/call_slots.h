// Bounds the number of open gRPC calls, in total and per tenant.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "common/mutex.h"
#include "server/transport/tenant_counter.h"

namespace attnd {

// Each open call holds one slot. If no slot is free, a new call evicts the call that has been idle
// longest, where idle means waiting for a request. Thread-safe.
class CallSlots {
 public:
  using Clock = std::chrono::steady_clock;

  // A stream that has been idle for less than this is probably between two steps, and is not
  // evicted.
  static constexpr std::chrono::milliseconds kMinIdleTime{100};

  // One call's slot, which it holds from Acquire until it is evicted or destroyed.
  class Slot {
   public:
    // `on_eviction` must end the call. Another thread runs it with CallSlots' mutex held.
    Slot(CallSlots& slots, std::function<void()> on_eviction)
        : slots_(slots), on_eviction_(std::move(on_eviction)) {}
    Slot(const Slot&) = delete;
    Slot& operator=(const Slot&) = delete;
    ~Slot();

    // `capacity` bounds the number of open calls, including this one. The error's reason is
    // QUEUE_FULL.
    absl::Status Acquire(const std::string& tenant, int64_t capacity,
                         Clock::time_point now = Clock::now());
    // Marks the call as waiting for a request. It may be evicted until MarkBusy.
    void MarkIdle(Clock::time_point now = Clock::now());
    // Returns false if the call has been evicted.
    bool MarkBusy();

   private:
    friend class CallSlots;

    CallSlots& slots_;
    const std::function<void()> on_eviction_;
    // `slots_.mutex_` guards the members below. They are not annotated, because Clang cannot infer
    // that every slot in `held_slots_` refers to the same CallSlots.
    std::string tenant_;
    std::optional<std::list<Slot*>::iterator> position_;  // Set while the slot is held.
    std::optional<Clock::time_point> idle_since_;
  };

 private:
  // Returns false if `tenant` may evict no call.
  bool EvictIdleCall(const std::string& tenant, Clock::time_point now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseSlot(Slot& slot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::list<Slot*> held_slots_ ABSL_GUARDED_BY(mutex_);
  TenantCounter usage_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd
