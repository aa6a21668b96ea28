#include "client/cli/bench/workload_runner.h"

#include <algorithm>
#include <random>

#include "common/random_id.h"
#include "common/status.h"
#include "kernels/reference/random_tensor.h"

namespace attnd {
namespace {

using CallKind = Workload::CallKind;

// The default total size of the copies: four times the last-level cache that a few cores share.
constexpr int64_t kColdWorkingSetBytes = 128 << 20;
constexpr int64_t kMaxDefaultCopyCount = 256;

// Adds `count` sequences to `sequences`, each with one reserved page.
absl::Status OpenOnePageSequences(Model& model, int64_t count, std::vector<Sequence>& sequences) {
  for (int64_t i = 0; i < count; ++i) {
    ATTND_ASSIGN_OR_RETURN(Sequence sequence, model.OpenSequence());
    ATTND_RETURN_IF_ERROR(sequences.emplace_back(std::move(sequence)).Reserve(1));
  }
  return absl::OkStatus();
}

}  // namespace

double ComputeMedian(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

absl::StatusOr<WorkloadRunner> WorkloadRunner::Create(const Client& client,
                                                      const Workload& workload) {
  ATTND_ASSIGN_OR_RETURN(const LayerSpec layer,
                         LayerSpec::Resolve(workload.layer, workload.kv_type));
  // Lengths do not decrease after sequence 1, so the shortest is one of the first two.
  const int64_t min_cached_tokens =
      Min(workload.GetQueryPositions(0).begin, workload.GetQueryPositions(1).begin);
  ATTND_RETURN_IF_ERROR(CheckRange("shared", workload.shared_prefix_tokens, 0, min_cached_tokens));
  ATTND_ASSIGN_OR_RETURN(Model model, client.CreateModel({.name = "bench-" + GenerateRandomId(),
                                                          .layers = {workload.layer},
                                                          .kv_type = workload.kv_type}));
  WorkloadRunner runner(client, workload, layer, std::move(model));
  if (absl::Status status = runner.CreateCopies(); !status.ok()) {
    runner.DeleteModel().IgnoreError();
    return status;
  }
  return runner;
}

absl::Status WorkloadRunner::CreateCopies() {
  ATTND_ASSIGN_OR_RETURN(copies_.emplace_back().tensors,
                         MakeWorkloadTensors(client_, workload_, layer_));
  // An append does not read the cached tokens, but they occupy the KV cache. Counting a quarter of
  // them limits the number of copies, so that all of them fit.
  const int64_t unread_tokens = workload_.call_kind == CallKind::kAppend
                                    ? workload_.sequence_count * workload_.cached_tokens
                                    : 0;
  const int64_t bytes_per_copy = copies_[0].tensors.bytes() +
                                 (CountAccessedTokens() + unread_tokens / 4) * layer_.token_bytes();
  const int64_t default_count =
      Min(kMaxDefaultCopyCount,
          CeilDiv(kColdWorkingSetBytes, bytes_per_copy * Max(1, workload_.client_count)));
  const int64_t target_count = workload_.copy_count > 0 ? workload_.copy_count : default_count;
  while (copy_count() < target_count) {
    ATTND_ASSIGN_OR_RETURN(copies_.emplace_back().tensors, CloneTensors());
  }
  return workload_.call_kind == CallKind::kStateless ? absl::OkStatus() : CreateSequences();
}

absl::StatusOr<WorkloadTensors> WorkloadRunner::CloneTensors() const {
  return MakeWorkloadTensors(client_, workload_, layer_, &copies_[0].tensors);
}

absl::Status WorkloadRunner::CreateSequences() {
  ATTND_ASSIGN_OR_RETURN(const ServerInfo info, client_.GetInfo());
  // Every page is filled with the same K and V.
  std::mt19937 random(2);
  const DataType type = workload_.tensor_type();
  Tensor k = MakeRandomTensor(type, {info.page_tokens, layer_.kv_heads, layer_.qk_dim}, random);
  AddKeyBias(k.mutable_view(), workload_.key_bias);
  const Tensor v =
      MakeRandomTensor(type, {info.page_tokens, layer_.kv_heads, layer_.v_dim}, random);

  // Placeholder sequences hold one page each. One is released, in random order, before each page
  // is appended, which scatters the real pages as in a server that has run for a long time.
  std::vector<Sequence> placeholders;
  ATTND_RETURN_IF_ERROR(OpenOnePageSequences(
      model_, copy_count() * (CountAccessedTokens() / info.page_tokens), placeholders));
  ATTND_RETURN_IF_ERROR(
      OpenOnePageSequences(model_, workload_.idle_sequence_count, idle_sequences_));
  std::ranges::shuffle(placeholders, random);

  const auto append_tokens = [&](Sequence& sequence, int64_t remaining_count) {
    for (; remaining_count > 0; remaining_count -= info.page_tokens) {
      if (!placeholders.empty()) placeholders.pop_back();
      const int64_t token_count = std::min(info.page_tokens, remaining_count);
      StepArgs args{
          .phase = Phase::kPrefill, .sequences = {&sequence}, .k = k.view().Tokens(0, token_count)};
      if (!layer_.v_from_k) args.v = v.view().Tokens(0, token_count);
      ATTND_RETURN_IF_ERROR(model_.Run(args).status());
    }
    return absl::OkStatus();
  };
  const int64_t prefix_tokens = workload_.shared_prefix_tokens;
  for (DataCopy& copy : copies_) {
    ATTND_ASSIGN_OR_RETURN(Sequence parent, model_.OpenSequence());
    ATTND_RETURN_IF_ERROR(append_tokens(parent, prefix_tokens));
    for (int64_t i = 0; i < workload_.sequence_count; ++i) {
      ATTND_ASSIGN_OR_RETURN(Sequence sequence, parent.Fork());
      ATTND_RETURN_IF_ERROR(
          append_tokens(sequence, workload_.GetQueryPositions(i).begin - prefix_tokens));
      copy.sequences.push_back(std::move(sequence));
    }
  }
  return absl::OkStatus();
}

absl::Status WorkloadRunner::SwitchClient(const Client& client) {
  client_ = client;
  ATTND_ASSIGN_OR_RETURN(model_, client.GetModel(model_.spec().name));
  for (DataCopy& copy : copies_) {
    ATTND_ASSIGN_OR_RETURN(copy.tensors, CloneTensors());
    for (Sequence& sequence : copy.sequences) {
      ATTND_ASSIGN_OR_RETURN(sequence, model_.Adopt(sequence.Detach()));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<StepTimes> WorkloadRunner::RunStep() {
  DataCopy& copy = copies_[++step_count_ % copies_.size()];
  const WorkloadTensors& tensors = copy.tensors;
  if (workload_.call_kind == CallKind::kStateless) return RunStatelessCall(tensors);
  StepArgs args{.phase = workload_.new_tokens == 1 ? Phase::kDecode : Phase::kPrefill,
                .k = tensors.k};
  if (!layer_.v_from_k) args.v = tensors.v;
  if (workload_.call_kind == CallKind::kStep) {
    args.q = tensors.q;
    args.output = {tensors.out};
    if (workload_.layer.sinks_per_step) args.sinks.assign(layer_.q_heads, 1);
  }
  for (int64_t i = 0; i < workload_.sequence_count; ++i) {
    args.sequences.push_back(&copy.sequences[i]);
    args.counts.push_back(workload_.GetQueryPositions(i).size());
    if (!workload_.is_tree) continue;
    // The nodes are in binary heap order. The root's parent is -1.
    std::vector<int64_t>& parents = args.layouts.emplace_back().parents;
    for (int64_t node = 0; node < args.counts.back(); ++node) parents.push_back((node + 1) / 2 - 1);
  }
  copy.added_tokens += workload_.new_tokens;
  return model_.Run(args);
}

absl::StatusOr<StepTimes> WorkloadRunner::RunStatelessCall(const WorkloadTensors& tensors) const {
  // Views [batch_size * tokens, heads, dim] as [batch_size, tokens, heads, dim].
  const auto unflatten_batch = [batch_size =
                                    workload_.sequence_count](const MutableTensorView& tensor) {
    return BatchedTensorView::Dense(
        tensor.data, tensor.type, batch_size,
        {tensor.shape.tokens / batch_size, tensor.shape.heads, tensor.shape.dim});
  };
  const Layer& layer = workload_.layer;
  return client_.Attention(
      {.q = unflatten_batch(tensors.q),
       .k = unflatten_batch(tensors.k),
       .v = unflatten_batch(tensors.v),
       .output = {tensors.out},
       .causal = !workload_.mask_type,
       .window_left = layer.window.value_or(0) - 1,
       .mask = workload_.mask_type ? std::optional(BatchedTensorView{tensors.mask}) : std::nullopt,
       .softcap = layer.softcap,
       .alibi_slopes = layer.alibi_slopes,
       .sinks = layer.sinks});
}

absl::Status WorkloadRunner::RollBackSteps(int64_t max_added_tokens) {
  DataCopy& copy = copies_[step_count_ % copies_.size()];
  // A speculation tree must be truncated before the sequence's next step.
  if (copy.added_tokens <= (workload_.is_tree ? 0 : max_added_tokens)) return absl::OkStatus();
  copy.added_tokens = 0;
  for (int64_t i = 0; i < workload_.sequence_count; ++i) {
    ATTND_RETURN_IF_ERROR(copy.sequences[i].Truncate(workload_.GetQueryPositions(i).begin));
  }
  return absl::OkStatus();
}

absl::StatusOr<StepMeasurement> WorkloadRunner::MeasureSteps(
    std::chrono::duration<double> duration) {
  using Seconds = std::chrono::duration<double>;
  std::vector<double> step_seconds;
  std::vector<double> kernel_seconds;
  std::vector<double> overhead_seconds;
  const auto end_time = std::chrono::steady_clock::now() + duration;
  while (step_seconds.size() < 3 || std::chrono::steady_clock::now() < end_time) {
    const auto start_time = std::chrono::steady_clock::now();
    ATTND_ASSIGN_OR_RETURN(const StepTimes times, RunStep());
    step_seconds.push_back(Seconds(std::chrono::steady_clock::now() - start_time).count());
    kernel_seconds.push_back(Seconds(times.kernel).count());
    overhead_seconds.push_back(step_seconds.back() - kernel_seconds.back());
    ATTND_RETURN_IF_ERROR(RollBackSteps());
  }
  double pair_count = 0;
  if (workload_.call_kind != CallKind::kAppend) {
    for (int64_t i = 0; i < workload_.sequence_count; ++i)
      pair_count += static_cast<double>(layer_.CountVisiblePairs(workload_.GetQueryPositions(i)));
  }
  const int64_t tensor_bytes = copies_[0].tensors.bytes();
  const int64_t cache_bytes = CountAccessedTokens() * layer_.token_bytes();
  return StepMeasurement{.step_seconds = ComputeMedian(step_seconds),
                         .kernel_seconds = ComputeMedian(kernel_seconds),
                         .overhead_seconds = ComputeMedian(overhead_seconds),
                         .total_bytes = static_cast<double>(tensor_bytes + cache_bytes),
                         .tensor_bytes = static_cast<double>(tensor_bytes),
                         .flops = pair_count * static_cast<double>(layer_.pair_flops()),
                         .step_count = std::ssize(step_seconds)};
}

int64_t WorkloadRunner::CountAccessedTokens() const {
  if (workload_.call_kind == CallKind::kStateless) return 0;
  int64_t suffix_token_count = 0;
  Range accessed_prefix;
  for (int64_t i = 0; i < workload_.sequence_count; ++i) {
    const Range queries = workload_.GetQueryPositions(i);
    const Range keys =
        workload_.call_kind == CallKind::kAppend ? queries : layer_.GetVisibleKeys(queries);
    const Range prefix_keys = keys.Intersect({0, workload_.shared_prefix_tokens});
    suffix_token_count += keys.size() - prefix_keys.size();
    accessed_prefix = accessed_prefix.BoundingRange(prefix_keys);
  }
  return suffix_token_count + accessed_prefix.size();
}

absl::Status WorkloadRunner::DeleteModel() {
  copies_.clear();
  idle_sequences_.clear();
  return client_.DeleteModel(model_.spec().name);
}

}  // namespace attnd
