// The client's state for one block pool on a server, which a BlockPool and its plans share.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/session.h"

namespace attnd {

// Thread-safe.
class ClientBlockPool {
 public:
  // Starts renewing the pool's lease.
  ClientBlockPool(std::shared_ptr<Session> owning_session,
                  std::shared_ptr<const ModelSpec> model_spec, std::vector<BlockGroup> block_groups,
                  BlockPoolInfo pool_info);
  ~ClientBlockPool() { ReleaseInBackground(); }

  // Returns NOT_FOUND once this client has released the pool, and otherwise the session's service.
  absl::StatusOr<Service*> GetReadyService() const;
  // Takes the error of a call on the pool, and returns the error for the caller. `writes_slots` is
  // whether the call had K and V, or copied slots. Such a call has no version check, so it could
  // overwrite newer tokens if the server ran it late. If that is possible, this releases the pool.
  absl::Status HandleCallError(const absl::Status& status, bool writes_slots);
  // Stops renewing the lease and queues the release. Later calls do nothing.
  void ReleaseInBackground() { MarkReleased(State::kReleased); }

  uint64_t GeneratePlanId() { return next_plan_id_++; }

  const std::shared_ptr<Session> session;
  const std::shared_ptr<const ModelSpec> spec;
  const std::vector<BlockGroup> groups;
  const BlockPoolInfo info;

 private:
  enum class State : uint8_t { kReserved, kReleased, kReleasedAfterUnansweredWrite };

  void MarkReleased(State new_state);

  std::atomic<State> state_ = State::kReserved;
  // Only this client has the pool's handle, so a counter is unique.
  std::atomic<uint64_t> next_plan_id_ = 1;
};

}  // namespace attnd
