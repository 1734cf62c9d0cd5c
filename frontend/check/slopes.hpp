// Gradients against finite differences.
#pragma once

#include <functional>
#include <vector>

#include "frontend/check/sample.hpp"

namespace tenon::checking {

/// The outputs, for a value of one input.
using Function = std::function<std::vector<Tensor>(const Tensor& x)>;

/// Which elements are judged.
struct Probes {
  int64_t elements;  ///< at random
  bool searches;     ///< also the one that a search through all of them suspects
};

/// It is a Fault unless `gradient` is that of sum(f(x)[k] * seeds[k]) at some elements of x, a float32 or float64
/// tensor. A seed without data is zero. False if no element could be judged, as where f is not finite.
bool check_slopes(const std::string& name, const Function& f, const Tensor& x, const std::vector<Tensor>& seeds,
                  const Tensor& gradient, const Probes& probes, Random& random);

}  // namespace tenon::checking
