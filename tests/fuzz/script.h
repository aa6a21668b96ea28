// A script is one fuzzer input: a short list of calls that run in order on an empty server.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"

namespace attnd::fuzz {

// The transport for a script's Stream calls. All other calls use the unary gRPC handlers.
enum class Transport : uint8_t { kGrpc, kShm };

struct ScriptCall {
  // If it is null, this is not a real call: `bytes` is then an XOR mask that corrupts the message
  // slot headers of the next shared-memory call.
  const google::protobuf::MethodDescriptor* method = nullptr;
  std::string bytes;             // The serialized request.
  bool is_quota_tenant = false;  // Selects one of two tenants, of which one has a quota.

  bool operator==(const ScriptCall&) const = default;
};
using Script = std::vector<ScriptCall>;

inline constexpr size_t kMaxCallCount = 12;

// Never fails: every byte string decodes to some script.
Script ParseScript(absl::string_view input);
std::string SerializeScript(const Script& script);

const google::protobuf::ServiceDescriptor& GetServiceDescriptor();
// Returns null if `method_index` is not less than the service's method count.
const google::protobuf::MethodDescriptor* FindMethodByIndex(int method_index);
std::unique_ptr<google::protobuf::Message> CreateMessage(const google::protobuf::Descriptor* type);

// Returns the handle of the `ordinal`th sequence that a script creates, counting from 1. Handles
// are deterministic because script_runner.cc replaces getentropy.
std::string GetSequenceHandle(int ordinal);

}  // namespace attnd::fuzz
