// The method table of attnd.v1.AttentionService, and conversions between gRPC buffers and messages.
#pragma once

#include <functional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "grpcpp/support/byte_buffer.h"
#include "proto/codec/zero_copy_field.h"
#include "server/transport/shm/shm_server.h"

namespace attnd {

// The state of a unary call, apart from its request and response messages.
struct UnaryCall {
  const Authenticator& authenticator;
  const CallContext& context;
  Clock::time_point receive_time = Clock::now();
  Payload payload;
};

// The handlers take requests as bytes. gRPC's generated handlers would parse a request before its
// memory is checked, and would end a stream silently at the first malformed request. Thread-safe.
class GrpcService {
 public:
  static constexpr char kName[] = "attnd.v1.AttentionService";

  using UnaryHandler =
      std::function<absl::StatusOr<grpc::ByteBuffer>(grpc::ByteBuffer& request, UnaryCall&)>;
  struct Method {
    std::string name;
    UnaryHandler unary_handler;  // Null for the Stream method, which StreamSession serves.
  };

  // `auth_tokens` is null if authentication is off, and `shm_server` if shared memory is off.
  GrpcService(Handlers& handlers, RequestMemoryBudget& memory_budget,
              const AuthTokenFile* auth_tokens, ShmServer* shm_server);
  GrpcService(const GrpcService&) = delete;
  GrpcService& operator=(const GrpcService&) = delete;

  // `path` has the form /SERVICE/METHOD. Returns null if this service has no such method.
  const Method* FindMethod(const std::string& path) const;

  Handlers& handlers() const { return handlers_; }
  RequestMemoryBudget& memory_budget() const { return memory_budget_; }
  const AuthTokenFile* auth_tokens() const { return auth_tokens_; }

 private:
  void AddMethod(const char* name, UnaryHandler handler);
  // `handler` has the signature absl::Status(Request&, UnaryCall&, Response&).
  template <class Request, class Response, class Handler>
  void AddUnaryMethod(const char* name, Handler handler);
  template <class Request>
  void AddModelMethod(const char* name);
  // Serves the request as the StreamRequest field that `mutable_field` selects.
  template <class Request>
  void AddSequenceMethod(const char* name, Request* (v1::StreamRequest::*mutable_field)());
  void AddStepMethod(const char* name, Phase phase);

  Handlers& handlers_;
  RequestMemoryBudget& memory_budget_;
  const AuthTokenFile* const auth_tokens_;
  absl::flat_hash_map<std::string, Method> methods_by_path_;  // Constant after construction.
};

// Charges the parsed size to `context`. Clears `bytes`, so that a queued step does not hold two
// copies of its tensors.
absl::Status ParseGrpcRequest(grpc::ByteBuffer& bytes, google::protobuf::Message& request,
                              const CallContext& context);

// Takes ownership of the output tensor in `payload`, so that gRPC sends it without a copy.
// `output_path` lists the field numbers that lead from `response` to the tensor's data.
grpc::ByteBuffer SerializeGrpcReply(const google::protobuf::Message& response, Payload& payload,
                                    FieldPath output_path);

}  // namespace attnd
