// Implements Model, which opens sequences and builds a Step from each StepArgs.
#include "attnd/client.h"
#include "client/cpp/cancellation.h"
#include "client/cpp/client_sequence.h"
#include "client/cpp/copy_sequence.h"
#include "client/cpp/errors.h"
#include "client/cpp/steps/send_step.h"
#include "common/random_id.h"
#include "common/status.h"
#include "proto/api/step_validation.h"

namespace attnd {
namespace {

using ClientSequences = std::vector<ClientSequence*>;

// Returns `args.counts`, or its default if it is empty.
absl::StatusOr<std::vector<int64_t>> GetTokenCounts(const StepArgs& args) {
  const size_t sequence_count = args.sequences.size();
  if (args.counts.size() == sequence_count) return args.counts;
  if (!args.counts.empty()) {
    return InvalidArgumentError("counts has %d values; expected one for each of %d sequences",
                                args.counts.size(), sequence_count);
  }
  const int64_t token_count = args.q.value_or(args.k.value_or(TensorView())).shape.tokens;
  return std::vector<int64_t>(sequence_count, sequence_count == 1 ? token_count : 1);
}

// Flushes the sequences' pending changes, and returns a validated step with their positions.
absl::StatusOr<Step> BuildStep(const ModelSpec& spec, const StepArgs& args,
                               const std::vector<int64_t>& token_counts,
                               const ClientSequences& sequences) {
  ATTND_RETURN_IF_ERROR(CheckLayerIndex(args.layer, spec.layers.size()));
  if (!args.layouts.empty() && args.layouts.size() != sequences.size()) {
    return InvalidArgumentError("layouts has %d values; expected one for each of %d sequences",
                                args.layouts.size(), sequences.size());
  }
  const Layer& layer = spec.layers[args.layer];
  Step step{.phase = args.phase,
            .model = spec.name,
            .layer = args.layer,
            .request_id = GenerateRandomId(),
            .q = args.q,
            .k = args.k,
            .v = args.v,
            .output = args.output,
            .q_rope = args.q_rope,
            .k_rope = args.k_rope,
            .sinks = args.sinks,
            .omit_sink = args.omit_sink};
  step.entries.reserve(sequences.size());
  for (size_t index = 0; index < sequences.size(); ++index) {
    ClientSequence& sequence = *sequences[index];
    ATTND_RETURN_IF_ERROR(AttributeToEntry(sequence.FlushPendingChange(), index));
    const MutexLock lock(sequence.mutex);
    if (sequence.model_name != spec.name || sequence.lengths.size() != spec.layers.size()) {
      return InvalidArgumentError("sequences[%d] belongs to another model, %s", index,
                                  EscapeForMessage(sequence.model_name));
    }
    StepEntry& entry = step.entries.emplace_back(StepEntry{.sequence = sequence.handle,
                                                           .position = sequence.lengths[args.layer],
                                                           .version = sequence.version,
                                                           .tokens = token_counts[index],
                                                           .total_tokens = token_counts[index]});
    step.may_publish |= sequence.token_id_count > entry.position;
    if (!args.layouts.empty()) entry.layout = args.layouts[index];
    if (layer.kv_from_layer && (args.at_end || !AdvancesLayerLength(step, entry, layer))) {
      // These queries are placed relative to the end of the layer that stores K and V.
      const int64_t source_length = sequence.lengths[*layer.kv_from_layer];
      entry.position = AdvancesLayerLength(step, entry, layer)
                           ? Max(0, source_length - Max(0, entry.tokens))
                           : source_length;
    }
  }
  ATTND_ASSIGN_OR_RETURN(const Shape out_shape, CheckStepShapes(step, layer));
  if (step.q) ATTND_RETURN_IF_ERROR(CheckTensor("out", step.output.out, out_shape));
  return step;
}

// Converts a step's "model not found" error into UNKNOWN_HANDLE for every entry. A model that has
// sequences cannot be deleted, so a server that lacks the model also lacks its sequences.
absl::Status TranslateMissingModelError(const absl::Status& status, int64_t sequence_count) {
  if (!absl::IsNotFound(status) || !FaultsOf(status).empty()) return status;
  return EntryErrorList::FailAllEntries(
      sequence_count, Reason::kUnknownHandle,
      absl::StrCat("the sequences are lost, because the server restarted or they were released (",
                   status.message(), "); open new ones and prefill again"));
}

// The sequences' earlier steps must have ended.
absl::StatusOr<StepTimes> BuildAndSendStep(Session& session, const ModelSpec& spec,
                                           const StepArgs& args, const ClientSequences& sequences) {
  std::vector<int64_t> validated_counts;  // It stays empty until the shapes have been checked.
  absl::StatusOr<StepTimes> result = [&]() -> absl::StatusOr<StepTimes> {
    ATTND_ASSIGN_OR_RETURN(Service* const service, session.GetReadyService());
    ATTND_ASSIGN_OR_RETURN(std::vector<int64_t> token_counts, GetTokenCounts(args));
    ATTND_ASSIGN_OR_RETURN(Step step, BuildStep(spec, args, token_counts, sequences));
    validated_counts = std::move(token_counts);
    ATTND_RETURN_IF_ERROR(StopCachingUnlessRetry(args, validated_counts, sequences));
    return SendStep(*service, session.transport_hooks(), spec.layers[args.layer], std::move(step),
                    sequences);
  }();
  if (result.ok()) return result;
  RecordFailedStep(args, validated_counts, sequences);
  return TranslateMissingModelError(result.status(), std::ssize(sequences));
}

}  // namespace

Model::Model(std::shared_ptr<Session> session, ModelInfo info)
    : session_(std::move(session)),
      spec_(std::make_shared<const ModelSpec>(std::move(info.spec))),
      verified_model_id_(std::make_shared<std::atomic<uint64_t>>(info.id)) {}

absl::StatusOr<ModelInfo> Model::EnsureExists() const {
  ATTND_ASSIGN_OR_RETURN(ModelInfo info, session_->EnsureModel(*spec_));
  *verified_model_id_ = info.id;
  return info;
}

absl::StatusOr<Sequence> Model::OpenSequence(Prefix prefix) const {
  const SequenceCall call =
      OpenCall{.model = spec_->name, .prefix = std::move(prefix), .request_id = GenerateRandomId()};
  absl::StatusOr<SequenceInfo> info = session_->RunSingleSequenceCall(call);
  if (absl::IsNotFound(info.status())) {
    ATTND_RETURN_IF_ERROR(EnsureExists().status());
    info = session_->RunSingleSequenceCall(call);
  }
  ATTND_RETURN_IF_ERROR(info.status());
  const bool is_model_verified = info->model_id == *verified_model_id_;
  Sequence sequence(session_, *std::move(info));
  // A new ID means that another client created a model with this name, perhaps for other weights.
  if (!is_model_verified) ATTND_RETURN_IF_ERROR(EnsureExists().status());
  return sequence;
}

absl::StatusOr<int64_t> Model::RunPrefixCall(PrefixCall::Operation operation, Prefix prefix) const {
  const PrefixCall call{operation, spec_->name, std::move(prefix)};
  absl::StatusOr<int64_t> token_count = session_->RunPrefixCall(call);
  if (!absl::IsNotFound(token_count.status())) return token_count;
  ATTND_RETURN_IF_ERROR(EnsureExists().status());
  return session_->RunPrefixCall(call);
}

absl::StatusOr<Sequence> Model::Adopt(const std::string& handle) const {
  ATTND_ASSIGN_OR_RETURN(SequenceInfo info, session_->RunSingleSequenceCall(GetCall{{handle}}));
  if (info.model != spec_->name) {
    return InvalidArgumentError("the sequence belongs to model %s; expected model %s",
                                EscapeForMessage(info.model), EscapeForMessage(spec_->name));
  }
  if (info.model_id != *verified_model_id_) ATTND_RETURN_IF_ERROR(EnsureExists().status());
  return Sequence(session_, std::move(info));
}

absl::StatusOr<Sequence> Model::CopySequence(Sequence& source) const {
  if (source.state_ == nullptr) return InvalidArgumentError("the sequence is null");
  ATTND_RETURN_IF_ERROR(source.Synchronize());
  ATTND_RETURN_IF_ERROR(EnsureExists().status());
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<ClientSequence> copy,
                         CopySequenceToSession(*source.state_, session_, *spec_));
  return Sequence(std::move(copy));
}

absl::StatusOr<int64_t> Model::FreeTokens() const {
  ATTND_ASSIGN_OR_RETURN(const ModelInfo info, EnsureExists());
  return info.free_tokens;
}

absl::StatusOr<int64_t> Model::FreeContextTokens() const {
  ATTND_ASSIGN_OR_RETURN(const ModelInfo info, EnsureExists());
  return info.free_context_tokens;
}

absl::StatusOr<ClientSequences> Model::GetClientSequences(const StepArgs& args) {
  ClientSequences sequences;
  sequences.reserve(args.sequences.size());
  for (const Sequence* sequence : args.sequences) {
    if (sequence == nullptr || sequence->state_ == nullptr)
      return InvalidArgumentError("sequences[%d] is null", sequences.size());
    sequences.push_back(sequence->state_.get());
  }
  return sequences;
}

absl::StatusOr<StepTimes> Model::Run(const StepArgs& args) const {
  ATTND_ASSIGN_OR_RETURN(const ClientSequences sequences, GetClientSequences(args));
  if (absl::Status status = ReportFailedSteps(*session_, sequences); !status.ok()) {
    RecordFailedStep(args, /*token_counts=*/{}, sequences);
    return status;
  }
  return BuildAndSendStep(*session_, *spec_, args, sequences);
}

PendingStep Model::Start(StepArgs args, std::function<void()> on_success) const {
  const auto future = std::make_shared<StepFuture>();
  const absl::StatusOr<ClientSequences> sequences =
      session_->IsInForkedChild() ? ForkedProcessError() : GetClientSequences(args);
  if (!sequences.ok()) {
    future->TryStart();
    future->SetResult(sequences.status());
    return {session_, future};
  }
  const MutexLock lock(session_->step_order_mutex());
  session_->ScheduleStep([session = session_.get(), spec = spec_, args = std::move(args),
                          on_success = std::move(on_success), sequences = *sequences, future,
                          predecessors = ChainStep(*sequences, future)] {
    absl::Status status = WaitForPredecessors(*session, predecessors);
    if (!future->TryStart()) status.Update(absl::CancelledError("the step was cancelled"));
    if (!status.ok()) {
      RecordFailedStep(args, /*token_counts=*/{}, sequences);
      return future->SetResult(status);
    }
    const CancellationScope scope([&] { return future->is_cancelled(); });
    absl::StatusOr<StepTimes> result = BuildAndSendStep(*session, *spec, args, sequences);
    if (result.ok() && on_success) on_success();
    future->SetResult(std::move(result));
  });
  return {session_, future};
}

}  // namespace attnd
