#include "client/cpp/transport/connection.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "client/cpp/transport/endpoint.h"
#include "client/cpp/transport/grpc_stream.h"
#include "client/cpp/transport/overload_backoff.h"
#include "client/cpp/transport/shm_channel.h"
#include "client/cpp/transport/transport_hooks.h"
#include "common/mutex.h"
#include "common/status.h"

namespace attnd {
namespace {

// A request chunk of this size uses the kernels efficiently, and lets transfers overlap them.
constexpr int64_t kDefaultChunkBytes = 2 << 20;
// A chunk's output is staged in the shared region, so a chunk may use 1/16 of the region.
constexpr int64_t kChunksPerRegion = 16;
// After a restart, one attempt may find the shared-memory channel closed, and another a gRPC
// stream.
constexpr int kMaxAttempts = 3;
// Idle streams and shared-memory connections count against the server's limits, and take less than
// a millisecond to reopen.
constexpr std::chrono::seconds kIdleTimeout{1};
constexpr std::chrono::milliseconds kMaintenanceInterval{500};

StepTimes DecodeStepTimes(const v1::StreamResponse& response) {
  return {std::chrono::nanoseconds(response.step().queue_ns()),
          std::chrono::nanoseconds(response.step().kernel_ns())};
}

// Steps, stateless attention and sequence calls use the shared-memory channel if possible, and
// otherwise a pooled gRPC stream. The other calls are unary RPCs.
class Connection final : public Service, public TransportHooks {
 public:
  Connection(std::unique_ptr<Endpoint> endpoint, const ConnectOptions& options)
      : endpoint_(std::move(endpoint)),
        timeout_(options.timeout),
        is_shm_enabled_(options.shared_memory),
        maintenance_thread_(
            [this](const std::stop_token& stop_token) { RunMaintenanceLoop(stop_token); }) {}

  absl::StatusOr<ServerInfo> GetInfo() override {
    v1::GetInfoResponse response;
    ATTND_RETURN_IF_ERROR(CallUnaryWithRetry("GetInfo", v1::GetInfoRequest(), response));
    return Decode(response);
  }

  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) override {
    v1::ModelsResponse response;
    const auto call_with_names = [&](const char* method, auto request) {
      for (const std::string& name : call.names) request.add_names(name);
      return CallUnaryWithRetry(method, request, response);
    };
    if (call.operation == ModelCall::Operation::kCreate) {
      v1::CreateModelsRequest request;
      for (const ModelSpec& spec : call.models) Encode(spec, *request.add_models());
      ATTND_RETURN_IF_ERROR(CallUnaryWithRetry("CreateModels", request, response));
    } else if (call.operation == ModelCall::Operation::kGet) {
      ATTND_RETURN_IF_ERROR(call_with_names("GetModels", v1::GetModelsRequest()));
    } else {
      ATTND_RETURN_IF_ERROR(call_with_names("DeleteModels", v1::DeleteModelsRequest()));
    }
    return Decode(response);
  }

  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
    std::vector<SequenceInfo> sequences;
    const bool is_renewal = std::holds_alternative<RenewCall>(call);
    const bool is_idempotent = is_renewal || std::holds_alternative<ReleaseCall>(call);
    absl::Status status = RunCallsWithRetry(
        {1, [&](int64_t, OutgoingCall& outgoing) { Encode(call, outgoing.request); },
         [&](const v1::StreamResponse& response) { sequences = Decode(response.sequences()); }},
        is_idempotent);
    // A server at its stream limit still accepts unary renewals and releases. Without them, leases
    // would expire and memory would stay allocated.
    if (IsQueueFull(status) && is_idempotent) {
      v1::StreamRequest request;
      Encode(call, request);
      v1::SequencesResponse response;
      status = is_renewal ? CallUnaryWithRetry("RenewSequences", request.renew(), response)
                          : CallUnaryWithRetry("ReleaseSequences", request.release(), response);
    }
    ATTND_RETURN_IF_ERROR(status);
    return sequences;
  }

  absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall& call) override {
    v1::PrefixRequest request;
    request.set_model(call.model);
    request.set_holder(call.holder);
    Encode(call.prefix, *request.mutable_prefix());
    v1::PrefixResponse response;
    ATTND_RETURN_IF_ERROR(CallUnaryWithRetry(
        kPrefixMethods[static_cast<int>(call.operation)].second, request, response));
    return response.tokens();
  }

  absl::StatusOr<std::string> TransferKv(const KvTransferCall& call) override {
    v1::RecordsResponse response;
    if (call.is_import) {
      v1::ImportTokensRequest request;
      EncodeKvLocation(call, request);
      request.set_records(call.serialized_kv.data(), call.serialized_kv.size());
      ATTND_RETURN_IF_ERROR(CallUnaryWithRetry("ImportTokens", request, response));
    } else {
      v1::ExportTokensRequest request;
      EncodeKvLocation(call, request);
      request.set_tokens(call.token_count);
      ATTND_RETURN_IF_ERROR(CallUnaryWithRetry("ExportTokens", request, response));
    }
    return std::move(*response.mutable_records());
  }

  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& call) override {
    BlockPoolInfo info;
    const auto encode_call = [&](int64_t, OutgoingCall& outgoing) {
      Encode(call, outgoing.request);
    };
    const auto decode_reply = [&](const v1::StreamResponse& response) {
      info = Decode(response.block_pool());
    };
    ATTND_RETURN_IF_ERROR(RunCallsWithRetry({1, encode_call, decode_reply}));
    return info;
  }

  StepsResult RunSteps(std::span<const Step> steps) override {
    StepsResult result;
    const auto encode_step = [&](int64_t step_index, OutgoingCall& outgoing) {
      Encode(steps[step_index], outgoing);
    };
    const auto record_times = [&](const v1::StreamResponse& response) {
      result.AddSuccess(DecodeStepTimes(response));
    };
    result.status = overload_backoff_.SendUnlessOverloaded(
        steps.empty() ? 0 : steps[0].tensor_bytes(),
        [&] { return RunCallsWithRetry({std::ssize(steps), encode_step, record_times}); });
    return result;
  }

  absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override {
    StepTimes times;
    const auto encode_args = [&](int64_t, OutgoingCall& outgoing) { Encode(args, outgoing); };
    const auto record_times = [&](const v1::StreamResponse& response) {
      times = DecodeStepTimes(response);
    };
    const int64_t tensor_bytes = args.input_bytes() + args.output.out.bytes();
    ATTND_RETURN_IF_ERROR(overload_backoff_.SendUnlessOverloaded(
        tensor_bytes, [&] { return RunCallsWithRetry({1, encode_args, record_times}); }));
    return times;
  }

  int64_t GetChunkBytes(const Step& step) override {
    if (step.tensor_bytes() <= kDefaultChunkBytes) return kDefaultChunkBytes;
    const std::shared_ptr<ShmChannel> channel = GetShmChannel().value_or(nullptr);
    if (channel == nullptr) return kDefaultChunkBytes;
    for (const auto input : {&Step::q, &Step::k, &Step::v, &Step::q_rope, &Step::k_rope}) {
      if (const auto& tensor = step.*input; tensor && !channel->region().ContainsTensor({*tensor}))
        return kDefaultChunkBytes;
    }
    return std::clamp(channel->region().size() / kChunksPerRegion, kDefaultChunkBytes,
                      kMaxZeroCopyChunkBytes);
  }

  bool CanRunAbandonedCalls() override { return true; }

  bool SharesMemory() override { return GetShmChannel().value_or(nullptr) != nullptr; }

  std::shared_ptr<std::byte> AllocateShared(int64_t bytes) override {
    const std::shared_ptr<ShmChannel> channel = GetShmChannel().value_or(nullptr);
    return channel == nullptr ? nullptr : channel->region().Allocate(bytes);
  }

 private:
  struct IdleStream {
    std::unique_ptr<GrpcStream> stream;
    TimePoint idle_since;
  };

  // Every call is safe to repeat, so it is resent if its connection breaks or had broken while
  // idle. An attempt that fails only after the keepalive timeout means an unresponsive server,
  // which may be paused. That case is retried until `timeout_`, and any other up to kMaxAttempts
  // times.
  absl::Status RetryIfDisconnected(absl::FunctionRef<absl::Status()> run_attempt) {
    const TimePoint start_time = std::chrono::steady_clock::now();
    TimePoint attempt_start_time = start_time;
    for (int attempt_count = 1;; ++attempt_count) {
      absl::Status status = run_attempt();
      if (status.ok()) has_connected_ = true;
      if (!absl::IsUnavailable(status) || !has_connected_) return status;
      const TimePoint now = std::chrono::steady_clock::now();
      const bool is_unresponsive =
          now - std::exchange(attempt_start_time, now) > Endpoint::kUnresponsiveTimeout * 0.8;
      if (is_unresponsive && now - start_time >= timeout_) return ReplyTimeoutError(timeout_);
      if (!is_unresponsive && attempt_count >= kMaxAttempts) return status;
      endpoint_->DiscardConnection();
    }
  }

  absl::Status CallUnaryWithRetry(const std::string& method,
                                  const google::protobuf::MessageLite& request,
                                  google::protobuf::MessageLite& response) {
    return RetryIfDisconnected([&] { return endpoint_->CallUnary(method, request, response); });
  }

  // Each attempt sends the calls that are still unanswered. With `is_idempotent`, it does not
  // matter whether a disconnected attempt ran, so the last attempt's status is returned.
  absl::Status RunCallsWithRetry(CallBatch calls, bool is_idempotent = false) {
    absl::Status disconnect_error;
    ATTND_RETURN_IF_ERROR(RetryIfDisconnected([&] {
      absl::Status status = RunCallsOnce(calls);
      if (calls.is_finished()) return absl::OkStatus();
      if (absl::IsUnavailable(status) && !is_idempotent) disconnect_error = status;
      return IsQueueFull(status) && !disconnect_error.ok() ? disconnect_error : status;
    }));
    // The server returns these errors before it checks for a duplicate request. The disconnected
    // attempt may therefore have run, and the caller must be told that the outcome is unknown.
    const bool may_have_run = absl::IsAborted(calls.failure) || IsQueueFull(calls.failure);
    return may_have_run && !disconnect_error.ok() ? disconnect_error : calls.failure;
  }

  // Uses shared memory for as many calls as it can, and a gRPC stream for the rest. It returns
  // transport errors; the server's own error is left in `calls.failure`.
  absl::Status RunCallsOnce(CallBatch& calls) ABSL_LOCKS_EXCLUDED(mutex_) {
    ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<ShmChannel> channel, GetShmChannel());
    absl::Status status = channel != nullptr ? channel->RunCalls(calls) : absl::OkStatus();
    std::unique_ptr<GrpcStream> stream;
    if (status.ok() && !calls.is_finished()) {
      stream = AcquireStream();
      status = stream->RunCalls(calls);
    }
    const MutexLock lock(mutex_);
    if (status.ok() && stream != nullptr)
      idle_streams_.push_back({std::move(stream), std::chrono::steady_clock::now()});
    if (absl::IsUnavailable(status)) {
      // The server may have been replaced by one with different shared-memory settings.
      idle_streams_.clear();
      if (stream == nullptr && shm_channel_ == channel) shm_channel_.reset();
      has_negotiated_shm_ = shm_channel_ != nullptr;
    }
    return endpoint_->AddAddressToError(status);
  }

  // Opens the channel on first use. Returns null if shared memory is disabled or unavailable, and
  // an error if the server did not respond.
  absl::StatusOr<std::shared_ptr<ShmChannel>> GetShmChannel() ABSL_LOCKS_EXCLUDED(mutex_) {
    MutexLock lock(mutex_);
    if (has_negotiated_shm_ || !is_shm_enabled_) return shm_channel_;
    lock.Unlock();
    v1::OpenChannelResponse offer;
    ATTND_RETURN_IF_ERROR(endpoint_->CallUnary("OpenChannel", v1::OpenChannelRequest(), offer));
    const auto new_channel = ShmChannel::Open(std::move(offer), timeout_);
    if (IsTimeoutOrCancellation(new_channel.status())) return new_channel.status();
    lock.Lock();
    if (shm_channel_ == nullptr) shm_channel_ = new_channel.value_or(nullptr);
    has_negotiated_shm_ = true;
    return shm_channel_;
  }

  std::unique_ptr<GrpcStream> AcquireStream() ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    if (idle_streams_.empty()) return endpoint_->OpenStream();
    std::unique_ptr<GrpcStream> stream = std::move(idle_streams_.back().stream);
    idle_streams_.pop_back();
    return stream;
  }

  // Closes idle streams and shared-memory connections, and lets gRPC answer keepalive pings.
  void RunMaintenanceLoop(const std::stop_token& stop_token) ABSL_LOCKS_EXCLUDED(mutex_) {
    std::condition_variable_any stop_condition;
    const auto is_stopping = [&] { return stop_token.stop_requested(); };
    while (true) {
      std::vector<IdleStream> expired_streams;  // They are closed after the lock is released.
      MutexLock lock(mutex_);
      if (stop_condition.wait_for(lock, stop_token, kMaintenanceInterval, is_stopping)) return;
      const TimePoint cutoff = std::chrono::steady_clock::now() - kIdleTimeout;
      while (!idle_streams_.empty() && idle_streams_.front().idle_since < cutoff) {
        expired_streams.push_back(std::move(idle_streams_.front()));
        idle_streams_.pop_front();
      }
      const std::shared_ptr<ShmChannel> channel = shm_channel_;
      lock.Unlock();
      if (channel != nullptr) channel->CloseIdleConnections(cutoff);
      endpoint_->PollSockets();
    }
  }

  const std::unique_ptr<Endpoint> endpoint_;
  const std::chrono::milliseconds timeout_;
  const bool is_shm_enabled_;
  OverloadBackoff overload_backoff_;
  // Until the first success, an unreachable server is not retried.
  std::atomic<bool> has_connected_ = false;

  Mutex mutex_;
  std::deque<IdleStream> idle_streams_ ABSL_GUARDED_BY(mutex_);  // Ordered by `idle_since`.
  std::shared_ptr<ShmChannel> shm_channel_ ABSL_GUARDED_BY(mutex_);
  bool has_negotiated_shm_ ABSL_GUARDED_BY(mutex_) = false;

  std::jthread maintenance_thread_;  // It is declared last, so that it stops first.
};

}  // namespace

absl::StatusOr<std::shared_ptr<Service>> OpenConnection(const std::string& address,
                                                        const ConnectOptions& options) {
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Endpoint> endpoint, Endpoint::Open(address, options));
  return std::make_shared<Connection>(std::move(endpoint), options);
}

absl::StatusOr<Client> Client::Connect(const std::string& address, const ConnectOptions& options) {
  ATTND_ASSIGN_OR_RETURN(std::shared_ptr<Service> connection, OpenConnection(address, options));
  return Over(std::move(connection));
}

}  // namespace attnd
