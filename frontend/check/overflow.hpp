// Results that stop being finite although their true values are of moderate size, as log(1 + exp(x)) does at 89.
#pragma once

#include "frontend/check/slopes.hpp"

namespace tenon::checking {

/// Unless a float is infinite or not a number.
bool is_finite(const Tensor& tensor);

/// Scales x up to a thousand. A true overflow is preceded by huge results, so it is a Fault if f's jump to infinity or
/// NaN from moderate ones. `what` names the results, and `name` x.
void check_overflow(const std::string& what, const std::string& name, const Function& f, const Tensor& x);

}  // namespace tenon::checking
