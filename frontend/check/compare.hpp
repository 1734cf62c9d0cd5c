// Comparing a result with what was expected.
#pragma once

#include <string>
#include <vector>

#include "tenon/tensor.hpp"

namespace tenon {

struct Tolerance {
  double relative;
  double absolute;
};

/// Floats agree within the tolerance, and all else exactly. The error starts with `name`.
void require_close(const std::string& name, const Tensor& got, const Tensor& wanted, Tolerance tolerance);

/// What two right ways of computing `wanted` from `inputs` may differ by.
Tolerance rounding_of(const Tensor& wanted, const std::vector<Tensor>& inputs);

}  // namespace tenon
