#include "server/transport/shutdown.h"

#include <cstdlib>

#include "spdlog/spdlog.h"

namespace attnd {
namespace {

// No call can succeed on a lost device, so draining only lets the errors reach the clients.
constexpr std::chrono::milliseconds kLostDeviceDrainTimeout{2000};

}  // namespace

ShutdownHandler::ShutdownHandler() {
  sigemptyset(&signals_);
  sigaddset(&signals_, SIGINT);
  sigaddset(&signals_, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
}

void ShutdownHandler::ReportLostDevice() {
  is_device_lost_ = true;
  pthread_kill(waiting_thread_, SIGINT);
}

void ShutdownHandler::WaitAndDrain(GrpcServer& server, std::chrono::milliseconds timeout) {
  int signal_number = 0;
  sigwait(&signals_, &signal_number);
  spdlog::info("stopping");
  if (!server.Drain(is_device_lost_ ? kLostDeviceDrainTimeout : timeout))
    spdlog::warn("cancelling the calls that are still running");
  if (!is_device_lost_) return;
  // Both transports send a reply before the call leaves the in-flight count, so none is lost here.
  // Destructors are skipped, because they could block forever in the failed driver.
  spdlog::default_logger()->flush();
  std::_Exit(EXIT_FAILURE);
}

}  // namespace attnd
