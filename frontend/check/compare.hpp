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

/// The largest difference between two elements. For other than finite floats, it is 0 or infinite.
double distance(const Tensor& a, const Tensor& b);

/// What two right ways of computing `wanted` from `inputs` may differ by.
Tolerance rounding_of(const Tensor& wanted, const std::vector<Tensor>& inputs);

}  // namespace tenon
