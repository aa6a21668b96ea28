// The client's side of the Stream RPC, which pipelines calls over gRPC.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "client/cpp/transport/call_batch.h"
#include "grpcpp/generic/generic_stub.h"

namespace attnd {

// Adds `token`, unless it is empty, to the call's metadata. Returns `&context`.
grpc::ClientContext* AddAuthToken(grpc::ClientContext& context, const std::string& token);

// Waits for the next event, and sets its `tag` and `ok`. Returns false if there is none by
// `deadline`.
bool GetNextEvent(grpc::CompletionQueue& completion_queue, TimePoint deadline, void*& tag,
                  bool& ok);

// One Stream RPC, which one thread at a time may use. It uses gRPC's asynchronous API, which allows
// a timeout for each reply, and reading while a write is blocked.
class GrpcStream {
 public:
  GrpcStream(grpc::GenericStub& stub, std::chrono::milliseconds timeout, const std::string& token);
  ~GrpcStream();

  // Pipelines the remaining calls, and reads the reply to each one that was sent. A call's own
  // error goes to `calls.failure`. If this function returns an error, the stream must not be used
  // again.
  absl::Status RunCalls(CallBatch& calls);

 private:
  absl::Status WaitForEvent(void*& tag, bool& ok);
  // Reads the final status after a read or a write has failed, and returns the error to report.
  absl::Status FinishBrokenStream();

  const std::chrono::milliseconds timeout_;
  grpc::ClientContext context_;
  grpc::CompletionQueue completion_queue_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::ByteBuffer reply_buffer_;
  grpc::Status final_status_;
  int64_t read_reply_count_ = 0;
  bool should_spin_ = false;
  bool is_server_overloaded_ = false;
  // The address of each flag is also its operation's tag. Starting the RPC counts as a write.
  bool is_writing_ = true;
  bool is_reading_ = false;
  bool is_finishing_ = false;
};

}  // namespace attnd
