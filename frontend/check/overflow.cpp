#include "frontend/check/overflow.hpp"

#include <cmath>

#include "frontend/check/fault.hpp"

namespace tenon::checking {
namespace {

/// A function's domain ends below this, as that of asin does, and exp(x * x) overflows above it.
constexpr double ordinary_size = 8;
/// exp overflows below this in float64 too.
constexpr double extreme_size = 1000;
/// Even its square fits float32.
constexpr double moderate_result = 1e12;

/// Infinite if any element is not finite.
double largest_in(const std::vector<Tensor>& tensors) {
  double largest = 0;
  for (const Tensor& tensor : tensors) {
    if (!is_real(tensor)) continue;
    for (const double item : tensor.to_vector<double>())
      largest = std::max(largest, std::isnan(item) ? HUGE_VAL : std::abs(item));
  }
  return largest;
}

}  // namespace

bool is_finite(const Tensor& tensor) {
  if (!tensor.has_shape() || !floats.contains(tensor.dtype())) return true;
  return std::ranges::all_of(tensor.to_vector<double>(), [](double element) { return std::isfinite(element); });
}

void check_overflow(const std::string& what, const std::string& name, const Function& f, const Tensor& x) {
  const double size_of_x = largest_in({x});
  if (size_of_x == 0 || size_of_x > ordinary_size) return;
  const auto largest_at = [&](double size) { return largest_in(f(scaled(x, [&] { return size / size_of_x; }))); };
  double low = ordinary_size;
  double high = extreme_size;
  try {
    if (std::isfinite(largest_at(high)) || !(largest_at(low) < moderate_result)) return;
    while (high - low > 1e-4 * low) {
      const double middle = std::sqrt(low * high);
      (largest_at(middle) < moderate_result ? low : high) = middle;
    }
    if (std::isfinite(largest_at(high))) return;
    throw Fault(text(what, " is not finite once ", name, " is scaled to reach ", high,
                     ", though just below that it is at most ", largest_at(low), "; something overflows on the way"));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an op may refuse such values
  }
}

}  // namespace tenon::checking
