// Start-up code that the server and attnctl share.
#pragma once

#include <string>
#include <vector>

namespace attnd {

// Parses the flags, and returns the positional arguments. Exits after --help, -h or --version, and
// after an invalid flag.
std::vector<std::string> ParseCommandLine(int argc, char** argv, const char* usage);

// Raises the soft limit on file descriptors to the hard limit. Each connection takes two, and the
// usual soft limit is 1,024.
void RaiseDescriptorLimit();

}  // namespace attnd
