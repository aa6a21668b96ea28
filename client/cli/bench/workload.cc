#include "client/cli/bench/workload.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace attnd {
namespace {

constexpr int64_t kMaxSettingValue = 1 << 24;

// Applies one KEY=VALUE setting to `workload`.
absl::Status ApplySetting(Workload& workload, absl::string_view setting) {
  const std::pair<std::string, std::string> key_and_value =
      absl::StrSplit(setting, absl::MaxSplits('=', 1));
  const auto& [key, value_text] = key_and_value;
  if (key == "type") {
    ATTND_ASSIGN_OR_RETURN(workload.kv_type, ParseDataType(value_text));
    return absl::OkStatus();
  }
  if (key == "mask") {
    ATTND_ASSIGN_OR_RETURN(workload.mask_type, ParseDataType(value_text));
    return absl::OkStatus();
  }
  if (key == "call" && (value_text == "append" || value_text == "stateless")) {
    workload.call_kind =
        value_text == "append" ? Workload::CallKind::kAppend : Workload::CallKind::kStateless;
    return absl::OkStatus();
  }

  // A setting whose field is not an int64_t is parsed into `value`, and converted below.
  int64_t value = 0;
  Layer& layer = workload.layer;
  const std::map<std::string, int64_t*> integer_settings = {
      {"sequences", &workload.sequence_count},
      {"cached", &workload.cached_tokens},
      {"first_cached", &workload.first_cached_tokens},
      {"shared", &workload.shared_prefix_tokens},
      {"new", &workload.new_tokens},
      {"q_heads", &layer.q_heads},
      {"kv_heads", &layer.kv_heads},
      {"dim", &layer.qk_dim},
      {"others", &workload.idle_sequence_count},
      {"key_bias", &workload.key_bias},
      {"copies", &workload.copy_count},
      {"clients", &workload.client_count},
      {"rate", &workload.steps_per_second},
      {"ragged", &value},
      {"tree", &value},
      {"v_dim", &value},
      {"window", &value},
      {"chunk", &value},
      {"softcap", &value},
      {"alibi", &value},
      {"sinks", &value},
      {"sinks_per_step", &value}};
  const auto entry = integer_settings.find(key);
  if (entry == integer_settings.end() || !absl::SimpleAtoi(value_text, entry->second)) {
    return InvalidArgumentError(
        "the setting is %s; expected type=TYPE, mask=TYPE, call=append, call=stateless, or "
        "KEY=INTEGER where KEY is one of %s",
        EscapeForMessage(setting), absl::StrJoin(std::views::keys(integer_settings), ", "));
  }
  const int64_t min_value = key == "cached" || key == "shared" ? 0 : 1;
  ATTND_RETURN_IF_ERROR(CheckRange(key, *entry->second, min_value, kMaxSettingValue));
  if (key == "ragged") workload.is_ragged = true;
  if (key == "tree") workload.is_tree = true;
  if (key == "sinks_per_step") layer.sinks_per_step = true;
  if (key == "v_dim") layer.v_dim = value;
  if (key == "window") layer.window = value;
  if (key == "chunk") layer.chunk = value;
  if (key == "softcap") layer.softcap = static_cast<float>(value);
  if (key == "alibi") layer.alibi_slopes = AlibiSlopes(layer.q_heads);
  if (key == "sinks") layer.sinks.assign(layer.q_heads, static_cast<float>(value));
  return absl::OkStatus();
}

// Rejects settings that the workload's kind of call does not support.
absl::Status ValidateCallKind(const Workload& workload) {
  const std::optional<DataType>& mask_type = workload.mask_type;
  if (workload.call_kind != Workload::CallKind::kStateless)
    return mask_type ? InvalidArgumentError("mask requires call=stateless") : absl::OkStatus();
  const Layer& layer = workload.layer;
  if (workload.is_ragged || workload.is_tree || workload.first_cached_tokens > 0 ||
      workload.shared_prefix_tokens > 0 || layer.chunk || layer.v_from_k || layer.sinks_per_step ||
      !IsFloat(workload.kv_type)) {
    return InvalidArgumentError(
        "call=stateless requires a float type, and does not support ragged, tree, first_cached, "
        "shared, chunk, sinks_per_step or an MLA workload");
  }
  if (mask_type && mask_type != DataType::kBool && !IsFloat(*mask_type))
    return InvalidArgumentError("mask is %s; expected bool or a float type",
                                GetTypeName(*mask_type));
  return absl::OkStatus();
}

}  // namespace

Range Workload::GetQueryPositions(int64_t sequence_index) const {
  const auto get_length = [&](int64_t mean_length) {
    return is_ragged ? mean_length * (2 * sequence_index + 1) / sequence_count : mean_length;
  };
  const int64_t first_position = sequence_index == 0 && first_cached_tokens > 0
                                     ? first_cached_tokens
                                     : get_length(cached_tokens);
  return {first_position, first_position + Max(1, get_length(new_tokens))};
}

std::span<const Workload> GetStandardWorkloads() {
  using enum DataType;
  const auto make_mla_layer = [](int64_t q_heads) {
    return Layer{.q_heads = q_heads, .kv_heads = 1, .qk_dim = 576, .v_dim = 512, .v_from_k = true};
  };
  static const std::vector<Workload> workloads = {
      {.name = "decode-batch", .sequence_count = 16, .cached_tokens = 4096},
      {.name = "decode-long", .cached_tokens = 65536},
      {.name = "decode-short", .cached_tokens = 512, .copy_count = 1},
      {.name = "decode-int8", .sequence_count = 16, .cached_tokens = 4096, .kv_type = kInt8},
      {.name = "decode-fp8", .sequence_count = 16, .cached_tokens = 4096, .kv_type = kFp8},
      {.name = "decode-int4", .sequence_count = 16, .cached_tokens = 4096, .kv_type = kInt4},
      {.name = "mla-128", .sequence_count = 4, .cached_tokens = 4096, .layer = make_mla_layer(128)},
      {.name = "mla-16", .sequence_count = 16, .cached_tokens = 4096, .layer = make_mla_layer(16)},
      {.name = "prefill-2k", .new_tokens = 2048},
      {.name = "prefill-window",
       .new_tokens = 4096,
       .layer = {.q_heads = 32, .kv_heads = 8, .qk_dim = 128, .window = 512}},
      {.name = "prefill-chunk", .cached_tokens = 3840, .new_tokens = 256},
      {.name = "shared-prefix",
       .sequence_count = 32,
       .cached_tokens = 8192 + 128,
       .shared_prefix_tokens = 8192}};
  return workloads;
}

absl::StatusOr<Workload> ParseWorkload(const std::string& spec) {
  const std::vector<std::string> fields = absl::StrSplit(spec, ',');
  const std::span<const Workload> standard_workloads = GetStandardWorkloads();
  const auto base_workload = std::ranges::find(standard_workloads, fields[0], &Workload::name);
  if (base_workload == standard_workloads.end()) {
    return InvalidArgumentError(
        "the workload is %s; expected one of %s", EscapeForMessage(fields[0]),
        absl::StrJoin(standard_workloads | std::views::transform(&Workload::name), ", "));
  }
  Workload workload = *base_workload;
  workload.name = spec;
  for (const std::string& setting : fields | std::views::drop(1))
    ATTND_RETURN_IF_ERROR(ApplySetting(workload, setting));
  ATTND_RETURN_IF_ERROR(ValidateCallKind(workload));
  return workload;
}

}  // namespace attnd
