#include "tests/fuzz/script.h"

#include "absl/strings/escaping.h"
#include "attnd/v1/attnd.pb.h"
#include "common/random_id.h"

namespace attnd::fuzz {
namespace {

// An encoded call has one byte for its method index and tenant, two little-endian bytes for the
// request's size, and then the request.
constexpr size_t kHeaderBytes = 3;
constexpr size_t kMaxCallBytes = UINT16_MAX;

}  // namespace

Script ParseScript(absl::string_view input) {
  Script script;
  while (input.size() >= kHeaderBytes && script.size() < kMaxCallCount) {
    const auto get_byte = [&](size_t index) { return static_cast<uint8_t>(input[index]); };
    const int method_index = get_byte(0) / 2;
    const ScriptCall& call = script.emplace_back(
        ScriptCall{FindMethodByIndex(method_index),
                   std::string(input.substr(kHeaderBytes, get_byte(1) + 256 * get_byte(2))),
                   get_byte(0) % 2 == 1});
    input.remove_prefix(kHeaderBytes + call.bytes.size());
  }
  return script;
}

std::string SerializeScript(const Script& script) {
  std::string input;
  for (const ScriptCall& call : script) {
    const int method_index =
        call.method != nullptr ? call.method->index() : GetServiceDescriptor().method_count();
    const size_t size = std::min(call.bytes.size(), kMaxCallBytes);
    input += {static_cast<char>(2 * method_index + int{call.is_quota_tenant}),
              static_cast<char>(size % 256), static_cast<char>(size / 256)};
    input.append(call.bytes, 0, size);
  }
  return input;
}

const google::protobuf::ServiceDescriptor& GetServiceDescriptor() {
  static const auto* const service = v1::Tensor::descriptor()->file()->service(0);
  return *service;
}

const google::protobuf::MethodDescriptor* FindMethodByIndex(int method_index) {
  const google::protobuf::ServiceDescriptor& service = GetServiceDescriptor();
  return method_index < service.method_count() ? service.method(method_index) : nullptr;
}

std::unique_ptr<google::protobuf::Message> CreateMessage(const google::protobuf::Descriptor* type) {
  return std::unique_ptr<google::protobuf::Message>(
      google::protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

std::string GetSequenceHandle(int ordinal) {
  return absl::BytesToHexString(std::string(kRandomIdLength / 2, static_cast<char>(ordinal)));
}

}  // namespace attnd::fuzz
