#include "common/flags/command_line.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text_file.h"

namespace attnd {
namespace {

// Flag files can include other flag files, so this bound stops a cycle.
constexpr int kMaxFlagFileDepth = 8;

// Replaces each --flagfile argument with the file's flags. Abseil's own reader would keep a
// byte-order mark, a carriage return or a trailing space as part of a flag.
// NOLINTNEXTLINE(misc-no-recursion): the depth is at most kMaxFlagFileDepth.
absl::Status ExpandFlagFiles(const std::vector<std::string>& arguments, int depth,
                             std::vector<std::string>& expanded) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool has_separate_value = arguments[i] == "--flagfile" && i + 1 < arguments.size();
    const std::string argument = has_separate_value ? "--flagfile=" + arguments[++i] : arguments[i];
    absl::string_view paths = argument;
    if (!absl::ConsumePrefix(&paths, "--flagfile=")) {
      expanded.push_back(argument);
      continue;
    }
    for (const absl::string_view path_view : absl::StrSplit(paths, ',', absl::SkipEmpty())) {
      const std::string path(path_view);
      const absl::StatusOr<std::string> text =
          depth < kMaxFlagFileDepth
              ? ReadTextFile(path)
              : InvalidArgumentError("flag files name each other in a loop, or more than %d deep",
                                     depth);
      ATTND_RETURN_IF_ERROR(PrefixErrorWithFile("flag file", path, text.status()));
      std::vector<std::string> flags;
      for (const absl::string_view line : absl::StrSplit(*text, '\n')) {
        const absl::string_view flag = absl::StripAsciiWhitespace(line);
        if (!flag.empty() && flag[0] != '#') flags.emplace_back(flag);
      }
      ATTND_RETURN_IF_ERROR(ExpandFlagFiles(flags, depth + 1, expanded));
    }
  }
  return absl::OkStatus();
}

bool IsHelpFlag(absl::string_view argument) {
  if (!absl::ConsumePrefix(&argument, "-")) return false;
  absl::ConsumePrefix(&argument, "-");
  return argument == "h" || absl::StartsWith(argument, "help");
}

// Abseil's own help has no -h, and exits with status 1.
void PrintHelp(absl::string_view program_path, const char* usage) {
  absl::PrintF("%s: %s\n\nFlags:\n", program_path.substr(program_path.rfind('/') + 1), usage);
  const auto all_flags = absl::GetAllFlags();
  for (const auto& [name, flag] : std::map(all_flags.begin(), all_flags.end())) {
    // Leaves out the libraries' flags.
    if (absl::StrContains(flag->Filename(), "absl/") || absl::StartsWith(name, "grpc_")) continue;
    const std::string default_value = flag->DefaultValue();
    absl::PrintF("  --%s (default: %s)\n      %s\n", name,
                 default_value.empty() ? "none" : default_value, flag->Help());
  }
  absl::PrintF("\n--flagfile=PATH reads flags from a file, and --version prints the version.\n");
}

}  // namespace

std::vector<std::string> ParseCommandLine(int argc, char** argv, const char* usage) {
  absl::FlagsUsageConfig config;
  config.version_string = [] { return "attnd " ATTND_VERSION "\n"; };
  absl::SetFlagsUsageConfig(config);
  absl::SetProgramUsageMessage(usage);

  std::vector<std::string> arguments;
  if (const absl::Status status = ExpandFlagFiles({argv, argv + argc}, 0, arguments);
      !status.ok()) {
    // Abseil reports an invalid flag in the same way.
    absl::FPrintF(stderr, "ERROR: %s\n", status.message());
    std::exit(1);
  }
  if (std::any_of(arguments.begin(), std::ranges::find(arguments, "--"), IsHelpFlag)) {
    PrintHelp(arguments[0], usage);
    std::exit(0);
  }
  std::vector<char*> pointers;
  pointers.reserve(arguments.size());
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  const std::vector<char*> positional_arguments =
      absl::ParseCommandLine(static_cast<int>(pointers.size()), pointers.data());
  return {positional_arguments.begin() + 1, positional_arguments.end()};
}

void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace attnd
