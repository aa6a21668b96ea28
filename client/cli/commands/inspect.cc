#include "client/cli/commands/inspect.h"

#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "attnd/v1/attnd.pb.h"
#include "client/cli/json.h"
#include "common/status.h"
#include "grpc/health/v1/health.pb.h"
#include "kernels/vulkan/vulkan_backend.h"

namespace attnd {
namespace {

Json ConvertModelsToJson(const std::vector<ModelInfo>& models) {
  Json json_rows = Json::array();
  for (const ModelInfo& model : models) {
    json_rows.push_back({{"name", model.spec.name},
                         {"layers", model.spec.layers.size()},
                         {"kv_type", GetTypeName(model.spec.kv_type)},
                         {"sequences", model.sequences},
                         {"free_context_tokens", model.free_context_tokens},
                         {"free_tokens", model.free_tokens}});
  }
  return json_rows;
}

void PrintModelLines(const std::vector<ModelInfo>& models) {
  for (const ModelInfo& model : models) {
    // The server reports kMaxSequenceTokens when every layer has a sliding window, so that memory
    // does not limit the context length.
    const bool is_unlimited = model.free_context_tokens >= kMaxSequenceTokens;
    absl::PrintF("model      %s: %d layers in %s, %d sequences, room for %s tokens%s\n",
                 EscapeForMessage(model.spec.name), model.spec.layers.size(),
                 GetTypeName(model.spec.kv_type), model.sequences,
                 is_unlimited ? "any number of" : absl::StrCat(model.free_context_tokens),
                 model.free_tokens == model.free_context_tokens
                     ? ""
                     : absl::StrCat(" (", model.free_tokens, " in one pass)"));
  }
}

}  // namespace

absl::Status PrintDevices(bool as_json) {
  const auto devices = vulkan::ListDevices();
  Json json_rows = Json::array();
  if (!devices.ok() || devices->empty()) {
    absl::FPrintF(as_json ? stderr : stdout, "no Vulkan devices%s%s\n", devices.ok() ? "" : ": ",
                  devices.status().message());
    if (as_json) PrintJson(json_rows);
    return absl::OkStatus();
  }
  for (const auto& [index, device] : std::views::enumerate(*devices)) {
    const std::vector<std::string> kernels =
        device.unusable_reason.empty() ? ListVulkanKernels(device) : std::vector<std::string>();
    json_rows.push_back({{"index", index},
                         {"name", device.name},
                         {"kind", GetDeviceKindName(device.kind)},
                         {"memory_bytes", device.memory_bytes},
                         {"driver", device.driver},
                         {"kernels", kernels},
                         {"unusable_reason", device.unusable_reason}});
    if (as_json) continue;
    absl::PrintF("%d  %s: %s, %d MiB, %s\n", index, device.name, GetDeviceKindName(device.kind),
                 device.memory_bytes >> 20,
                 device.unusable_reason.empty()
                     ? absl::StrCat(device.driver, "; kernels: ", absl::StrJoin(kernels, ", "))
                     : absl::StrCat("unusable because it ", device.unusable_reason));
  }
  if (as_json) PrintJson(json_rows);
  return absl::OkStatus();
}

absl::Status PrintInfo(const Client& client, bool as_json) {
  ATTND_ASSIGN_OR_RETURN(const ServerInfo info, client.GetInfo());
  ATTND_ASSIGN_OR_RETURN(const std::vector<ModelInfo> models, client.ListModels());
  const TierInfo& tiers = info.tiers;
  if (as_json) {
    PrintJson({{"version", info.version},
               {"shares_memory", client.SharesMemory()},
               {"backend", info.backend},
               {"device", info.device},
               {"kernels", info.kernels},
               {"threads", info.threads},
               {"cache_bytes", info.cache_bytes},
               {"free_bytes", info.free_bytes},
               {"used_pages", info.used_pages},
               {"page_tokens", info.page_tokens},
               {"device_capacity_bytes", tiers.device_capacity},
               {"device_bytes", tiers.device_bytes},
               {"host_bytes", tiers.host_bytes},
               {"sequences", info.sequences},
               {"lease_ms", info.lease.count()},
               {"models", ConvertModelsToJson(models)}});
    return absl::OkStatus();
  }
  absl::PrintF("version    %s\n", info.version);
  absl::PrintF("transport  %s\n", client.SharesMemory() ? "shared memory" : "gRPC");
  absl::PrintF("backend    %s on %s, %s kernels, %d threads\n", info.backend, info.device,
               info.kernels, info.threads);
  absl::PrintF("cache      %d of %d MiB free; %d pages of %d tokens in use\n",
               info.free_bytes >> 20, info.cache_bytes >> 20, info.used_pages, info.page_tokens);
  if (tiers.device_capacity > 0 && tiers.device_capacity < info.cache_bytes) {
    absl::PrintF("tiers      %d of %d MiB on the device; %d MiB on the host\n",
                 tiers.device_bytes >> 20, tiers.device_capacity >> 20, tiers.host_bytes >> 20);
  }
  absl::PrintF("sequences  %d, with a lease of %s\n", info.sequences,
               absl::FormatDuration(absl::FromChrono(info.lease)));
  PrintModelLines(models);
  return absl::OkStatus();
}

absl::Status PrintModels(const Client& client, bool as_json) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<ModelInfo> models, client.ListModels());
  if (as_json) {
    PrintJson(ConvertModelsToJson(models));
  } else {
    PrintModelLines(models);
  }
  return absl::OkStatus();
}

absl::Status PrintHealth(Endpoint& server, bool as_json) {
  using grpc::health::v1::HealthCheckResponse;
  HealthCheckResponse response;
  ATTND_RETURN_IF_ERROR(server.CallUnary("/grpc.health.v1.Health/Check",
                                         grpc::health::v1::HealthCheckRequest(), response));
  const std::string& status_name = HealthCheckResponse::ServingStatus_Name(response.status());
  if (as_json) PrintJson(Json::object({{"status", status_name}}));
  if (response.status() != HealthCheckResponse::SERVING)
    return absl::UnavailableError("the server is " + status_name);
  if (!as_json) absl::PrintF("%s\n", status_name);
  return absl::OkStatus();
}

absl::Status PrintSequences(Endpoint& server, const std::string& model_name, bool as_json) {
  v1::ListSequencesRequest request;
  request.set_model(model_name);
  Json json_rows = Json::array();
  // The listing is paginated: each request starts after the last ID received.
  while (true) {
    v1::ListSequencesResponse response;
    ATTND_RETURN_IF_ERROR(server.CallUnary("ListSequences", request, response));
    if (!as_json && request.after().empty()) {
      absl::PrintF("%-16s %10s %10s %8s  %-8s  %s\n", "id", "tokens", "MiB", "idle s", "kind",
                   "model");
    }
    for (const v1::SequenceSummary& sequence : response.sequences()) {
      const char* kind = sequence.pinned() ? "pin" : "sequence";
      if (sequence.block_count() > 0) kind = "pool";
      if (as_json) {
        json_rows.push_back({{"id", sequence.id()},
                             {"tokens", sequence.tokens()},
                             {"bytes", sequence.bytes()},
                             {"idle_ms", sequence.idle_ms()},
                             {"kind", kind},
                             {"model", sequence.model()}});
      } else {
        absl::PrintF("%-16s %10d %10.2f %8.1f  %-8s  %s\n", absl::CHexEscape(sequence.id()),
                     sequence.tokens(), static_cast<double>(sequence.bytes()) / (1 << 20),
                     static_cast<double>(sequence.idle_ms()) / 1e3, kind,
                     EscapeForMessage(sequence.model()));
      }
      request.set_after(sequence.id());
    }
    if (response.sequences().empty()) break;
  }
  if (as_json) PrintJson(json_rows);
  return absl::OkStatus();
}

absl::Status RemoveSequences(Endpoint& server, std::span<const std::string> ids) {
  v1::RemoveSequencesRequest request;
  request.mutable_ids()->Add(ids.begin(), ids.end());
  v1::SequencesResponse response;
  return server.CallUnary("RemoveSequences", request, response);
}

}  // namespace attnd
