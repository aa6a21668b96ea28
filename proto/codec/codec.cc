// Encodes and decodes data types, errors, server information and models.
#include "proto/codec/codec.h"

#include "common/status.h"
#include "proto/api/entry_error.h"

namespace attnd {
namespace {

absl::StatusOr<Layer> DecodeLayer(const v1::Layer& encoded) {
  Layer layer{.q_heads = encoded.q_heads(),
              .kv_heads = encoded.kv_heads(),
              .qk_dim = encoded.qk_dim(),
              .alibi_slopes = {encoded.alibi_slopes().begin(), encoded.alibi_slopes().end()},
              .sinks = {encoded.sinks().begin(), encoded.sinks().end()},
              .v_from_k = encoded.v_from_k(),
              .sinks_per_step = encoded.sinks_per_step()};
  if (encoded.has_v_dim()) layer.v_dim = encoded.v_dim();
  if (encoded.has_scale()) layer.scale = encoded.scale();
  if (encoded.has_window()) layer.window = encoded.window();
  if (encoded.has_chunk()) layer.chunk = encoded.chunk();
  if (encoded.has_softcap()) layer.softcap = encoded.softcap();
  if (encoded.has_kv_from_layer()) layer.kv_from_layer = encoded.kv_from_layer();
  if (encoded.k_type() != v1::DATA_TYPE_UNSPECIFIED) {
    ATTND_ASSIGN_OR_RETURN(layer.k_type, Decode(encoded.k_type(), "k_type"));
  }
  if (encoded.v_type() != v1::DATA_TYPE_UNSPECIFIED) {
    ATTND_ASSIGN_OR_RETURN(layer.v_type, Decode(encoded.v_type(), "v_type"));
  }
  return layer;
}

}  // namespace

absl::StatusOr<DataType> Decode(v1::DataType type, absl::string_view field) {
  if (type != v1::DATA_TYPE_UNSPECIFIED && v1::DataType_IsValid(type)) {
    return static_cast<DataType>(type);
  }
  return InvalidArgumentError("%s is %d; expected a DataType, such as DATA_TYPE_BF16", field,
                              int{type});
}

absl::StatusOr<ModelSpec> Decode(const v1::Model& model) {
  ModelSpec spec{.name = model.name(), .fingerprint = model.fingerprint()};
  ATTND_ASSIGN_OR_RETURN(spec.kv_type, Decode(model.kv_type(), "kv_type"));
  if (model.has_rewind()) spec.rewind = model.rewind();
  if (model.has_layer_count()) spec.layer_count = model.layer_count();
  for (const v1::Layer& encoded : model.layers()) {
    absl::StatusOr<Layer> layer = DecodeLayer(encoded);
    if (!layer.ok()) return PrefixErrorPath("layers", spec.layers.size(), layer.status());
    spec.layers.push_back(*std::move(layer));
  }
  return spec;
}

void Encode(const absl::Status& status, v1::Error& message) {
  message.set_code(status.raw_code());
  message.set_message(std::string(status.message()));
  for (const Fault& fault : FaultsOf(status)) {
    v1::Fault& encoded = *message.add_faults();
    encoded.set_entry(fault.entry);
    encoded.set_reason(static_cast<v1::Reason>(fault.reason));
    if (fault.reason == Reason::kWrongPosition) {
      encoded.set_position(fault.position);
      encoded.set_version(fault.version);
    }
  }
}

absl::Status Decode(const v1::Error& error) {
  std::vector<Fault> faults;
  for (const v1::Fault& fault : error.faults()) {
    faults.push_back(
        {fault.entry(), static_cast<Reason>(fault.reason()), fault.position(), fault.version()});
  }
  const auto code =
      error.code() == 0 ? absl::StatusCode::kUnknown : static_cast<absl::StatusCode>(error.code());
  return AttachEntryErrors({code, error.message()}, faults);
}

void Encode(const ServerInfo& info, v1::GetInfoResponse& message) {
  message.set_version(info.version);
  message.set_backend(info.backend);
  message.set_device(info.device);
  message.set_kernels(info.kernels);
  message.set_threads(info.threads);
  message.set_page_tokens(info.page_tokens);
  message.set_lease_ms(info.lease.count());
  message.set_cache_bytes(info.cache_bytes);
  message.set_free_bytes(info.free_bytes);
  message.set_used_pages(info.used_pages);
  message.set_free_pages(info.free_pages);
  message.set_models(info.models);
  message.set_sequences(info.sequences);
  message.set_instance_id(info.instance_id);
  v1::PrefixCacheInfo& prefixes = *message.mutable_prefixes();
  prefixes.set_idle_bytes(info.prefixes.idle_bytes);
  prefixes.set_asked_tokens(info.prefixes.asked_tokens);
  prefixes.set_hit_tokens(info.prefixes.hit_tokens);
  prefixes.set_hit_bytes(info.prefixes.hit_bytes);
  prefixes.set_evicted_bytes(info.prefixes.evicted_bytes);
  v1::TierInfo& tiers = *message.mutable_tiers();
  tiers.set_device_capacity(info.tiers.device_capacity);
  tiers.set_device_bytes(info.tiers.device_bytes);
  tiers.set_host_bytes(info.tiers.host_bytes);
  for (const auto& [transfer_stats, encoded] :
       {std::pair(info.tiers.to_host, tiers.mutable_to_host()),
        std::pair(info.tiers.to_device, tiers.mutable_to_device()),
        std::pair(info.tiers.exported, tiers.mutable_exported()),
        std::pair(info.tiers.imported, tiers.mutable_imported())}) {
    encoded->set_bytes(transfer_stats.bytes);
    encoded->set_time_ns(transfer_stats.time.count());
  }
  v1::Limits& limits = *message.mutable_limits();
  limits.set_message_bytes(kMaxMessageBytes);
  limits.set_step_entries(kMaxStepEntries);
  limits.set_call_entries(kMaxCallEntries);
  limits.set_models(kMaxModels);
  limits.set_layers(kMaxLayers);
  limits.set_heads(kMaxHeads);
  limits.set_head_dim(kMaxHeadDim);
  limits.set_sequences(kMaxSequences);
  limits.set_sequence_tokens(kMaxSequenceTokens);
}

ServerInfo Decode(const v1::GetInfoResponse& response) {
  const v1::TierInfo& tiers = response.tiers();
  const auto transfer_stats = [](const v1::Traffic& encoded) {
    return Traffic{encoded.bytes(), std::chrono::nanoseconds(encoded.time_ns())};
  };
  return {.version = response.version(),
          .backend = response.backend(),
          .device = response.device(),
          .kernels = response.kernels(),
          .threads = response.threads(),
          .page_tokens = response.page_tokens(),
          .lease = std::chrono::milliseconds(response.lease_ms()),
          .cache_bytes = response.cache_bytes(),
          .free_bytes = response.free_bytes(),
          .used_pages = response.used_pages(),
          .free_pages = response.free_pages(),
          .models = response.models(),
          .sequences = response.sequences(),
          .prefixes = {response.prefixes().idle_bytes(), response.prefixes().asked_tokens(),
                       response.prefixes().hit_tokens(), response.prefixes().hit_bytes(),
                       response.prefixes().evicted_bytes()},
          .tiers = {tiers.device_capacity(), tiers.device_bytes(), tiers.host_bytes(),
                    transfer_stats(tiers.to_host()), transfer_stats(tiers.to_device()),
                    transfer_stats(tiers.exported()), transfer_stats(tiers.imported())},
          .instance_id = response.instance_id()};
}

void Encode(const ModelSpec& spec, v1::Model& message) {
  message.set_name(spec.name);
  message.set_kv_type(static_cast<v1::DataType>(spec.kv_type));
  message.set_fingerprint(spec.fingerprint);
  message.set_rewind(spec.rewind);
  if (spec.layer_count) message.set_layer_count(*spec.layer_count);
  for (const Layer& layer : spec.layers) {
    v1::Layer& encoded = *message.add_layers();
    encoded.set_q_heads(layer.q_heads);
    encoded.set_kv_heads(layer.kv_heads);
    encoded.set_qk_dim(layer.qk_dim);
    if (layer.v_dim) encoded.set_v_dim(*layer.v_dim);
    if (layer.scale) encoded.set_scale(*layer.scale);
    if (layer.window) encoded.set_window(*layer.window);
    if (layer.chunk) encoded.set_chunk(*layer.chunk);
    if (layer.softcap) encoded.set_softcap(*layer.softcap);
    if (layer.kv_from_layer) encoded.set_kv_from_layer(*layer.kv_from_layer);
    if (layer.k_type) encoded.set_k_type(static_cast<v1::DataType>(*layer.k_type));
    if (layer.v_type) encoded.set_v_type(static_cast<v1::DataType>(*layer.v_type));
    encoded.set_v_from_k(layer.v_from_k);
    encoded.set_sinks_per_step(layer.sinks_per_step);
    encoded.mutable_alibi_slopes()->Add(layer.alibi_slopes.begin(), layer.alibi_slopes.end());
    encoded.mutable_sinks()->Add(layer.sinks.begin(), layer.sinks.end());
  }
}

absl::StatusOr<ModelCall> Decode(const v1::CreateModelsRequest& request) {
  ModelCall call{ModelCall::Operation::kCreate};
  for (const v1::Model& model : request.models()) {
    absl::StatusOr<ModelSpec> spec = Decode(model);
    if (!spec.ok()) return PrefixErrorPath("models", call.models.size(), spec.status());
    call.models.push_back(*std::move(spec));
  }
  return call;
}

absl::StatusOr<ModelCall> Decode(const v1::GetModelsRequest& request) {
  return ModelCall{
      ModelCall::Operation::kGet, {}, {request.names().begin(), request.names().end()}};
}

absl::StatusOr<ModelCall> Decode(const v1::DeleteModelsRequest& request) {
  return ModelCall{
      ModelCall::Operation::kDelete, {}, {request.names().begin(), request.names().end()}};
}

void Encode(const std::vector<ModelInfo>& models, v1::ModelsResponse& message) {
  for (const ModelInfo& info : models) {
    v1::ModelInfo& encoded = *message.add_models();
    Encode(info.spec, *encoded.mutable_model());
    encoded.set_free_tokens(info.free_tokens);
    encoded.set_sequences(info.sequences);
    encoded.set_free_context_tokens(info.free_context_tokens);
    encoded.set_id(info.id);
    encoded.set_instance_id(info.instance_id);
  }
}

absl::StatusOr<std::vector<ModelInfo>> Decode(const v1::ModelsResponse& response) {
  std::vector<ModelInfo> models;
  for (const v1::ModelInfo& info : response.models()) {
    ATTND_ASSIGN_OR_RETURN(ModelSpec spec, Decode(info.model()));
    models.push_back({std::move(spec), info.free_tokens(), info.sequences(),
                      info.free_context_tokens(), info.id(), info.instance_id()});
  }
  return models;
}

}  // namespace attnd
