// An in-process server that tests can observe and inject faults into.
#pragma once

#include <atomic>
#include <memory>

#include "client/cpp/transport/transport_hooks.h"
#include "server/engine/engine.h"

namespace attnd::test {

// Forwards each call to an engine. A test overrides the calls that it observes or makes fail.
class WrappedEngine : public Service, public TransportHooks {
 public:
  explicit WrappedEngine(std::unique_ptr<Backend> backend, EngineOptions options = {})
      : engine(std::move(backend), std::move(options)) {}

  absl::StatusOr<ServerInfo> GetInfo() override {
    return CallUnlessDown([&] { return engine.GetInfo(); });
  }
  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) override {
    return CallUnlessDown([&] { return engine.RunModelCall(call); });
  }
  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override {
    return CallUnlessDown([&] { return engine.RunSequenceCall(call); });
  }
  absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall& call) override {
    return CallUnlessDown([&] { return engine.RunPrefixCall(call); });
  }
  absl::StatusOr<std::string> TransferKv(const KvTransferCall& call) override {
    return CallUnlessDown([&] { return engine.TransferKv(call); });
  }
  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& call) override {
    return CallUnlessDown([&] { return engine.RunBlockPoolCall(call); });
  }
  absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override {
    return CallUnlessDown([&] { return engine.RunAttention(args); });
  }
  StepsResult RunSteps(std::span<const Step> steps) override {
    if (is_down) return {MakeUnavailableError()};
    const StepsResult result = engine.RunSteps(steps);
    return should_drop_replies ? StepsResult{MakeUnavailableError()} : result;
  }
  int64_t GetChunkBytes(const Step&) override { return chunk_bytes; }

  Engine engine;
  // The client splits a larger step into requests of this size.
  int64_t chunk_bytes = INT64_MAX;
  // While this is set, every call fails with UNAVAILABLE and does not reach the engine.
  std::atomic<bool> is_down = false;
  // While this is set, steps run and then fail with UNAVAILABLE, as if the reply had been lost.
  std::atomic<bool> should_drop_replies = false;

 private:
  static absl::Status MakeUnavailableError() {
    return absl::UnavailableError("the server is down");
  }

  template <class Function>
  auto CallUnlessDown(Function function) -> decltype(function()) {
    if (is_down) return MakeUnavailableError();
    return function();
  }
};

}  // namespace attnd::test
