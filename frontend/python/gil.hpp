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

/// Calls f, whose runs Ctrl-C stops.
template <class F>
auto interruptible(F f) {
  Signals signals;
  try {
    const Interruption interruption([&] { return signals.have_raised(); });
    return f();
  } catch (const Error&) {
    signals.rethrow();
    throw;
  }
}

}  // namespace tenon::python
