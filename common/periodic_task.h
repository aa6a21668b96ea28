#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace attnd {

// Starts a thread that runs `task` after each `period`. Destroying the result stops the thread.
inline std::jthread StartPeriodicTask(std::chrono::milliseconds period,
                                      std::function<void()> task) {
  return std::jthread([period, task = std::move(task)](const std::stop_token& stop) {
    // The mutex guards nothing. Only a stop request ends the wait early.
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stop_signal;
    while (!stop_signal.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) task();
  });
}

}  // namespace attnd
