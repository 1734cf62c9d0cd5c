// Running a trial node by node, with one pack's kernels under watch.
#pragma once

#include <functional>
#include <stdexcept>

#include "tenon/trial.hpp"

namespace tenon::checking {

/// A pack has broken its contract. It is no Error, with which a pack refuses an input.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Calls f, and turns an Error into a Fault that starts with `what`.
template <class F>
auto or_fault(const std::string& what, F f) {
  try {
    return f();
  } catch (const Error& error) {
    throw Fault(what + ": " + error.what());
  }
}

using KernelObserver = std::function<void(const Schema&, const KernelInfo&)>;

/// Gives the trial's outputs. It is a Fault if a kernel of `pack` writes outside its outputs and scratch, leaves an
/// element unwritten, reads what it has not been given, or is wrong in the place of an input that it may overwrite; or
/// if a result is not as the shape rules said.
std::vector<Tensor> run_guarded(const Trial& trial, const std::vector<Tensor>& feeds, const std::string& pack,
                                const KernelObserver& has_run);

}  // namespace tenon::checking
