// The Service behind an embedded client. It does for an engine in this process what the transports
// do for a server: it limits request sizes, stages tensors and propagates cancellation.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/transport/transport_hooks.h"
#include "common/thread_pool.h"
#include "server/engine/engine.h"

namespace attnd {

// It is only for the client library's use, which has validated the shapes of all tensors. Every
// call returns only after the engine has finished with it. Thread-safe.
class EmbeddedService final : public Service, public TransportHooks {
 public:
  explicit EmbeddedService(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}

  absl::StatusOr<ServerInfo> GetInfo() override { return engine_->GetInfo(); }
  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) override {
    return engine_->RunModelCall(call);
  }
  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
    return engine_->RunSequenceCall(call);
  }
  absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall& call) override {
    return engine_->RunPrefixCall(call);
  }
  absl::StatusOr<std::string> TransferKv(const KvTransferCall& call) override {
    return engine_->TransferKv(call);
  }
  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& call) override {
    return engine_->RunBlockPoolCall(call);
  }
  StepsResult RunSteps(std::span<const Step> steps) override;
  absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override;

  int64_t GetChunkBytes(const Step& /*step*/) override { return kMaxZeroCopyChunkBytes; }

 private:
  static constexpr size_t kMaxCallThreads = 64;

  absl::StatusOr<StepTimes> RunStep(Step step);
  // Runs a call with `token_count` tokens, and cancels it if the calling thread is cancelled.
  absl::StatusOr<StepTimes> RunCancellably(
      int64_t token_count, absl::FunctionRef<absl::StatusOr<StepReport>(const CallContext&)> call);

  const std::unique_ptr<Engine> engine_;
  ThreadPool call_threads_{kMaxCallThreads};
};

}  // namespace attnd
