#include "tools/python/native/bridge.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>

#include "format/file/frame.h"
#include "format/io/progress.h"
#include "tools/python/native/ranks.h"

namespace ckpt::python {

namespace {

[[noreturn]] void sleep_until_exit() {
  while (true) pause();
}

}  // namespace

GilReleased::~GilReleased() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    sleep_until_exit();
  }
}

GilHeld::GilHeld() {
  // Python's last thread still destroys objects after it has declared itself finished.
  if (Py_IsInitialized() == 0 && PyGILState_GetThisThreadState() == nullptr) sleep_until_exit();
  try {
    state_ = PyGILState_Ensure();
  } catch (...) {
    sleep_until_exit();
  }
}

void throw_error(const Error& error) {
  if (PyErr_Occurred() == nullptr) {
    const auto or_none = [](const std::string& text) {
      return text.empty() ? nb::none() : nb::object(to_python_text(text));
    };
    const nb::object type = nb::module_::import_("ckpt._errors").attr("Error");
    const nb::object raised =
        type(to_python_text(code_name(error.code)), to_python_text(error.message), or_none(error.name),
             or_none(error.field), error.offset ? nb::cast(*error.offset) : nb::none(), or_none(error.path),
             error.rank ? nb::cast(*error.rank) : nb::none());
    PyErr_SetObject(type.ptr(), raised.ptr());
  }
  throw nb::python_error();
}

std::function<Status()> signal_poll() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kInterval(50);
  return [next = Clock::now() + kInterval, kInterval]() mutable -> Status {
    if (Clock::now() < next) return {};
    const GilHeld held;
    if (PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0) return fail(Code::Cancelled, "stopped by a signal.");
    next = Clock::now() + kInterval;
    return {};
  };
}

nb::str to_python_text(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

std::byte* address_of(nb::handle number) { return static_cast<std::byte*>(PyLong_AsVoidPtr(number.ptr())); }

}  // namespace ckpt::python

NB_MODULE(_native, module) {
  module.attr("VERSION") = CKPT_VERSION;
  module.attr("MAGIC") = nanobind::bytes(ckpt::kMagic.data(), ckpt::kMagic.size());
  ckpt::show_progress([](std::string_view line) { std::fputs(("ckpt: " + std::string(line) + '\n').c_str(), stderr); });
  ckpt::python::bind_checkpoint(module);
  ckpt::python::bind_ranks(module);
  ckpt::python::bind_readers(module);
  ckpt::python::bind_run(module);
  ckpt::python::bind_signals(module);
}
