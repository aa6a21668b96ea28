#include "server/engine/jobs/kv_transfer_job.h"

#include "common/status.h"
#include "kernels/core/kv_serialization.h"
#include "kernels/core/page_serialization.h"
#include "proto/api/step_validation.h"

namespace attnd {
namespace {

// Validates `call` against `model`, and returns the positions of the tokens to transfer.
absl::StatusOr<Range> CheckTransferFields(const KvTransferCall& call, const ModelState& model) {
  ATTND_RETURN_IF_ERROR(CheckLayerIndex(call.layer, model.layers.size()));
  if (model.spec.layers[call.layer].kv_from_layer)
    return InvalidArgumentError("layer is %d, which stores nothing itself", call.layer);
  if (call.version == 0) return InvalidArgumentError("version is missing; a new sequence's is 1");
  const LayerSpec& layer = model.layers[call.layer];
  const int64_t token_count = call.is_import
                                  ? std::ssize(call.serialized_kv) / GetSerializedTokenBytes(layer)
                                  : call.token_count;
  ATTND_RETURN_IF_ERROR(CheckRange("position", call.position, 0, kMaxSequenceTokens));
  ATTND_RETURN_IF_ERROR(CheckRange("the count of tokens", token_count, 0,
                                   kMaxSerializedKvBytes / GetSerializedTokenBytes(layer)));
  if (call.is_import) {
    ATTND_RETURN_IF_ERROR(
        ValidateSerializedKv(layer, std::as_bytes(std::span(call.serialized_kv))));
    if (call.position % model.layout.page_tokens != 0) {
      return InvalidArgumentError("position is %d; expected a multiple of the %d tokens in a page",
                                  call.position, model.layout.page_tokens);
    }
  }
  return Range{call.position, call.position + token_count};
}

// Adds an error if the sequence's current state does not allow the transfer.
void CheckTransferState(const KvTransferCall& call, Range tokens, const SequenceState& sequence,
                        EntryErrorList& errors) {
  const PagedSequence& cache = sequence.cache;
  const int64_t length = cache.lengths()[call.layer];
  const bool is_valid_range = call.is_import
                                  ? tokens.begin == length && tokens.end <= cache.pass_end()
                                  : tokens.end <= length;
  if (call.version != sequence.version || !is_valid_range) {
    errors.Add({0, Reason::kWrongPosition, length, sequence.version},
               absl::StrFormat(
                   "the tokens are %d to %d at version %d; layer %d holds %d of %d at version %d",
                   tokens.begin, tokens.end, call.version, call.layer, length, cache.pass_end(),
                   sequence.version));
  } else if (!call.is_import && tokens.size() > 0 &&
             sequence.calibrator.WasRewrittenAfterExport(tokens.end, length)) {
    errors.Add({0, Reason::kWrongPosition, length, sequence.version},
               absl::StrFormat("an append has requantized tokens %d to %d since the sequence was "
                               "outlined; outline the sequence again",
                               tokens.begin, tokens.end));
  } else if (sequence.tree) {
    errors.Add({0, Reason::kTreePending}, sequence.tree->FormatPendingMessage());
  } else if (!call.is_import && tokens.begin < cache.GetFirstStoredPosition(call.layer)) {
    errors.Add({0, Reason::kRecycled},
               absl::StrFormat("position is %d, but the sliding window freed positions below %d",
                               tokens.begin, cache.GetFirstStoredPosition(call.layer)));
  }
}

// Copies between the sequence's pages and `host_pages`. The copy runs in Finish.
class KvTransferJob final : public Job {
 public:
  KvTransferJob(const KvTransferCall& call, Range tokens, int64_t queued_bytes,
                const ModelState& model, SequenceTable& table, PageSerializer& host_pages)
      : Job({.sequences = {call.sequence}, .queued_bytes = queued_bytes}),
        call_(call),
        tokens_(tokens),
        model_(model),
        table_(table),
        host_pages_(host_pages),
        request_(table.offload()) {}

  absl::Status Start() override {
    EntryErrorList errors;
    sequence_ = table_.FindModelSequence(model_, call_.sequence, /*entry_index=*/0, errors);
    if (sequence_ != nullptr) CheckTransferState(call_, tokens_, *sequence_, errors);
    ATTND_RETURN_IF_ERROR(errors.ToStatus());
    request_.AddTable(sequence_->device_table, call_.layer, call_.is_import ? tokens_ : Range());
    return absl::OkStatus();
  }

  absl::StatusOr<bool> AcquirePages() override { return request_.TryAcquire(); }

  absl::Status Finish(absl::Status status) override {
    // An empty range is skipped, because its position may have no page.
    if (status.ok() && tokens_.size() > 0) status = CopyTokens();
    request_.Release();
    return status;
  }

 private:
  absl::Status CopyTokens() {
    const BatchEntry device_pages = sequence_->device_table.MakeBatchEntry(call_.layer);
    if (!call_.is_import) return host_pages_.Download(device_pages);
    ATTND_RETURN_IF_ERROR(host_pages_.Upload(device_pages));
    sequence_->cache.AdvanceLayer(call_.layer, tokens_.end);
    sequence_->PublishPages();
    return absl::OkStatus();
  }

  const KvTransferCall& call_;
  const Range tokens_;
  const ModelState& model_;
  SequenceTable& table_;
  PageSerializer& host_pages_;
  ResidencyRequest request_;
  SequenceState* sequence_ = nullptr;
};

}  // namespace

absl::StatusOr<std::string> RunKvTransfer(const KvTransferCall& call, const ModelState& model,
                                          SequenceTable& table, Scheduler& scheduler,
                                          const CallContext& context) {
  ATTND_ASSIGN_OR_RETURN(const Range tokens, CheckTransferFields(call, model));
  const LayerSpec& layer = model.layers[call.layer];
  // The host pages cover the tokens and up to two partial pages. An export also allocates the
  // serialized tokens and the reply.
  const int64_t buffer_count = call.is_import ? 1 : 3;
  const int64_t bytes = buffer_count * (tokens.size() + 2 * model.layout.page_tokens) *
                        GetSerializedTokenBytes(layer);
  ATTND_RETURN_IF_ERROR(context.ReserveMemory(bytes));
  PageSerializer host_pages(table.offload().backend(), layer, tokens);
  if (call.is_import)
    host_pages.Deserialize(reinterpret_cast<const std::byte*>(call.serialized_kv.data()));
  KvTransferJob job(call, tokens, bytes, model, table, host_pages);
  ATTND_RETURN_IF_ERROR(scheduler.RunJob(job, context).status());
  return call.is_import ? std::string() : host_pages.Serialize();
}

}  // namespace attnd
