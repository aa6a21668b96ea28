// Stops the server on SIGINT, on SIGTERM, or when its device is lost.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <csignal>

#include "server/transport/grpc/grpc_server.h"

namespace attnd {

class ShutdownHandler {
 public:
  // Blocks the signals. Construct it before any other thread starts, so that all inherit the mask.
  ShutdownHandler();

  // Wakes WaitAndDrain. Thread-safe.
  void ReportLostDevice();

  // Waits for a signal or a lost device, and then for at most `timeout` for the running calls. If
  // the device was lost, it exits with status 1, so that a supervisor restarts the process. Call it
  // on the thread that constructed this object.
  void WaitAndDrain(GrpcServer& server, std::chrono::milliseconds timeout);

 private:
  sigset_t signals_{};
  const pthread_t waiting_thread_ = pthread_self();
  std::atomic<bool> is_device_lost_ = false;
};

}  // namespace attnd
