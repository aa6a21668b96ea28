#include "client/cpp/copy_sequence.h"

#include <atomic>
#include <future>
#include <utility>

#include "client/cpp/cancellation.h"
#include "client/cpp/errors.h"
#include "common/random_id.h"
#include "common/status.h"
#include "kernels/core/kv_serialization.h"

namespace attnd {
namespace {

// With larger messages, malloc returns pages to the OS and faults them in again, which halves the
// throughput.
constexpr int64_t kCopyChunkBytes = 512 << 10;
// Each of these layers exports its next chunk while it imports the previous one.
constexpr int64_t kMaxConcurrentLayers = 4;

struct CopyContext {
  Service& source_service;
  const SequenceInfo& source;
  const SequenceOutline& source_metadata;
  Service& destination_service;
  const SequenceInfo& destination;
  int64_t destination_page_tokens;
  const ModelSpec& model;
  CancellationGroup& cancellation_group;
};

// Returns the serialized K and V of `tokens`. With a sliding window, the destination's first page
// can start before the source's first stored token. That gap is filled with zeros.
absl::StatusOr<std::string> ExportChunk(const CopyContext& context, int64_t layer, Range tokens,
                                        int64_t bytes_per_token) {
  const int64_t first_stored_token = context.source_metadata.first_tokens[layer];
  const Range stored_tokens = Range{first_stored_token, tokens.end}.Intersect(tokens);
  const KvTransferCall call{.model = context.source.model,
                            .sequence = context.source.handle,
                            .version = context.source.version,
                            .layer = layer,
                            .position = stored_tokens.begin,
                            .token_count = stored_tokens.size()};
  ATTND_ASSIGN_OR_RETURN(std::string serialized_kv, context.source_service.TransferKv(call));
  const int64_t expected_bytes = stored_tokens.size() * bytes_per_token;
  if (std::ssize(serialized_kv) != expected_bytes) {
    return absl::InternalError(absl::StrFormat("the server exported %d bytes; expected %d",
                                               serialized_kv.size(), expected_bytes));
  }
  serialized_kv.insert(0, (tokens.size() - stored_tokens.size()) * bytes_per_token, 0);
  return serialized_kv;
}

absl::Status ImportChunk(const CopyContext& context, int64_t layer, int64_t position,
                         std::string_view serialized_kv) {
  const KvTransferCall call{.is_import = true,
                            .model = context.destination.model,
                            .sequence = context.destination.handle,
                            .version = context.destination.version,
                            .layer = layer,
                            .position = position,
                            .serialized_kv = serialized_kv};
  return context.destination_service.TransferKv(call).status();
}

absl::Status CopyLayer(const CopyContext& context, int64_t layer) {
  ATTND_ASSIGN_OR_RETURN(const LayerSpec spec,
                         LayerSpec::Resolve(context.model.layers[layer], context.model.kv_type));
  const int64_t bytes_per_token = GetSerializedTokenBytes(spec);
  const int64_t chunk_tokens =
      RoundUp(Max(1, kCopyChunkBytes / bytes_per_token), context.destination_page_tokens);
  const int64_t length = context.source_metadata.length;
  std::future<absl::Status> pending_import;
  // The destination starts after any tokens that are in its prefix cache or outside the window.
  for (int64_t position = context.destination.lengths[layer]; position < length;
       position += chunk_tokens) {
    const Range tokens{position, Min(length, position + chunk_tokens)};
    ATTND_ASSIGN_OR_RETURN(std::string serialized_kv,
                           ExportChunk(context, layer, tokens, bytes_per_token));
    if (pending_import.valid()) ATTND_RETURN_IF_ERROR(pending_import.get());
    auto import_chunk = [&context, layer, position, serialized_kv = std::move(serialized_kv)] {
      return ImportChunk(context, layer, position, serialized_kv);
    };
    pending_import = std::async(std::launch::async,
                                context.cancellation_group.WrapTask(std::move(import_chunk)));
  }
  return pending_import.valid() ? pending_import.get() : absl::OkStatus();
}

absl::Status CopyLayers(const CopyContext& context) {
  const int64_t layer_count = std::ssize(context.model.layers);
  std::atomic<int64_t> next_layer = 0;
  const auto copy_remaining_layers = [&] {
    absl::Status status;
    for (int64_t layer = 0; status.ok() && (layer = next_layer++) < layer_count;)
      status = CopyLayer(context, layer);
    next_layer = layer_count;  // After a failure, this stops the other workers.
    return status;
  };
  CancellationGroup& group = context.cancellation_group;
  std::vector<std::future<absl::Status>> workers(Min(kMaxConcurrentLayers, layer_count));
  for (std::future<absl::Status>& worker : workers)
    worker = std::async(std::launch::async, group.WrapTask(copy_remaining_layers));
  absl::Status status;
  for (std::future<absl::Status>& worker : workers) status.Update(group.GetResult(worker));
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ClientSequence>> CopySequenceToSession(
    ClientSequence& source, const std::shared_ptr<Session>& destination_session,
    const ModelSpec& model) {
  ATTND_ASSIGN_OR_RETURN(SequenceInfo source_info, source.RunCall(GetOutlineCall{{source.handle}}));
  const ModelCall get_model{.operation = ModelCall::Operation::kGet, .names = {source.model_name}};
  ATTND_ASSIGN_OR_RETURN(const auto source_models, source.session->RunModelCall(get_model));
  ATTND_RETURN_IF_ERROR(CheckSingleResult("models", source_models.size()));
  ATTND_RETURN_IF_ERROR(CheckSameModel(source_models[0].spec, model));
  const size_t layer_count = model.layers.size();
  if (!source_info.outline || source_info.outline->first_tokens.size() != layer_count)
    return absl::InternalError("the source server's reply lacks an outline of every layer");
  SequenceOutline& metadata = *source_info.outline;
  Prefix prefix = std::exchange(metadata.prefix, {});

  ATTND_ASSIGN_OR_RETURN(const ServerInfo destination_server, destination_session->GetInfo());
  const SequenceCall open_call = OpenCall{.model = model.name,
                                          .prefix = std::move(prefix),
                                          .outline = metadata,
                                          .request_id = GenerateRandomId()};
  ATTND_ASSIGN_OR_RETURN(const SequenceInfo destination_info,
                         destination_session->RunSingleSequenceCall(open_call));
  auto copy = std::make_unique<ClientSequence>(destination_session, destination_info);
  if (destination_info.lengths.size() != layer_count || destination_server.page_tokens <= 0) {
    return absl::InternalError(absl::StrFormat(
        "the destination server reports %d layers and page_tokens=%d; expected %d layers and a "
        "positive page_tokens",
        destination_info.lengths.size(), destination_server.page_tokens, layer_count));
  }

  ATTND_ASSIGN_OR_RETURN(Service* const source_service, source.session->GetReadyService());
  ATTND_ASSIGN_OR_RETURN(Service* const destination_service,
                         destination_session->GetReadyService());
  CancellationGroup cancellation_group;
  ATTND_RETURN_IF_ERROR(CopyLayers({.source_service = *source_service,
                                    .source = source_info,
                                    .source_metadata = metadata,
                                    .destination_service = *destination_service,
                                    .destination = destination_info,
                                    .destination_page_tokens = destination_server.page_tokens,
                                    .model = model,
                                    .cancellation_group = cancellation_group}));
  ATTND_ASSIGN_OR_RETURN(const SequenceInfo final_info, copy->RunCall(GetCall{{copy->handle}}));
  copy->UpdateFromReply(final_info);
  return copy;
}

}  // namespace attnd
