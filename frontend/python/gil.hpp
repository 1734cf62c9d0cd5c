// Letting Python's other threads and its signal handlers run beside the runtime.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "tenon/sdk/error.hpp"
#include "tenon/support/interruption.hpp"

namespace tenon::python {

template <class F>
auto without_gil(F f) {
  const nanobind::gil_scoped_release release;
  return f();
}

/// Whether `options`, which may be None, has the attribute `terminate` set.
inline bool wants_termination(nanobind::handle options) {
  return !options.is_none() && nanobind::bool_(nanobind::getattr(options, "terminate", nanobind::none()));
}

/// Runs the signal handlers from a thread that has released the GIL, and keeps what they raise.
class Signals {
 public:
  bool have_raised() {
    const nanobind::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) raised_.emplace();
    return raised_.has_value();
  }

  void rethrow() {
    if (raised_) throw std::move(*raised_);
  }

 private:
  std::optional<nanobind::python_error> raised_;
};

/// Calls f, whose runs Ctrl-C stops, and so does `options.terminate`.
template <class F>
auto interruptible(F f, nanobind::handle options = Py_None) {
  require(!wants_termination(options), "the run was not started, since its options have `terminate` set");
  Signals signals;
  try {
    const Interruption interruption([&] {
      const nanobind::gil_scoped_acquire acquire;
      return signals.have_raised() || wants_termination(options);
    });
    return f();
  } catch (const Error&) {
    signals.rethrow();
    throw;
  }
}

}  // namespace tenon::python
