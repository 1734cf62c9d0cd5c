// Runs elementwise loops over broadcast inputs: the one loop of a plain op, or the several of a fused chain.
#pragma once

#include <vector>

#include "plugins/math/elementwise.hpp"

namespace tenon {

/// The most inputs and steps that a program may have together, and the most operands of a step.
inline constexpr int max_program_values = 32;
inline constexpr int max_operands = 3;

struct Step {
  TypedLoop loop;
  Parameters parameters;
  Ints operands;  // the node's inputs are numbered first, and then the results of the steps
};

/// The kernel that gives output 0 the result of the last step.
Run prepare_program(Prepare& p, const std::vector<Step>& steps);

}  // namespace tenon
