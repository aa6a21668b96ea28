// Converts between Protobuf messages and gRPC's byte buffers.
#pragma once

#include "google/protobuf/message_lite.h"
#include "grpc/grpc.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "grpcpp/support/slice.h"

namespace attnd {

// Channel arguments for client and server, so that HTTP/2 flow control does not throttle the first
// large tensors. gRPC's bandwidth-delay probing must stay enabled, or a connection's window would
// stay at 64 KiB.
inline constexpr std::pair<const char*, int> kBulkTransferSettings[] = {
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20}, {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20}};

inline grpc::ByteBuffer SerializeToBuffer(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.ByteSizeLong());
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): nothing else holds the slice yet.
  message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return {&slice, 1};
}

// Returns false if `bytes` is malformed. Clears `bytes` in either case.
inline bool ParseFromBuffer(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) {
  bool parsed = false;
  {
    grpc::ProtoBufferReader reader(&bytes);
    parsed = reader.status().ok() && message.ParseFromZeroCopyStream(&reader);
  }
  bytes.Clear();
  return parsed;
}

}  // namespace attnd
