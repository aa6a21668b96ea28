// attnctl, the command-line tool: its flags, and the table that maps each command to a function.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <ranges>

#include "absl/flags/flag.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "attnd/client.h"
#include "client/cli/bench/bench.h"
#include "client/cli/commands/inspect.h"
#include "client/cli/commands/top.h"
#include "client/cli/commands/verify.h"
#include "client/cli/json.h"
#include "common/flags/command_line.h"
#include "common/net/credentials.h"
#include "common/status.h"
#include "common/text_file.h"
#include "proto/codec/model_file.h"

ABSL_FLAG(std::string, server, "127.0.0.1:7411", "The server's address: HOST:PORT or unix:PATH");
ABSL_FLAG(std::string, token_file, "", "A file that contains the authentication token");
ABSL_FLAG(bool, tls, false,
          "Use TLS with the system's CAs; implied by --tls_ca, --tls_cert and --tls_key");
ABSL_FLAG(std::string, tls_ca, "", "PEM file of the CAs to trust instead of the system's");
ABSL_FLAG(std::string, tls_cert, "", "PEM file of a client certificate");
ABSL_FLAG(std::string, tls_key, "", "PEM file of the client certificate's private key");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(2), "The timeout of each call");
ABSL_FLAG(absl::Duration, duration, absl::Seconds(1), "How long bench runs each workload");
ABSL_FLAG(bool, json, false, "Print listings and reports as JSON");
ABSL_FLAG(bool, shared_memory, true, "Use shared memory if the server is on this machine");
ABSL_FLAG(absl::Duration, interval, absl::Seconds(1), "The time between top's updates");
ABSL_FLAG(uint32_t, count, 0, "The number of updates that top prints; 0 for no limit");

namespace attnd {
namespace {

constexpr char kUsage[] = R"(inspects and tests an attnd server

  attnctl devices              list this machine's Vulkan devices; needs no server
  attnctl health               fail unless the server is SERVING
  attnctl info                 show the backend, memory usage and models
  attnctl top                  show live rates, latencies and cache usage
  attnctl models               list the models
  attnctl create FILE...       create models from JSON files, such as those in deploy/models
  attnctl delete MODEL...      delete models that have no sequences
  attnctl sequences [MODEL]    list the sequences and pins
  attnctl release ID...        release sequences and pins, by the IDs in that list
  attnctl verify               compare the server's outputs with the f64 reference
  attnctl bench [WORKLOAD...]  time the standard workloads, or custom ones such as
                               decode-batch,sequences=4,cached=1000,type=f16
                               With clients=N or rate=STEPS_PER_SECOND, run them concurrently)";

using Arguments = std::span<const std::string>;
using CommandHandler = std::function<absl::Status(Arguments)>;

bool IsJsonRequested() { return absl::GetFlag(FLAGS_json); }

absl::StatusOr<ConnectOptions> ReadConnectOptions() {
  ConnectOptions options{absl::ToChronoMilliseconds(absl::GetFlag(FLAGS_timeout))};
  if (const std::string path = absl::GetFlag(FLAGS_token_file); !path.empty()) {
    const absl::StatusOr<std::string> token = ReadTextFile(path);
    ATTND_RETURN_IF_ERROR(PrefixErrorWithFile("token file", path, token.status()));
    options.token = std::string(absl::StripAsciiWhitespace(*token));
    ATTND_RETURN_IF_ERROR(
        PrefixErrorWithFile("token file", path, ValidateAuthToken(options.token)));
  }
  const TlsFiles tls{absl::GetFlag(FLAGS_tls_ca), absl::GetFlag(FLAGS_tls_cert),
                     absl::GetFlag(FLAGS_tls_key)};
  if (absl::GetFlag(FLAGS_tls) || !tls.ca.empty() || !tls.cert.empty() || !tls.key.empty())
    options.tls = tls;
  options.shared_memory = absl::GetFlag(FLAGS_shared_memory);
  return options;
}

absl::StatusOr<Client> ConnectToServer() {
  ATTND_ASSIGN_OR_RETURN(const ConnectOptions options, ReadConnectOptions());
  return Client::Connect(absl::GetFlag(FLAGS_server), options);
}

absl::Status RunCreateCommand(const Client& client, Arguments paths) {
  Json created_models = Json::array();
  for (const std::string& path : paths) {
    ATTND_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelFile(path));
    const absl::StatusOr<Model> model = client.CreateModel(spec);
    ATTND_RETURN_IF_ERROR(PrefixErrorWithModelFile(path, model.status()));
    const size_t layer_count = model->spec().layers.size();
    created_models.push_back({{"name", spec.name}, {"layers", layer_count}});
    if (!IsJsonRequested())
      absl::PrintF("model %s has %d layers\n", EscapeForMessage(spec.name), layer_count);
  }
  if (IsJsonRequested()) PrintJson(created_models);
  return absl::OkStatus();
}

absl::Status RunDeleteCommand(const Client& client, Arguments names) {
  // DeleteModel ignores an unknown name, but on a command line that is probably a typo.
  for (const std::string& name : names) ATTND_RETURN_IF_ERROR(client.GetModel(name).status());
  for (const std::string& name : names) ATTND_RETURN_IF_ERROR(client.DeleteModel(name));
  return absl::OkStatus();
}

absl::Status RunVerifyCommand(const Client& client, Arguments /*arguments*/) {
  int failure_count = 0;
  Json results = Json::array();
  ATTND_RETURN_IF_ERROR(VerifyServer(client, [&](const VerifyResult& result) {
    if (!result.has_passed()) ++failure_count;
    results.push_back({{"name", result.name},
                       {"error", result.error},
                       {"bound", result.error_bound},
                       {"passed", result.has_passed()}});
    if (IsJsonRequested()) return;
    absl::PrintF("%-14s error %.2e, bound %.1e  %s\n", result.name, result.error,
                 result.error_bound, result.has_passed() ? "ok" : "WRONG");
  }));
  if (IsJsonRequested()) PrintJson(results);
  if (failure_count == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(failure_count, " cases exceed their error bounds"));
}

absl::Status RunTopCommand(Endpoint& server, Arguments /*arguments*/) {
  const absl::Duration interval = absl::GetFlag(FLAGS_interval);
  ATTND_RETURN_IF_ERROR(
      CheckRange("interval, in ms,", absl::ToInt64Milliseconds(interval), 10, 3'600'000));
  return MonitorServer(server, absl::ToChronoNanoseconds(interval), absl::GetFlag(FLAGS_count),
                       IsJsonRequested());
}

absl::Status RunBenchCommand(Arguments workload_specs) {
  const absl::Duration duration = absl::GetFlag(FLAGS_duration);
  ATTND_RETURN_IF_ERROR(
      CheckRange("duration, in hours,", absl::ToInt64Hours(duration), 0, 24 * 365));
  return RunBenchmark(workload_specs, {.connect = ConnectToServer,
                                       .duration = absl::ToChronoNanoseconds(duration),
                                       .as_json = IsJsonRequested()});
}

// Returns a handler that connects to the server and passes the client to `handler`.
CommandHandler BindClient(absl::Status (*handler)(const Client&, Arguments)) {
  return [handler](Arguments arguments) {
    ATTND_ASSIGN_OR_RETURN(const Client client, ConnectToServer());
    return handler(client, arguments);
  };
}

// Like BindClient, for commands that need an RPC that Client does not expose.
CommandHandler BindEndpoint(absl::Status (*handler)(Endpoint&, Arguments)) {
  return [handler](Arguments arguments) {
    ATTND_ASSIGN_OR_RETURN(const ConnectOptions options, ReadConnectOptions());
    ATTND_ASSIGN_OR_RETURN(const auto server, Endpoint::Open(absl::GetFlag(FLAGS_server), options));
    return handler(*server, arguments);
  };
}

struct Command {
  std::string name;
  CommandHandler handler;
  size_t max_argument_count = 0;
  // Describes the first argument, for an error message. Null if the command requires none.
  const char* required_argument = nullptr;
};

// `command_line` holds the command's name and then its arguments, without flags.
absl::Status RunCommand(Arguments command_line) {
  const Command commands[] = {
      {"devices", [](Arguments) { return PrintDevices(IsJsonRequested()); }},
      {"health", BindEndpoint([](Endpoint& server, Arguments) {
         return PrintHealth(server, IsJsonRequested());
       })},
      {"info", BindClient([](const Client& client, Arguments) {
         return PrintInfo(client, IsJsonRequested());
       })},
      {"top", BindEndpoint(RunTopCommand)},
      {"models", BindClient([](const Client& client, Arguments) {
         return PrintModels(client, IsJsonRequested());
       })},
      {"create", BindClient(RunCreateCommand), SIZE_MAX, "the file of a model"},
      {"delete", BindClient(RunDeleteCommand), SIZE_MAX, "the name of a model"},
      {"sequences", BindEndpoint([](Endpoint& server, Arguments arguments) {
         return PrintSequences(server, arguments.empty() ? "" : arguments[0], IsJsonRequested());
       }),
       1},
      {"release", BindEndpoint(RemoveSequences), SIZE_MAX, "the id of a sequence"},
      {"verify", BindClient(RunVerifyCommand)},
      {"bench", RunBenchCommand, SIZE_MAX}};
  const std::string name = command_line.empty() ? "" : command_line[0];
  const Command* command = std::ranges::find(commands, name, &Command::name);
  if (command == std::end(commands)) {
    return InvalidArgumentError(
        "the command is %s; expected one of %s (see --help)", EscapeForMessage(name),
        absl::StrJoin(commands | std::views::transform(&Command::name), ", "));
  }
  const Arguments arguments = command_line.subspan(1);
  if (arguments.size() > command->max_argument_count)
    return InvalidArgumentError("unexpected argument %s",
                                EscapeForMessage(arguments[command->max_argument_count]));
  if (arguments.empty() && command->required_argument != nullptr)
    return InvalidArgumentError("%s needs %s", name, command->required_argument);
  return command->handler(arguments);
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  const absl::Status status = attnd::RunCommand(attnd::ParseCommandLine(argc, argv, attnd::kUsage));
  if (!status.ok()) absl::FPrintF(stderr, "attnctl: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
