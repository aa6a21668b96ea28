// Runs fuzzer scripts against the server's real handlers.
#pragma once

#include <vector>

#include "server/transport/grpc/grpc_service.h"
#include "tests/fuzz/corrupting_shm_client.h"
#include "tests/fuzz/script.h"

namespace attnd::fuzz {

// Uses a small CPU backend and no network. It aborts if a reply is malformed, if a call fails with
// an internal error, or if a script leaks a page.
class ScriptRunner {
 public:
  explicit ScriptRunner(Transport transport);

  // Returns the status of each call that got a reply, and then deletes all sequences and models.
  std::vector<absl::Status> RunScript(const Script& script);

 private:
  absl::Status CallUnary(const ScriptCall& call, const CallContext& context);
  void ResetServer();

  const Transport transport_;
  Engine engine_;
  Metrics metrics_;
  Handlers handlers_;
  RequestMemoryBudget memory_budget_{0};  // GrpcService requires one, but no call is charged to it.
  GrpcService service_;
  GuardedRegion region_;
};

}  // namespace attnd::fuzz
