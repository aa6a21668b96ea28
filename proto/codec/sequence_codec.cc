// Encodes and decodes the requests that operate on sequences, and their replies.
#include "common/status.h"
#include "proto/codec/codec.h"

namespace attnd {
namespace {

std::string EncodeFloatBytes(std::span<const float> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

// Drops a partial value at the end. The server checks the count.
std::vector<float> DecodeFloatBytes(const std::string& bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(float));
  return values;
}

void EncodeOutline(const SequenceOutline& outline, v1::Outline& message) {
  message.set_length(outline.length);
  message.mutable_first_tokens()->Add(outline.first_tokens.begin(), outline.first_tokens.end());
  Encode(outline.spans, *message.mutable_spans());
  // The extra value makes the server reject an outline that has lost its key_calibrations.
  if (!outline.key_calibrations.empty()) message.add_first_tokens(0);
  for (const KeyCalibration& calibration : outline.key_calibrations) {
    v1::KeyCalibration& encoded = *message.add_key_calibrations();
    encoded.set_transform(EncodeFloatBytes(calibration.transform));
    encoded.set_early_tokens(EncodeFloatBytes(calibration.early_tokens));
  }
}

SequenceOutline DecodeOutline(const v1::Outline& outline, Prefix prefix = {}) {
  SequenceOutline decoded{outline.length(),
                          {outline.first_tokens().begin(), outline.first_tokens().end()},
                          Decode(outline.spans()),
                          std::move(prefix)};
  if (!outline.key_calibrations().empty() && !decoded.first_tokens.empty())
    decoded.first_tokens.pop_back();
  for (const v1::KeyCalibration& calibration : outline.key_calibrations()) {
    decoded.key_calibrations.push_back(
        {DecodeFloatBytes(calibration.transform()), DecodeFloatBytes(calibration.early_tokens())});
  }
  return decoded;
}

template <class Request>
void EncodeHandles(const std::vector<std::string>& handles, Request& request) {
  for (const std::string& handle : handles) request.add_sequences(handle);
}

template <class Request>
std::vector<std::string> DecodeHandles(const Request& request) {
  return {request.sequences().begin(), request.sequences().end()};
}

// Reads the fields that an ExportTokensRequest and an ImportTokensRequest have in common.
template <class Request>
KvTransferCall DecodeKvLocation(const Request& request) {
  return {.model = request.model(),
          .sequence = request.sequence(),
          .version = request.version(),
          .layer = request.layer(),
          .position = request.position()};
}

void EncodeCall(const OpenCall& call, v1::StreamRequest& message) {
  v1::OpenSequencesRequest& request = *message.mutable_open();
  request.set_model(call.model);
  request.set_count(call.count);
  Encode(call.prefix, *request.mutable_prefix());
  if (call.outline) EncodeOutline(*call.outline, *request.mutable_outline());
  request.set_request_id(call.request_id);
}

OpenCall DecodeOpenCall(const v1::OpenSequencesRequest& request) {
  OpenCall call{.model = request.model(),
                .count = request.has_count() ? request.count() : 1,
                .prefix = Decode(request.prefix()),
                .request_id = request.request_id()};
  if (request.has_outline()) call.outline = DecodeOutline(request.outline());
  return call;
}

void EncodeCall(const ForkCall& call, v1::StreamRequest& message) {
  EncodeHandles(call.sequences, *message.mutable_fork());
  message.mutable_fork()->set_request_id(call.request_id);
}

void EncodeCall(const TruncateCall& call, v1::StreamRequest& message) {
  v1::TruncateSequencesRequest& request = *message.mutable_truncate();
  for (const TruncateCall::Entry& entry : call.entries) {
    auto& encoded = *request.add_entries();
    encoded.set_sequence(entry.sequence);
    encoded.set_version(entry.version);
    if (entry.path) {
      encoded.mutable_path()->mutable_nodes()->Add(entry.path->begin(), entry.path->end());
    } else {
      encoded.set_length(entry.length);
    }
    if (entry.layer) encoded.set_layer(*entry.layer);
  }
  request.set_request_id(call.request_id);
}

absl::StatusOr<SequenceCall> DecodeTruncateCall(const v1::TruncateSequencesRequest& request) {
  TruncateCall call{.request_id = request.request_id()};
  for (const auto& entry : request.entries()) {
    if (!entry.has_length() && !entry.has_path())
      return InvalidArgumentError("entries[%d].length is missing", call.entries.size());
    if (entry.has_path() && (entry.has_length() || entry.has_layer())) {
      return InvalidArgumentError(
          "entries[%d].path is set together with length or layer; expected path alone",
          call.entries.size());
    }
    call.entries.push_back({entry.sequence(), entry.version(), entry.length()});
    if (entry.has_layer()) call.entries.back().layer = entry.layer();
    if (entry.has_path())
      call.entries.back().path.emplace(entry.path().nodes().begin(), entry.path().nodes().end());
  }
  return call;
}

void EncodeCall(const ReserveCall& call, v1::StreamRequest& message) {
  v1::ReserveTokensRequest& request = *message.mutable_reserve();
  for (const ReserveCall::Entry& entry : call.entries) {
    auto& encoded = *request.add_entries();
    encoded.set_sequence(entry.sequence);
    encoded.set_tokens(entry.token_count);
    encoded.set_context_position(entry.context_position);
  }
}

ReserveCall DecodeReserveCall(const v1::ReserveTokensRequest& request) {
  ReserveCall call;
  for (const auto& entry : request.entries())
    call.entries.push_back({entry.sequence(), entry.tokens(), entry.context_position()});
  return call;
}

void EncodeCall(const ExtendCall& call, v1::StreamRequest& message) {
  v1::ExtendTokensRequest& request = *message.mutable_extend();
  for (const ExtendCall::Entry& entry : call.entries) {
    auto& encoded = *request.add_entries();
    encoded.set_sequence(entry.sequence);
    encoded.set_version(entry.version);
    encoded.set_position(entry.position);
    encoded.mutable_ids()->Add(entry.ids.begin(), entry.ids.end());
    encoded.set_stop_caching(entry.stop_caching);
  }
}

ExtendCall DecodeExtendCall(const v1::ExtendTokensRequest& request) {
  ExtendCall call;
  for (const auto& entry : request.entries()) {
    call.entries.push_back({.sequence = entry.sequence(),
                            .version = entry.version(),
                            .position = entry.position(),
                            .ids = {entry.ids().begin(), entry.ids().end()},
                            .stop_caching = entry.stop_caching()});
  }
  return call;
}

void EncodeCall(const GetCall& call, v1::StreamRequest& message) {
  EncodeHandles(call.sequences, *message.mutable_get());
}

void EncodeCall(const GetOutlineCall& call, v1::StreamRequest& message) {
  EncodeHandles(call.sequences, *message.mutable_outline());
}

void EncodeCall(const RenewCall& call, v1::StreamRequest& message) {
  EncodeHandles(call.sequences, *message.mutable_renew());
}

void EncodeCall(const ReleaseCall& call, v1::StreamRequest& message) {
  EncodeHandles(call.sequences, *message.mutable_release());
}

}  // namespace

void Encode(const std::vector<Range>& spans, Spans& message) {
  for (const Range& span : spans) {
    v1::Span& encoded = *message.Add();
    encoded.set_begin(span.begin);
    encoded.set_end(span.end);
  }
}

std::vector<Range> Decode(const Spans& spans) {
  std::vector<Range> decoded;
  for (const v1::Span& span : spans) decoded.push_back({span.begin(), span.end()});
  return decoded;
}

void Encode(const Prefix& prefix, v1::Prefix& message) {
  message.mutable_ids()->Add(prefix.ids.begin(), prefix.ids.end());
  message.set_salt(prefix.salt);
}

Prefix Decode(const v1::Prefix& prefix) {
  return {{prefix.ids().begin(), prefix.ids().end()}, prefix.salt()};
}

void Encode(const SequenceCall& call, v1::StreamRequest& message) {
  std::visit([&](const auto& operation) { EncodeCall(operation, message); }, call);
}

absl::StatusOr<SequenceCall> DecodeSequenceCall(const v1::StreamRequest& request) {
  switch (request.call_case()) {
    case v1::StreamRequest::kOpen:
      return DecodeOpenCall(request.open());
    case v1::StreamRequest::kFork:
      return ForkCall{DecodeHandles(request.fork()), request.fork().request_id()};
    case v1::StreamRequest::kTruncate:
      return DecodeTruncateCall(request.truncate());
    case v1::StreamRequest::kReserve:
      return DecodeReserveCall(request.reserve());
    case v1::StreamRequest::kExtend:
      return DecodeExtendCall(request.extend());
    case v1::StreamRequest::kGet:
      return GetCall{DecodeHandles(request.get())};
    case v1::StreamRequest::kOutline:
      return GetOutlineCall{DecodeHandles(request.outline())};
    case v1::StreamRequest::kRenew:
      return RenewCall{DecodeHandles(request.renew())};
    case v1::StreamRequest::kRelease:
      return ReleaseCall{DecodeHandles(request.release())};
    default:
      return InvalidArgumentError("call is missing; expected one of StreamRequest's calls");
  }
}

void Encode(const std::vector<SequenceInfo>& sequences, v1::SequencesResponse& message) {
  for (const SequenceInfo& info : sequences) {
    v1::SequenceInfo& encoded = *message.add_sequences();
    encoded.set_handle(info.handle);
    encoded.set_model(info.model);
    encoded.set_version(info.version);
    encoded.mutable_lengths()->Add(info.lengths.begin(), info.lengths.end());
    encoded.set_min_truncate(info.min_truncate);
    encoded.set_named_tokens(info.named_tokens);
    encoded.set_model_id(info.model_id);
    if (!info.outline) continue;
    EncodeOutline(*info.outline, *encoded.mutable_outline());
    Encode(info.outline->prefix, *encoded.mutable_prefix());
  }
}

std::vector<SequenceInfo> Decode(const v1::SequencesResponse& response) {
  std::vector<SequenceInfo> sequences;
  for (const v1::SequenceInfo& info : response.sequences()) {
    sequences.push_back({info.handle(),
                         info.model(),
                         info.version(),
                         {info.lengths().begin(), info.lengths().end()},
                         info.min_truncate(),
                         info.named_tokens()});
    sequences.back().model_id = info.model_id();
    if (info.has_outline())
      sequences.back().outline = DecodeOutline(info.outline(), Decode(info.prefix()));
  }
  return sequences;
}

KvTransferCall Decode(const v1::ExportTokensRequest& request) {
  KvTransferCall call = DecodeKvLocation(request);
  call.token_count = request.tokens();
  return call;
}

KvTransferCall Decode(const v1::ImportTokensRequest& request) {
  KvTransferCall call = DecodeKvLocation(request);
  call.is_import = true;
  call.serialized_kv = request.records();
  return call;
}

}  // namespace attnd
