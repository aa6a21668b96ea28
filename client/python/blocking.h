// Runs client calls that may wait for a server. They release the GIL, and Python's signal handlers
// can interrupt them. Destructors that may wait are treated in the same way.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <memory>
#include <new>
#include <utility>

#include "attnd/client.h"
#include "client/cpp/cancellation.h"

namespace attnd {

// Releases the GIL for its lifetime. The calling thread must hold the GIL.
//
// If a daemon thread reacquires the GIL during interpreter shutdown, Python terminates the thread
// by unwinding its stack. With nanobind::gil_scoped_release, that would abort the process. This
// class instead blocks the thread until the process exits.
class ScopedGilRelease {
 public:
  ScopedGilRelease() : thread_state_(PyEval_SaveThread()) {}
  ScopedGilRelease(const ScopedGilRelease&) = delete;
  ScopedGilRelease& operator=(const ScopedGilRelease&) = delete;
  ~ScopedGilRelease() { AcquireGil(); }

  // Runs the handlers of pending signals. Returns true if one raised, and leaves its exception set.
  bool RunSignalHandlers() {
    if (gettid() != getpid()) return false;  // Python runs handlers only on the main thread.
    AcquireGil();
    const bool has_raised = PyErr_CheckSignals() != 0;
    thread_state_ = PyEval_SaveThread();
    return has_raised;
  }

 private:
  void AcquireGil() {
    try {
      PyEval_RestoreThread(thread_state_);
    } catch (...) {
      while (true) pause();
    }
  }

  PyThreadState* thread_state_;
};

// Runs `call` without the GIL. If a signal handler raises meanwhile, as SIGINT's does, this cancels
// the call, waits for it to return, and throws the handler's exception.
template <class Call>
void RunInterruptibly(Call call) {
  bool has_raised = false;
  {
    ScopedGilRelease gil_release;
    const CancellationScope scope([&] { return has_raised = gil_release.RunSignalHandlers(); });
    call();
  }
  if (has_raised) throw nanobind::python_error();
}

struct DeleteWithoutGil {
  template <class T>
  void operator()(T* object) const {
    const ScopedGilRelease gil_release;
    delete object;
  }
};

// Holds a Client, or an object made from it, and destroys it without the GIL. Destroying the
// last object of a connection waits for the server to release the connection's sequences.
template <class T>
struct Holder {
  explicit Holder(T value) : object(new T(std::move(value))) {}

  std::unique_ptr<T, DeleteWithoutGil> object;
};

// Holds an asynchronous step together with the Python objects whose memory it uses, so that no
// exception can free those objects before the step has finished.
class PendingStepHolder {
 public:
  PendingStepHolder(PendingStep step, nanobind::object keep_alive)
      : keep_alive_(std::move(keep_alive)), step_(std::move(step)) {}
  PendingStepHolder(const PendingStepHolder&) = delete;
  PendingStepHolder& operator=(const PendingStepHolder&) = delete;

  // Waits for the step. If the program is being interrupted or is exiting, it cancels it first.
  ~PendingStepHolder() {
    if (step_.done()) return;
    if (deferred_error || Py_IsInitialized() == 0 ||
        PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0)
      step_.Cancel();
    const nanobind::error_scope propagating_error;
    try {
      RunInterruptibly([&] { step_.Join(); });
    } catch (nanobind::python_error& error) {
      // A destructor cannot raise, so the interpreter raises the error at its next instruction.
      if (!deferred_error && Py_AddPendingCall(RaiseDeferredError, nullptr) == 0)
        deferred_error = new (std::nothrow) nanobind::python_error(std::move(error));
    }
  }

  PendingStep& step() { return step_; }

 private:
  static int RaiseDeferredError(void* /*unused*/) {
    std::unique_ptr<nanobind::python_error>(std::exchange(deferred_error, nullptr))->restore();
    return -1;
  }

  // The exception that a signal handler raised during a destructor. The GIL guards it. It is a raw
  // pointer because it must not be destroyed after the interpreter has shut down.
  static inline nanobind::python_error* deferred_error = nullptr;

  nanobind::object keep_alive_;
  PendingStep step_;
};

}  // namespace attnd
