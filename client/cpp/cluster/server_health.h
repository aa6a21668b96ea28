// Health checking for one server of a cluster. A *probe* is a GetInfo call with a short timeout.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "client/cpp/cancellation.h"
#include "common/mutex.h"
#include "proto/api/service.h"

namespace attnd {

// A server is *unreachable* from a failed probe until any call succeeds. It is also *unresponsive*
// if that probe was slow to fail. Placement then skips it, and a background thread probes it until
// it either replies or refuses connections. Thread-safe.
class ServerHealth {
 public:
  // `probe_service` must be a connection with a short timeout.
  ServerHealth(std::string address, std::shared_ptr<Service> probe_service)
      : address_(std::move(address)), probe_service_(std::move(probe_service)) {}

  // Runs a probe on this thread, and starts background probing if the server is unresponsive.
  absl::StatusOr<ServerInfo> Probe() ABSL_LOCKS_EXCLUDED(mutex_);
  // Does not block. It starts at most one probe a second, unless the server is unresponsive.
  void StartBackgroundProbe() ABSL_LOCKS_EXCLUDED(mutex_);
  void RecordSuccess() { unreachable_since_ = TimePoint::max(); }

  bool is_unresponsive() const { return is_unresponsive_; }
  bool is_unreachable() const { return unreachable_since_.load() != TimePoint::max(); }

  // Returns whether a call failed with `status` because the server is unreachable. It runs a probe
  // to decide, because a busy server can also drop a call.
  bool ConfirmOutage(const absl::Status& status) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the SERVER_LOST error for a sequence on this server. Its code is UNAVAILABLE at first,
  // and DATA_LOSS once the outage has outlasted kMaxTransientOutage or the server's lease.
  absl::Status MakeOutageError(const absl::Status& cause) const;

 private:
  static constexpr std::chrono::milliseconds kMaxTransientOutage{10'000};

  absl::StatusOr<ServerInfo> ProbeOnce();
  void ProbeWhileUnresponsive(const std::stop_token& stop_token) ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string address_;
  const std::shared_ptr<Service> probe_service_;
  std::atomic<bool> is_unresponsive_ = false;
  std::atomic<TimePoint> unreachable_since_ = TimePoint::max();  // The maximum means reachable.
  std::atomic<TimePoint> last_failed_probe_time_ = TimePoint();
  std::atomic<std::chrono::milliseconds> lease_duration_ = kMaxTransientOutage;

  Mutex mutex_;
  TimePoint next_probe_time_ ABSL_GUARDED_BY(mutex_);
  bool is_probing_ ABSL_GUARDED_BY(mutex_) = false;
  // It is declared last, so that it stops first.
  std::jthread probe_thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd
