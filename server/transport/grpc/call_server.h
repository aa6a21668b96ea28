// Accepts the gRPC calls of one port, routes them by method name, and runs them.
#pragma once

#include <atomic>

#include "grpcpp/generic/async_generic_service.h"
#include "server/transport/grpc/call_slots.h"
#include "server/transport/grpc/completion_queue_threads.h"
#include "server/transport/grpc/grpc_service.h"
#include "server/transport/grpc/reflection.h"

namespace attnd {

// Serves attnd's methods and reflection, and returns UNIMPLEMENTED for any other method. Health
// checks do not reach it, because gRPC serves those itself.
class CallServer {
 public:
  // The gRPC server that `generic_service` is registered with must be running, and must be shut
  // down before this object is destroyed. `service` is null on the health port.
  CallServer(grpc::AsyncGenericService& generic_service, grpc::ServerCompletionQueue& queue,
             GrpcService* service);

 private:
  class Call;

  grpc::AsyncGenericService& generic_service_;
  grpc::ServerCompletionQueue& queue_;
  GrpcService* const service_;
  const ReflectionService reflection_;
  std::atomic<int> reflection_call_count_ = 0;
  CallSlots slots_;
  CompletionQueueThreads threads_;  // Declared last, so that every call ends first.
};

}  // namespace attnd
