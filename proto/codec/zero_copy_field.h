// Sends and receives a large `bytes` field, such as a tensor's values, without copying it into a
// message. A parser merges a submessage that occurs twice, so an encoded message can be followed by
// one more field of a submessage, and the result is still valid Protobuf.
#pragma once

#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/message.h"

namespace attnd {

// The field numbers that lead from the outermost message to a `bytes` field.
using FieldPath = std::span<const int>;

// Returns the tags and lengths to send after an encoded message, so that the next `value_bytes`
// bytes become the value of the field at `path`.
std::string EncodeFieldHeaders(FieldPath path, size_t value_bytes);

// Parses `input` into `message`, except for the field at `path`. For that field it calls
// `read_value`, which must consume `size` bytes of `input`. Returns false if the input is malformed
// or if `read_value` returns false.
bool ParseWithoutField(google::protobuf::io::CodedInputStream& input,
                       google::protobuf::Message& message, FieldPath path,
                       absl::FunctionRef<bool(int size)> read_value);

}  // namespace attnd
