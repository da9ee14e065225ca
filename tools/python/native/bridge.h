// What the module's parts share: errors as exceptions, and long jobs without the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>

#include "format/file/source.h"

namespace ckpt::python {

namespace nb = nanobind;

// Raises ckpt.Error or, if a signal's handler has raised something, that.
[[noreturn]] void throw_error(const Error& error);

template <class T>
T or_raise(Result<T> result) {
  if (!result) throw_error(result.error());
  return detail::unwrap(std::move(result));
}

// While they live, this thread has let go of the GIL, or holds it. Python ends a daemon thread that asks for the GIL at
// exit by unwinding its stack, which a destructor turns into an abort; with these it sleeps until the process is gone.
class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  ~GilReleased();

 private:
  PyThreadState* state_;
};

class GilHeld {
 public:
  GilHeld();
  GilHeld(const GilHeld&) = delete;
  ~GilHeld() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

// Runs Python's signal handlers now and then, from a thread that has let go of the GIL.
[[nodiscard]] std::function<Status()> signal_poll();

// Calls job(work) without the GIL, so that other threads run and Ctrl-C is answered.
template <class Job>
auto without_gil(const Job& job) {
  return or_raise([&] {
    const GilReleased released;
    const Interruptible by_signal(signal_poll());
    return job(Work{.poll = signal_poll()});
  }());
}

// Names and paths cross as bytes would: what is not UTF-8 survives as surrogates.
[[nodiscard]] nb::str to_python_text(std::string_view text);

[[nodiscard]] std::byte* address_of(nb::handle number);

void bind_checkpoint(nb::module_& module);
void bind_readers(nb::module_& module);
void bind_run(nb::module_& module);
void bind_signals(nb::module_& module);

}  // namespace ckpt::python
