// Running a trial node by node, with one pack's kernels under watch.
#pragma once

#include <functional>

#include "frontend/check/fault.hpp"
#include "tenon/trial.hpp"

namespace tenon::checking {

/// Whose kernels are watched, and how closely.
struct Guard {
  std::string pack;
  std::function<void(const Schema&, const KernelInfo&)> has_run;
  /// Also puts a closed page after each input, and leaves out optional outputs.
  bool is_thorough = false;
  /// Null, or has the kernels searched for races; see check_races.
  std::function<bool(const std::string& configuration)> is_new;
};

/// Gives the trial's outputs. It is a Fault if a watched kernel writes outside its outputs and scratch, leaves an
/// element unwritten, reads what it has not been given, or is wrong in the place of an input that it may overwrite; or
/// if a result is not as the shape rules said.
std::vector<Tensor> run_guarded(const Trial& trial, const std::vector<Tensor>& feeds, const Guard& guard);

}  // namespace tenon::checking
