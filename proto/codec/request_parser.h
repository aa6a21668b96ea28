// Parses requests from untrusted clients, with a bound on the memory that parsing can take.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "google/protobuf/io/zero_copy_stream.h"
#include "google/protobuf/message.h"

namespace attnd {

// Reserves the memory that a parsed request will take, or returns the reason why it cannot.
using MemoryReserver = absl::FunctionRef<absl::Status(int64_t bytes)>;
inline absl::Status ReserveUnlimited(int64_t) { return absl::OkStatus(); }

// Scans an encoded request, calls `reserve_memory`, and then parses the request. `scan_input` and
// `parse_input` must yield the same bytes. The scan skips tensor values, and rejects
//  - unknown fields, since the server would otherwise ignore a feature that the client requested;
//  - too many fields, since an empty entry takes 2 bytes on the wire but 70 once it is parsed.
absl::Status ParseRequest(google::protobuf::io::ZeroCopyInputStream& scan_input,
                          google::protobuf::io::ZeroCopyInputStream& parse_input,
                          google::protobuf::Message& request,
                          MemoryReserver reserve_memory = ReserveUnlimited);
// This overload takes a request in one contiguous buffer.
absl::Status ParseRequest(const std::string& bytes, google::protobuf::Message& request,
                          MemoryReserver reserve_memory = ReserveUnlimited);

}  // namespace attnd
