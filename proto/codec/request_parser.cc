#include "proto/codec/request_parser.h"

#include "common/status.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "proto/api/limits.h"
#include "proto/codec/wire_format.h"

namespace attnd {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;

// A step entry with the default attention pattern has at most seven fields.
constexpr int64_t kMaxFields = 8 * kMaxStepEntries;
// An entry of four fields takes about 1.3 KB as a message, a struct and the planner's records.
constexpr int64_t kParsedBytesPerField = 320;
// Token IDs and a plan's values never become structs, and one encoded byte parses to at most four,
// so this many encoded bytes count as one field.
constexpr int kTokenIdBytesPerField = 24;

absl::Status MalformedRequestError(const Descriptor& type) {
  return InvalidArgumentError("the request is not a well-formed %s", type.full_name());
}

// Returns the wire type of one unpacked value of `field`.
WireType GetValueWireType(const FieldDescriptor& field) {
  switch (field.type()) {
    case FieldDescriptor::TYPE_STRING:
    case FieldDescriptor::TYPE_BYTES:
    case FieldDescriptor::TYPE_MESSAGE:
      return WireType::kLengthDelimited;
    case FieldDescriptor::TYPE_DOUBLE:
    case FieldDescriptor::TYPE_FIXED64:
    case FieldDescriptor::TYPE_SFIXED64:
      return WireType::kFixed64;
    case FieldDescriptor::TYPE_FLOAT:
    case FieldDescriptor::TYPE_FIXED32:
    case FieldDescriptor::TYPE_SFIXED32:
      return WireType::kFixed32;
    default:
      return WireType::kVarint;
  }
}

// Skips a value that is not length-delimited. Returns false if the input ends first.
bool SkipScalar(CodedInputStream& input, WireType type) {
  uint64_t ignored = 0;
  if (type == WireType::kVarint) return input.ReadVarint64(&ignored);
  return input.Skip(type == WireType::kFixed64 ? 8 : 4);
}

// Validates one encoded message, and adds its fields and its submessages' fields to `field_count`.
// NOLINTNEXTLINE(misc-no-recursion): the depth is at most that of the schema, which has no cycle.
absl::Status ScanMessage(CodedInputStream& input, const Descriptor& type, int64_t& field_count) {
  for (uint32_t tag = input.ReadTag(); tag != 0; tag = input.ReadTag()) {
    const FieldDescriptor* field = type.FindFieldByNumber(GetFieldNumber(tag));
    if (field == nullptr) {
      return absl::UnimplementedError(
          absl::StrFormat("%s has field number %d, which this server does not know",
                          type.full_name(), GetFieldNumber(tag)));
    }
    const WireType wire_type = GetWireType(tag);
    const bool is_packed = field->is_packable() && wire_type == WireType::kLengthDelimited;
    if (!is_packed && wire_type != GetValueWireType(*field)) return MalformedRequestError(type);

    int length = 0;
    if (wire_type != WireType::kLengthDelimited) {
      if (!SkipScalar(input, wire_type)) return MalformedRequestError(type);
    } else if (!input.ReadVarintSizeAsInt(&length)) {
      return MalformedRequestError(type);
    } else if (field->message_type() != nullptr) {
      const CodedInputStream::Limit outer_limit = input.PushLimit(length);
      ATTND_RETURN_IF_ERROR(ScanMessage(input, *field->message_type(), field_count));
      input.PopLimit(outer_limit);
    } else {
      if (!input.Skip(length)) return MalformedRequestError(type);
      // A packed value takes at least one byte.
      const bool is_token_ids = field->type() == FieldDescriptor::TYPE_UINT32;
      if (is_packed) field_count += is_token_ids ? length / kTokenIdBytesPerField : length;
    }
    if (++field_count > kMaxFields)
      return InvalidArgumentError("the request has more than %d fields", kMaxFields);
  }
  return input.ConsumedEntireMessage() ? absl::OkStatus() : MalformedRequestError(type);
}

}  // namespace

absl::Status ParseRequest(google::protobuf::io::ZeroCopyInputStream& scan_input,
                          google::protobuf::io::ZeroCopyInputStream& parse_input,
                          google::protobuf::Message& request, MemoryReserver reserve_memory) {
  CodedInputStream input(&scan_input);
  int64_t field_count = 0;
  ATTND_RETURN_IF_ERROR(ScanMessage(input, *request.GetDescriptor(), field_count));
  ATTND_RETURN_IF_ERROR(
      reserve_memory(input.CurrentPosition() + field_count * kParsedBytesPerField));
  if (request.ParseFromZeroCopyStream(&parse_input)) return absl::OkStatus();
  return InvalidArgumentError("the request is not a well-formed %s; is a string not UTF-8?",
                              request.GetTypeName());
}

absl::Status ParseRequest(const std::string& bytes, google::protobuf::Message& request,
                          MemoryReserver reserve_memory) {
  const int size = static_cast<int>(bytes.size());
  google::protobuf::io::ArrayInputStream scan_input(bytes.data(), size);
  google::protobuf::io::ArrayInputStream parse_input(bytes.data(), size);
  return ParseRequest(scan_input, parse_input, request, reserve_memory);
}

}  // namespace attnd
