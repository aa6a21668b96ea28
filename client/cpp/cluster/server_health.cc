#include "client/cpp/cluster/server_health.h"

#include <algorithm>

#include "common/status.h"
#include "proto/api/entry_error.h"

namespace attnd {
namespace {

// A refused connection fails immediately, and an unroutable address after about 3 s.
constexpr std::chrono::seconds kSlowFailureThreshold{1};
constexpr std::chrono::seconds kMinProbeInterval{1};

bool IsConnectivityError(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace

absl::StatusOr<ServerInfo> ServerHealth::ProbeOnce() {
  const TimePoint start_time = std::chrono::steady_clock::now();
  absl::StatusOr<ServerInfo> info = probe_service_->GetInfo();
  if (absl::IsCancelled(info.status())) return info;
  if (info.ok()) lease_duration_ = info->lease;
  if (!IsConnectivityError(info.status())) {
    is_unresponsive_ = false;
    RecordSuccess();
    return info;
  }
  const TimePoint now = std::chrono::steady_clock::now();
  is_unresponsive_ =
      absl::IsDeadlineExceeded(info.status()) || now - start_time > kSlowFailureThreshold;
  last_failed_probe_time_ = now;
  // Only the first failure of an outage sets its start time.
  TimePoint expected = TimePoint::max();
  unreachable_since_.compare_exchange_strong(expected, now);
  return info;
}

absl::StatusOr<ServerInfo> ServerHealth::Probe() {
  absl::StatusOr<ServerInfo> info = ProbeOnce();
  if (is_unresponsive_) StartBackgroundProbe();
  return info;
}

void ServerHealth::StartBackgroundProbe() {
  const TimePoint now = std::chrono::steady_clock::now();
  const MutexLock lock(mutex_);
  if (is_probing_ || (now < next_probe_time_ && !is_unresponsive_)) return;
  is_probing_ = true;
  next_probe_time_ = now + kMinProbeInterval;
  probe_thread_ = std::jthread(
      [this](const std::stop_token& stop_token) { ProbeWhileUnresponsive(stop_token); });
}

void ServerHealth::ProbeWhileUnresponsive(const std::stop_token& stop_token) {
  const CancellationScope scope([&] { return stop_token.stop_requested(); });
  while (true) {
    const TimePoint start_time = std::chrono::steady_clock::now();
    ProbeOnce().IgnoreError();
    {
      const MutexLock lock(mutex_);
      is_probing_ = is_unresponsive_ && !stop_token.stop_requested();
      if (!is_probing_) return;
    }
    std::this_thread::sleep_until(start_time + kCancellationPollInterval);
  }
}

bool ServerHealth::ConfirmOutage(const absl::Status& status) {
  return IsConnectivityError(status) && IsConnectivityError(Probe().status());
}

absl::Status ServerHealth::MakeOutageError(const absl::Status& cause) const {
  const TimePoint last_failure_time = last_failed_probe_time_;
  const std::chrono::duration<double> outage_duration =
      last_failure_time - std::min(last_failure_time, unreachable_since_.load());
  const bool is_transient =
      outage_duration <= std::min(kMaxTransientOutage, lease_duration_.load());
  const Fault entry_error{0, Reason::kServerLost};
  return AttachEntryErrors(
      {is_transient ? absl::StatusCode::kUnavailable : absl::StatusCode::kDataLoss,
       absl::StrFormat(
           "the server at %s is unreachable (first detected %.1f s ago); %sopen a new sequence and "
           "prefill again (%s)",
           EscapeForMessage(address_), outage_duration.count(), is_transient ? "retry, or " : "",
           cause.message())},
      {&entry_error, 1});
}

}  // namespace attnd
