#include "proto/codec/zero_copy_field.h"

#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "proto/codec/wire_format.h"

namespace attnd {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

bool CopyRawBytes(CodedInputStream& input, int size, CodedOutputStream& output) {
  std::string bytes;
  if (!input.ReadString(&bytes, size)) return false;
  output.WriteString(bytes);
  return true;
}

// Copies the field whose `tag` has just been read. Returns false if it is malformed.
bool CopyField(CodedInputStream& input, uint32_t tag, CodedOutputStream& output) {
  output.WriteTag(tag);
  switch (GetWireType(tag)) {
    case WireType::kVarint: {
      uint64_t value = 0;
      if (!input.ReadVarint64(&value)) return false;
      output.WriteVarint64(value);
      return true;
    }
    case WireType::kLengthDelimited: {
      int size = 0;
      if (!input.ReadVarintSizeAsInt(&size)) return false;
      output.WriteVarint32(size);
      return CopyRawBytes(input, size, output);
    }
    case WireType::kFixed64:
      return CopyRawBytes(input, 8, output);
    case WireType::kFixed32:
      return CopyRawBytes(input, 4, output);
  }
  return false;
}

}  // namespace

std::string EncodeFieldHeaders(FieldPath path, size_t value_bytes) {
  // Each length covers the headers inside it, so the innermost header is built first.
  std::string headers;
  for (; !path.empty(); path = path.first(path.size() - 1)) {
    uint8_t header[16];
    uint8_t* const tag_end = CodedOutputStream::WriteTagToArray(
        MakeTag(path.back(), WireType::kLengthDelimited), header);
    headers.insert(headers.begin(), header,
                   CodedOutputStream::WriteVarint64ToArray(headers.size() + value_bytes, tag_end));
  }
  return headers;
}

// NOLINTNEXTLINE(misc-no-recursion): the depth is at most the length of `path`.
bool ParseWithoutField(CodedInputStream& input, google::protobuf::Message& message, FieldPath path,
                       absl::FunctionRef<bool(int size)> read_value) {
  if (path.empty()) return read_value(input.BytesUntilLimit());
  std::string other_fields;
  {
    google::protobuf::io::StringOutputStream sink(&other_fields);
    CodedOutputStream output(&sink, /*do_eager_refresh=*/false);
    for (uint32_t tag = input.ReadTag(); tag != 0; tag = input.ReadTag()) {
      if (tag != MakeTag(path[0], WireType::kLengthDelimited)) {
        if (CopyField(input, tag, output)) continue;
        return false;
      }
      int size = 0;
      if (!input.ReadVarintSizeAsInt(&size)) return false;
      google::protobuf::Message& submessage =
          path.size() == 1 ? message
                           : *message.GetReflection()->MutableMessage(
                                 &message, message.GetDescriptor()->FindFieldByNumber(path[0]));
      const CodedInputStream::Limit outer_limit = input.PushLimit(size);
      if (!ParseWithoutField(input, submessage, path.subspan(1), read_value)) return false;
      input.PopLimit(outer_limit);
    }
  }
  return input.ConsumedEntireMessage() && message.MergeFromString(other_fields);
}

}  // namespace attnd
