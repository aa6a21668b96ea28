// A model with easily predicted outputs, for tests of cache and sequence state. Q and K are zero,
// so attention is uniform, and each output is the mean of the V values that its query attends to.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "attnd/client.h"
#include "server/engine/engine.h"
#include "tests/support/backends.h"
#include "tests/support/tensors.h"

namespace attnd::test {

inline constexpr int64_t kPageTokens = 16;
inline constexpr int64_t kPoolBytes = 256 << 10;
// The pool's capacity for a one-layer model. A page holds 16 tokens of 64 + 64 f32 values, or 8
// KiB, so the pool has 32 pages.
inline constexpr int64_t kPoolTokens = 512;

inline Layer MakeMeanLayer(std::optional<int64_t> window = std::nullopt) {
  return {.q_heads = 1, .kv_heads = 1, .qk_dim = 64, .window = window};
}

inline ModelSpec MakeMeanModel(std::vector<Layer> layers = {MakeMeanLayer()},
                               int64_t rollback_tokens = 0) {
  return {.name = "mean",
          .layers = std::move(layers),
          .kv_type = DataType::kF32,
          .rewind = rollback_tokens};
}

// Creates a backend whose pool is filled with NaN, which exposes any use of unwritten memory.
inline std::unique_ptr<Backend> MakeSmallBackend(const BackendChoice& choice = {"cpu"},
                                                 int64_t pool_bytes = kPoolBytes) {
  auto backend = choice.CreateBackend(
      {.pool_bytes = pool_bytes, .page_tokens = kPageTokens, .thread_count = 2});
  FillWithNan(*backend, 0, pool_bytes);
  return backend;
}

// The tensors of a step that appends one token for each of `values`. Every element of token t's V
// is values[t].
struct MeanTensors {
  explicit MeanTensors(const std::vector<float>& values)
      : zeros(MakeFilledTensor(std::ssize(values), 0)),
        v(MakePerTokenTensor(values)),
        out(MakeFilledTensor(std::ssize(values), -1)) {}

  // Returns a step that refers to these tensors, which must outlive it.
  Step ToStep(std::vector<StepEntry> entries, int64_t layer = 0, const std::string& step_id = "") {
    return {Phase::kDecode,      "mean", layer, step_id, std::move(entries), zeros, zeros, v,
            {out.mutable_view()}};
  }

  Tensor zeros;  // Used as both Q and K.
  Tensor v;
  Tensor out;
};

// Appends one token for each of `values` to `layer`, and returns each token's output.
// `token_counts` gives each sequence's number of tokens. If it is empty, a single sequence takes
// all the tokens, and several sequences take one each.
inline absl::StatusOr<std::vector<float>> RunPrefill(const Model& model,
                                                     std::vector<Sequence*> sequences,
                                                     const std::vector<float>& values,
                                                     int64_t layer = 0,
                                                     std::vector<int64_t> token_counts = {}) {
  MeanTensors tensors(values);
  const auto result = model.Run({Phase::kPrefill,
                                 layer,
                                 std::move(sequences),
                                 std::move(token_counts),
                                 tensors.zeros,
                                 tensors.zeros,
                                 tensors.v,
                                 {tensors.out.mutable_view()}});
  if (!result.ok()) return result.status();
  return GetRowValues(tensors.out);
}

// Like RunPrefill, but bypasses the client library, to test steps that it would never send.
inline absl::StatusOr<std::vector<float>> RunRawStep(Service& service,
                                                     std::vector<StepEntry> entries,
                                                     const std::vector<float>& values,
                                                     int64_t layer = 0,
                                                     const std::string& step_id = "") {
  MeanTensors tensors(values);
  const Step step = tensors.ToStep(std::move(entries), layer, step_id);
  if (absl::Status status = service.RunSteps({&step, 1}).status; !status.ok()) return status;
  return GetRowValues(tensors.out);
}

inline SequenceInfo GetSequenceInfo(Service& service, const std::string& handle) {
  return ValueOrDie(service.RunSequenceCall(GetCall{{handle}})).at(0);
}

inline std::vector<Reason> GetErrorReasons(const absl::Status& status) {
  std::vector<Reason> reasons;
  for (const Fault& fault : FaultsOf(status)) reasons.push_back(fault.reason);
  return reasons;
}

// An in-process engine, a client that is connected to it, and one model.
struct MeanServer {
  explicit MeanServer(const ModelSpec& spec = MakeMeanModel(),
                      std::unique_ptr<Backend> backend = MakeSmallBackend(),
                      EngineOptions options = {})
      : engine(std::make_shared<Engine>(std::move(backend), std::move(options))),
        client(ValueOrDie(Client::Over(engine))),
        model(ValueOrDie(client.CreateModel(spec))) {}

  Sequence OpenSequence() const { return ValueOrDie(model.OpenSequence()); }
  int64_t CountUsedPages() const { return ValueOrDie(client.GetInfo()).used_pages; }

  std::shared_ptr<Engine> engine;
  Client client;
  Model model;
};

}  // namespace attnd::test
