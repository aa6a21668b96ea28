#include "tests/fuzz/script_runner.h"

#include <cstring>

#include "absl/strings/escaping.h"
#include "kernels/backend_factory.h"
#include "proto/codec/grpc_bytes.h"
#include "tests/fuzz/check_invariant.h"

namespace {

uint64_t generated_id_count = 0;

}  // namespace

// The linker redirects getentropy here. That makes sequence handles deterministic, so that a script
// can refer to them; see GetSequenceHandle.
// NOLINTNEXTLINE(clang-diagnostic-reserved-identifier)
extern "C" int __wrap_getentropy(void* bytes, size_t size) {
  ++generated_id_count;
  std::memset(bytes, static_cast<uint8_t>(generated_id_count), size);
  static_cast<uint8_t*>(bytes)[0] += generated_id_count >> 8;
  static_cast<uint8_t*>(bytes)[1] += generated_id_count >> 16;
  return 0;
}

namespace attnd::fuzz {
namespace {

// The pool is small enough for a script to fill.
constexpr int64_t kPoolBytes = 256 << 10;
// This splits even small steps into micro-batches, so that the deadline can interrupt a large step.
constexpr double kMicroBatchCost = 2e6;
constexpr std::chrono::milliseconds kScriptTimeout{500};
constexpr const char* kTenants[] = {"no_quota", "quota"};

// Only the gRPC fuzzer has a host tier.
EngineOptions BuildEngineOptions(Transport transport, std::function<void(const Batch&)> on_batch) {
  EngineOptions options;
  options.scheduler = {.on_batch = std::move(on_batch), .micro_batch_cost = kMicroBatchCost};
  if (transport == Transport::kGrpc) options.host_pool = MapHostMemory(2 * kPoolBytes).value();
  return options;
}

grpc::ByteBuffer SplitIntoTwoSlices(const std::string& bytes) {
  const size_t half = bytes.size() / 2;
  const grpc::Slice slices[] = {{bytes.data(), half}, {bytes.data() + half, bytes.size() - half}};
  return {slices, std::size(slices)};
}

// Returns the status that a client would see. Parsing fails if an error message is not UTF-8.
absl::Status DecodeReplyStatus(const std::string& reply) {
  v1::StreamResponse response;
  CheckInvariant(response.ParseFromString(reply), "a reply is well-formed",
                 absl::CHexEscape(reply));
  return response.has_error() ? Decode(response.error()) : absl::OkStatus();
}

std::string CallStream(StreamSession& session, const std::string& request) {
  grpc::ByteBuffer bytes = SplitIntoTwoSlices(request);
  grpc::Slice reply;
  const absl::Status status = session.ServeRequest(
      [&](v1::StreamRequest& parsed) { return ParseGrpcRequest(bytes, parsed, {}); },
      [&](v1::StreamResponse& response, Payload& payload) {
        CheckInvariant(
            SerializeGrpcReply(response, payload, kOutputPath).DumpToSingleSlice(&reply).ok(),
            "a reply can be serialized");
      });
  CheckInvariant(status.ok(), "only an invalid auth token ends a session", status.message());
  return {reply.begin(), reply.end()};
}

}  // namespace

ScriptRunner::ScriptRunner(Transport transport)
    : transport_(transport),
      engine_(MakeBackend("cpu", {.pool_bytes = kPoolBytes,
                                  .page_tokens = 16,
                                  .thread_count = 1,
                                  .force_cascade = true})
                  .value(),
              BuildEngineOptions(transport,
                                 [this](const Batch& batch) { metrics_.RecordBatch(batch); })),
      metrics_(engine_.backend_info()),
      handlers_(engine_, metrics_, [](const absl::Status&) {}),
      service_(handlers_, memory_budget_, /*auth_tokens=*/nullptr, /*shm_server=*/nullptr) {
  engine_.SetQuota(kTenants[1], kPoolBytes / 16);
}

std::vector<absl::Status> ScriptRunner::RunScript(const Script& script) {
  generated_id_count = 0;
  std::optional<CorruptingShmClient> shm_client;
  if (transport_ == Transport::kShm) {
    shm_client.emplace();
    region_.Reset();
  }
  const Clock::time_point deadline = Clock::now() + kScriptTimeout;
  std::optional<StreamSession> sessions[std::size(kTenants)];
  std::vector<absl::Status> statuses;
  for (const ScriptCall& call : script) {
    const CallContext context{.deadline = deadline, .tenant = kTenants[int{call.is_quota_tenant}]};
    std::optional<StreamSession>& session = sessions[int{call.is_quota_tenant}];
    if (!session) {
      session.emplace(handlers_, Authenticator(nullptr, ""), context,
                      shm_client ? region_.region() : ShmRegionView());
    }
    if (call.method == nullptr) {
      if (shm_client) shm_client->SetHeaderCorruption(call.bytes);
    } else if (!call.method->client_streaming()) {
      statuses.push_back(CallUnary(call, context));
    } else if (const auto reply = shm_client ? shm_client->Exchange(*session, call.bytes)
                                             : CallStream(*session, call.bytes)) {
      statuses.push_back(DecodeReplyStatus(*reply));
    }
  }
  for (const absl::Status& status : statuses) {
    CheckInvariant(!absl::IsInternal(status) && !absl::IsUnknown(status) &&
                       !absl::IsDataLoss(status) && status.ok() == status.message().empty(),
                   "every error is a client error with a message", status.message());
  }
  ResetServer();
  return statuses;
}

absl::Status ScriptRunner::CallUnary(const ScriptCall& call, const CallContext& context) {
  const std::string path = kServicePath + call.method->name();
  const GrpcService::Method* const method = service_.FindMethod(path);
  CheckInvariant(method != nullptr, "every method has a handler", path);
  grpc::ByteBuffer bytes = SplitIntoTwoSlices(call.bytes);
  const Authenticator authenticator(nullptr, "");
  UnaryCall unary_call{authenticator, context};
  absl::StatusOr<grpc::ByteBuffer> reply = method->unary_handler(bytes, unary_call);
  if (reply.ok()) {
    CheckInvariant(ParseFromBuffer(*reply, *CreateMessage(call.method->output_type())),
                   "a reply is well-formed", path);
    return absl::OkStatus();
  }
  v1::StreamResponse failure;
  handlers_.ReportFailure(reply.status(), *failure.mutable_error());
  return DecodeReplyStatus(failure.SerializeAsString());
}

void ScriptRunner::ResetServer() {
  ServerInfo info = engine_.GetInfo().value();
  for (const char* tenant : kTenants) {
    if (info.models == 0) break;
    const CallContext context{.tenant = tenant};
    for (std::vector<std::string> ids;; ids.clear()) {
      const auto summaries = engine_.ListSequences({}, context).value();
      if (summaries.empty()) break;
      for (const SequenceSummary& summary : summaries) ids.push_back(summary.id);
      const absl::Status remove_status = engine_.RemoveSequences(ids, context);
      CheckInvariant(remove_status.ok(), "listed sequences can be removed",
                     remove_status.message());
    }
    ModelCall delete_call{ModelCall::Operation::kDelete};
    const auto models = engine_.Call(ModelCall{ModelCall::Operation::kGet}, context).value();
    for (const ModelInfo& model : models) delete_call.names.push_back(model.spec.name);
    const absl::Status delete_status = engine_.Call(delete_call, context).status();
    CheckInvariant(delete_status.ok(), "models with no sequences can be deleted",
                   delete_status.message());
    info = engine_.GetInfo().value();
  }
  CheckInvariant(info.models == 0 && info.sequences == 0 && info.used_pages == 0 &&
                     info.free_bytes == info.cache_bytes && info.prefixes.idle_bytes == 0,
                 "an empty server has no pages in use");
}

}  // namespace attnd::fuzz
