#include "client/cli/commands/verify.h"

#include <algorithm>
#include <map>
#include <random>

#include "common/random_id.h"
#include "common/status.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/random_tensor.h"

namespace attnd {
namespace {

// A sequence on the server, with a local copy of its K and V for the reference to read.
struct MirroredSequence {
  Sequence sequence;
  std::vector<float> k;
  std::vector<float> v;
};

// Appends `tokens` to `buffer`, and returns a view of the whole buffer.
TensorView AppendTokens(std::vector<float>& buffer, const TensorView& tokens) {
  buffer.append_range(ToFloats(tokens));
  const int64_t head_count = tokens.shape.heads;
  const int64_t dim = tokens.shape.dim;
  return TensorView::Dense(buffer.data(), DataType::kF32,
                           {std::ssize(buffer) / (head_count * dim), head_count, dim});
}

// A fixed series of steps on a one-layer model, with inputs from a fixed seed.
class VerifyScenario {
 public:
  // `expected_outputs` caches the reference's outputs. Run fills it if it is empty.
  VerifyScenario(Model model, LayerSpec layer, std::vector<double>& expected_outputs)
      : model_(std::move(model)), layer_(std::move(layer)), expected_outputs_(expected_outputs) {}

  // Returns the relative error over the outputs of all steps.
  absl::StatusOr<double> Run() {
    ATTND_ASSIGN_OR_RETURN(Sequence parent_sequence, model_.OpenSequence());
    MirroredSequence parent{std::move(parent_sequence)};
    ATTND_RETURN_IF_ERROR(RunStep(Phase::kPrefill, {&parent}, {333}));

    ATTND_ASSIGN_OR_RETURN(Sequence child_sequence, parent.sequence.Fork());
    MirroredSequence child{std::move(child_sequence), parent.k, parent.v};
    constexpr int64_t kTruncatedLength = 300;
    ATTND_RETURN_IF_ERROR(child.sequence.Truncate(kTruncatedLength));
    child.k.resize(kTruncatedLength * layer_.kv_heads * layer_.qk_dim);
    child.v.resize(kTruncatedLength * layer_.kv_heads * layer_.v_dim);

    ATTND_RETURN_IF_ERROR(RunStep(Phase::kPrefill, {&parent, &child}, {5, 70}));
    for (int step_index = 0; step_index < 32; ++step_index)
      ATTND_RETURN_IF_ERROR(RunStep(Phase::kDecode, {&parent, &child}, {1, 1}));
    return ComputeRelativeError(actual_outputs_, expected_outputs_);
  }

 private:
  // Appends token_counts[i] random tokens to batch[i], and records the outputs.
  absl::Status RunStep(Phase phase, const std::vector<MirroredSequence*>& batch,
                       const std::vector<int64_t>& token_counts) {
    const int64_t total_tokens = std::ranges::fold_left(token_counts, int64_t{0}, std::plus());
    const auto make_input = [&](int64_t head_count, int64_t dim) {
      return MakeRandomTensor(DataType::kF32, {total_tokens, head_count, dim}, random_);
    };
    const Tensor q = make_input(layer_.q_heads, layer_.qk_dim);
    const Tensor k = make_input(layer_.kv_heads, layer_.qk_dim);
    const Tensor v = make_input(layer_.kv_heads, layer_.v_dim);
    Tensor out(DataType::kF32, {total_tokens, layer_.q_heads, layer_.v_dim});
    StepArgs args{phase, 0, {}, token_counts, q, k, v, {out.mutable_view()}};
    if (layer_.v_from_k) args.v.reset();

    int64_t first_token = 0;
    for (size_t i = 0; i < batch.size(); first_token += token_counts[i++]) {
      const auto slice_entry = [&](const Tensor& tensor) {
        return tensor.view().Tokens(first_token, token_counts[i]);
      };
      args.sequences.push_back(&batch[i]->sequence);
      const TensorView keys = AppendTokens(batch[i]->k, slice_entry(k));
      const TensorView values = AppendTokens(batch[i]->v, slice_entry(v));
      if (should_run_reference_)
        expected_outputs_.append_range(
            ComputeReferenceAttention(layer_, slice_entry(q), keys, values).out);
    }
    ATTND_RETURN_IF_ERROR(model_.Run(args).status());
    AppendTokens(actual_outputs_, out);
    return absl::OkStatus();
  }

  Model model_;
  LayerSpec layer_;
  std::mt19937 random_{1};
  std::vector<float> actual_outputs_;
  std::vector<double>& expected_outputs_;
  const bool should_run_reference_ = expected_outputs_.empty();
};

}  // namespace

absl::Status VerifyServer(const Client& client,
                          const std::function<void(const VerifyResult&)>& on_result) {
  const std::pair<const char*, Layer> layers[] = {
      {"full", {.q_heads = 8, .kv_heads = 2, .qk_dim = 128}},
      {"window", {.q_heads = 6, .kv_heads = 2, .qk_dim = 72, .v_dim = 64, .window = 100}},
      {"variants",
       {.q_heads = 3,
        .kv_heads = 1,
        .qk_dim = 64,
        .chunk = 160,
        .softcap = 2,
        .alibi_slopes = AlibiSlopes(3),
        .sinks = {-1, 0, 2}}},
      {"latent", {.q_heads = 7, .kv_heads = 1, .qk_dim = 160, .v_dim = 128, .v_from_k = true}}};
  // The inputs are the same for every cache type, so the slow reference runs once for each layer.
  std::map<std::string, std::vector<double>> expected_outputs;
  for (const DataType kv_type : kCacheTypes) {
    for (const auto& [layer_name, layer] : layers) {
      ATTND_ASSIGN_OR_RETURN(const LayerSpec spec, LayerSpec::Resolve(layer, kv_type));
      const std::string model_name = "verify-" + GenerateRandomId();
      ATTND_ASSIGN_OR_RETURN(Model model, client.CreateModel({model_name, {layer}, kv_type}));
      const absl::StatusOr<double> error =
          VerifyScenario(std::move(model), spec, expected_outputs[layer_name]).Run();
      ATTND_RETURN_IF_ERROR(client.DeleteModel(model_name));
      ATTND_RETURN_IF_ERROR(error.status());
      on_result({.name = absl::StrCat(GetTypeName(kv_type), " ", layer_name),
                 .error = *error,
                 .error_bound = GetErrorBounds(spec).against_inputs});
    }
  }
  return absl::OkStatus();
}

}  // namespace attnd
