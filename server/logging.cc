#include "server/logging.h"

#include <memory>

#include "absl/time/time.h"
#include "common/flags/byte_size.h"
#include "common/log_limiter.h"
#include "common/status.h"
#include "grpc/support/log.h"
#include "nlohmann/json.hpp"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

namespace attnd {
namespace {

class JsonFormatter final : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& entry, spdlog::memory_buf_t& output) override {
    const auto level = spdlog::level::to_string_view(entry.level);
    nlohmann::ordered_json object;
    object["time"] =
        absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(entry.time), absl::UTCTimeZone());
    object["level"] = std::string(level.data(), level.size());
    object["message"] = std::string(entry.payload.data(), entry.payload.size());
    // A message may contain a file path that is not valid UTF-8. Such bytes become U+FFFD.
    const std::string line = object.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true,
                                         nlohmann::json::error_handler_t::replace) +
                             '\n';
    output.append(line.data(), line.data() + line.size());
  }

  std::unique_ptr<spdlog::formatter> clone() const override {
    return std::make_unique<JsonFormatter>();
  }
};

// Errors are rate-limited, because clients can cause them, for example by failing a TLS handshake.
// gRPC emits other entries only if GRPC_VERBOSITY is set.
void ForwardGrpcLogEntry(gpr_log_func_args* entry) {
  static auto* const limiter = new LogLimiter();
  const bool is_error = entry->severity == GPR_LOG_SEVERITY_ERROR;
  if (const auto suffix = is_error ? limiter->Admit() : "") {
    spdlog::log(is_error ? spdlog::level::err : spdlog::level::info, "gRPC: {}{}",
                absl::CHexEscape(entry->message), *suffix);
  }
}

std::string FormatByteCount(int64_t bytes) { return AbslUnparseFlag(ByteSize{bytes}); }

}  // namespace

absl::Status StartLogging(absl::string_view format) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("attnd"));
  gpr_set_log_function(ForwardGrpcLogEntry);
  if (format == "json") spdlog::set_formatter(std::make_unique<JsonFormatter>());
  if (format == "json" || format == "text") return absl::OkStatus();
  return InvalidArgumentError("log_format is %s; expected text or json", EscapeForMessage(format));
}

void LogSkippedDevice(absl::string_view device, absl::string_view reason) {
  spdlog::info("skipping {}: {}", std::string(device), std::string(reason));
}

void LogBackend(const BackendInfo& backend) {
  spdlog::info("backend {} on {}: {} kernels, {} threads, {} of cache in pages of {} tokens",
               backend.name, backend.device, backend.kernels, backend.thread_count,
               FormatByteCount(backend.pool_bytes), backend.page_tokens);
}

void LogMemoryPlan(const MemoryPlan& plan) {
  spdlog::info(
      "using at most {}MiB of {}MiB of memory, with queue_size {} and shared_memory_total {}",
      plan.total_bytes >> 20, plan.available_bytes >> 20, FormatByteCount(plan.limits.queue_bytes),
      FormatByteCount(plan.limits.total_region_bytes));
  if (plan.host_tier_bytes > 0)
    spdlog::info("offloading to a host tier of {}", FormatByteCount(plan.host_tier_bytes));
}

void LogModelCreation(const std::string& tenant, const ModelSpec& spec) {
  static LogLimiter limiter;
  if (const auto suffix = limiter.Admit()) {
    spdlog::info("created model {}{}: {} layers in {}{}", EscapeForMessage(spec.name),
                 tenant.empty() ? "" : " for tenant " + EscapeForMessage(tenant),
                 spec.layers.size(), GetTypeName(spec.kv_type), *suffix);
  }
}

}  // namespace attnd
