#include "client/cpp/cluster/sharded_step.h"

#include <algorithm>
#include <list>
#include <utility>

#include "client/cpp/cluster/merged_output.h"
#include "client/cpp/cluster/step_router.h"
#include "client/cpp/errors.h"
#include "client/cpp/steps/send_step.h"
#include "common/status.h"
#include "proto/api/step_validation.h"

namespace attnd {
namespace {

using ShardedSequences = std::span<ShardedSequence* const>;

// Holds the tensors and the result of one ShardRequest. If the request's tokens are contiguous in
// the full step, its inputs are not copied.
class ShardCall {
 public:
  ShardCall(const Step& full_step, const ShardRequest& request, bool needs_merge)
      : full_step_(full_step), request_(request), needs_merge_(needs_merge) {}

  const ShardRequest& request() const { return request_; }
  const absl::StatusOr<StepTimes>& result() const { return result_; }

  void SendRequest(const Layer& layer) {
    // If results are merged, the sink is added once by the merge, and not by each shard.
    Step step{.phase = full_step_.phase,
              .model = full_step_.model,
              .layer = full_step_.layer,
              .request_id = full_step_.request_id,
              .q = GatherInput(full_step_.q),
              .q_rope = GatherInput(full_step_.q_rope),
              .sinks = full_step_.sinks,
              .omit_sink = full_step_.omit_sink || needs_merge_};
    if (request_.is_owner_request) {
      for (const auto input : {&Step::k, &Step::v, &Step::k_rope})
        step.*input = GatherInput(full_step_.*input);
    }
    if (full_step_.q) step.output = output_ = PrepareOutput();
    std::vector<ClientSequence*> shard_sequences;
    for (const ShardRequest::Entry& entry : request_.entries) {
      step.entries.push_back(entry.step_entry);
      shard_sequences.push_back(entry.shard_sequence);
    }
    Session& session = *request_.server->session;
    const absl::StatusOr<Service*> service = session.GetReadyService();
    result_ = service.ok() ? SendStep(**service, session.transport_hooks(), layer, std::move(step),
                                      shard_sequences)
                           : service.status();
    if (result_.ok()) request_.server->health->RecordSuccess();
  }

  // Adds the output to `merged_output` if that is set, and otherwise copies it to the full step's
  // output. It does nothing if the output was written in place.
  void ScatterOutput(std::optional<MergedOutput>& merged_output) const {
    if (!output_buffer_) return;
    int64_t next_token = 0;
    for (const ShardRequest::Entry& entry : request_.entries) {
      const int64_t token_count = entry.step_entry.tokens;
      const StepOutput source = output_.SliceTokens(next_token, token_count);
      next_token += token_count;
      if (entry.discards_output) continue;
      if (merged_output) {
        merged_output->MergePartial(entry.first_token, source);
        continue;
      }
      const StepOutput destination = full_step_.output.SliceTokens(entry.first_token, token_count);
      CopyTensor(source.out, destination.out);
      if (destination.lse != nullptr)
        std::copy_n(source.lse, destination.lse_bytes() / sizeof(float), destination.lse);
    }
  }

 private:
  // Returns whether the request's tokens are one range of the full step's, with none discarded.
  bool IsContiguous() const {
    int64_t next_token = request_.entries[0].first_token;
    for (const ShardRequest::Entry& entry : request_.entries) {
      if (entry.discards_output || entry.first_token != next_token) return false;
      next_token += entry.step_entry.tokens;
    }
    return true;
  }

  // Returns the request's tokens of one of the full step's input tensors.
  std::optional<TensorView> GatherInput(const std::optional<TensorView>& input) {
    if (!input) return std::nullopt;
    if (IsContiguous()) return input->Tokens(request_.entries[0].first_token, request_.token_count);
    Tensor& buffer = input_buffers_.emplace_back(
        input->type, Shape{request_.token_count, input->shape.heads, input->shape.dim});
    int64_t next_token = 0;
    for (const ShardRequest::Entry& entry : request_.entries) {
      const int64_t token_count = entry.step_entry.tokens;
      CopyTensor(input->Tokens(entry.first_token, token_count),
                 buffer.mutable_view().Tokens(next_token, token_count));
      next_token += token_count;
    }
    return buffer;
  }

  // Returns a slice of the full step's output if possible, and otherwise allocates a buffer.
  StepOutput PrepareOutput() {
    const StepOutput& full_output = full_step_.output;
    if (!needs_merge_ && IsContiguous())
      return full_output.SliceTokens(request_.entries[0].first_token, request_.token_count);
    const Shape shape{request_.token_count, full_output.out.shape.heads, full_output.out.shape.dim};
    if (needs_merge_ || full_output.lse != nullptr) lse_buffer_.resize(shape.tokens * shape.heads);
    const DataType type = needs_merge_ ? DataType::kF32 : full_output.out.type;
    return {output_buffer_.emplace(type, shape).mutable_view(),
            lse_buffer_.empty() ? nullptr : lse_buffer_.data()};
  }

  const Step& full_step_;
  const ShardRequest& request_;
  const bool needs_merge_;
  std::list<Tensor> input_buffers_;
  std::optional<Tensor> output_buffer_;
  std::vector<float> lse_buffer_;
  StepOutput output_;
  absl::StatusOr<StepTimes> result_ = StepTimes();
};

// Returns DATA_LOSS, with an entry error for each lost sequence, if any sequence is lost.
absl::Status CheckNoSequenceIsLost(ShardedSequences sequences) {
  absl::Status first_loss;
  std::vector<Fault> entry_errors;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const absl::Status& loss = sequences[index]->loss_status();
    first_loss.Update(loss);
    if (!loss.ok()) entry_errors.push_back({index, Reason::kServerLost});
  }
  return AttachEntryErrors(first_loss, entry_errors);
}

// Returns a failed call's error, with its entry indices converted to those of the full step. It
// also marks the sequences that the error shows to be lost.
absl::Status MapShardErrors(const ShardCall& call, ShardedSequences sequences) {
  const absl::Status& status = call.result().status();
  const ShardRequest& request = call.request();
  const ClusterServer& server = *request.server;
  if (server.health->ConfirmOutage(status)) return server.health->MakeOutageError(status);
  std::vector<Fault> entry_errors = FaultsOf(status);
  std::erase_if(entry_errors, [&](const Fault& error) {
    return error.entry < 0 || error.entry >= std::ssize(request.entries);
  });
  for (Fault& error : entry_errors) error.entry = request.entries[error.entry].full_entry_index;
  if (IsSequenceLoss(status)) {
    for (const Fault& error : entry_errors) sequences[error.entry]->MarkLost(server, status);
    // An error without entry errors, such as a missing model, affects every shard on the server.
    for (ShardedSequence* sequence : sequences) {
      if (entry_errors.empty() && sequence->HasShardOn(server.address))
        sequence->MarkLost(server, status);
    }
  }
  return AttachEntryErrors(
      {status.code(), absl::StrCat("among the entries sent to ", EscapeForMessage(server.address),
                                   ", ", status.message())},
      entry_errors);
}

// Flushes the sequences' pending changes, and checks each entry's position and version.
absl::Status PrepareSequences(const Step& step, ShardedSequences sequences) {
  for (size_t index = 0; index < sequences.size(); ++index) {
    // Losses are collected below. Any other failure returns now, because each further call could
    // wait for a timeout.
    const absl::Status status = sequences[index]->FlushPendingChanges();
    if (sequences[index]->loss_status().ok())
      ATTND_RETURN_IF_ERROR(AttributeToEntry(status, index));
  }
  ATTND_RETURN_IF_ERROR(CheckNoSequenceIsLost(sequences));
  EntryErrorList errors;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const ShardedSequence& sequence = *sequences[index];
    const bool allows_any_position = sequence.model().layers[step.layer].kv_from_layer.has_value();
    CheckEntryPosition(step, index, {sequence.GetLength(step.layer), sequence.version()},
                       allows_any_position, errors);
  }
  return errors.ToStatus();
}

// Returns the calls of the next round, grouped by server, or nothing if no requests remain. A round
// has at most one cross-shard request for each server, which bounds the memory for partial results.
// `next_request_indices` has each server's progress.
std::vector<std::list<ShardCall>> TakeNextRound(const Step& step, const StepRoute& route,
                                                std::vector<size_t>& next_request_indices) {
  std::vector<std::list<ShardCall>> calls_by_server;
  for (size_t server_index = 0; server_index < route.requests_by_server.size(); ++server_index) {
    const std::vector<ShardRequest>& requests = route.requests_by_server[server_index];
    size_t& request_index = next_request_indices[server_index];
    std::list<ShardCall> calls;
    while (request_index < requests.size()) {
      const ShardRequest& request = requests[request_index++];
      calls.emplace_back(step, request, route.needs_merge);
      if (!request.is_owner_request) break;
    }
    if (!calls.empty()) calls_by_server.push_back(std::move(calls));
  }
  return calls_by_server;
}

// Servers run concurrently, but their results are merged in a fixed order, so the output is
// bitwise reproducible. The returned times are the sum over rounds of the slowest server's.
absl::StatusOr<StepTimes> ExecuteRoute(const Step& step, const StepRoute& route,
                                       ShardedSequences sequences, ServerSet& servers) {
  const Layer& layer = sequences[0]->model().layers[step.layer];
  std::optional<MergedOutput> merged_output;
  if (route.needs_merge) merged_output.emplace(step.output.out.shape);
  std::vector<size_t> next_request_indices(route.requests_by_server.size());
  StepTimes total_times;
  while (true) {
    std::vector<std::list<ShardCall>> calls_by_server =
        TakeNextRound(step, route, next_request_indices);
    if (calls_by_server.empty()) break;
    servers.RunInParallel(calls_by_server.size(), [&](size_t server_index) {
      for (ShardCall& call : calls_by_server[server_index]) {
        call.SendRequest(layer);
        if (!call.result().ok()) break;
      }
    });
    absl::Status first_error;
    StepTimes slowest_times;
    for (const std::list<ShardCall>& calls : calls_by_server) {
      StepsResult server_result;
      for (const ShardCall& call : calls) {
        if (!call.result().ok()) first_error.Update(MapShardErrors(call, sequences));
        if (!first_error.ok()) continue;
        server_result.AddSuccess(*call.result());
        call.ScatterOutput(merged_output);
      }
      const StepTimes& times = server_result.times;
      if (times.kernel + times.queue > slowest_times.kernel + slowest_times.queue)
        slowest_times = times;
    }
    ATTND_RETURN_IF_ERROR(first_error);
    total_times.queue += slowest_times.queue;
    total_times.kernel += slowest_times.kernel;
  }
  const std::vector<float>& sinks = step.sinks.empty() ? layer.sinks : step.sinks;
  if (merged_output)
    merged_output->WriteOutput(step.omit_sink ? std::span<const float>() : sinks, step.output);
  return total_times;
}

absl::StatusOr<StepTimes> AddShardsAndExecute(const Step& step, ShardedSequences sequences,
                                              ServerSet& servers) {
  ServerCapacities candidates;
  for (size_t index = 0; step.k && index < sequences.size(); ++index) {
    const StepEntry& append = step.entries[index];
    ShardedSequence& sequence = *sequences[index];
    ATTND_RETURN_IF_ERROR(AttributeToEntry(sequence.FreeExpiredWindowPages(append), index));
    ATTND_RETURN_IF_ERROR(sequence.AddShardsForAppend(append, servers, candidates));
  }
  ATTND_ASSIGN_OR_RETURN(const StepRoute route, RouteStep(step, sequences[0]->model(), sequences));
  return ExecuteRoute(step, route, sequences, servers);
}

absl::StatusOr<StepTimes> ExecuteOrRollBack(const Step& step, ShardedSequences sequences,
                                            ServerSet& servers) {
  ATTND_RETURN_IF_ERROR(PrepareSequences(step, sequences));
  std::vector<int64_t> old_lengths;
  old_lengths.reserve(sequences.size());
  for (const ShardedSequence* sequence : sequences)
    old_lengths.push_back(sequence->GetLength(step.layer));
  absl::StatusOr<StepTimes> result = AddShardsAndExecute(step, sequences, servers);
  for (size_t index = 0; index < sequences.size(); ++index) {
    if (!result.ok()) sequences[index]->RollBackLayer(step.layer, old_lengths[index]);
    if (result.ok() && step.k) sequences[index]->RecordAppend(step.entries[index]);
  }
  return result;
}

}  // namespace

absl::StatusOr<StepTimes> RunShardedStep(const Step& step, ShardedSequences sequences,
                                         ServerSet& servers) {
  absl::StatusOr<StepTimes> result = ExecuteOrRollBack(step, sequences, servers);
  if (result.ok()) return result;
  ATTND_RETURN_IF_ERROR(CheckNoSequenceIsLost(sequences));
  std::vector<Fault> entry_errors = FaultsOf(result.status());
  if (entry_errors.empty() || entry_errors[0].reason != Reason::kServerLost) return result;
  // An outage affects every sequence that has a shard on an unreachable server.
  entry_errors.clear();
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    if (sequences[index]->HasUnreachableShard())
      entry_errors.push_back({index, Reason::kServerLost});
  }
  return AttachEntryErrors(result.status(), entry_errors);
}

}  // namespace attnd
