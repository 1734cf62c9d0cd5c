#include "frontend/check/slopes.hpp"

#include <cmath>
#include <limits>

#include "frontend/check/guarded_run.hpp"

namespace tenon::checking {
namespace {

constexpr int64_t most_elements = 12;
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Slope {
  double value;
  double noise;  ///< what the rounding of the outputs may add to it
};

class Differences {
 public:
  Differences(const Function& f, const Tensor& x, const std::vector<Tensor>& seeds)
      : f_(f), x_(x), seeds_(seeds), outputs_(f(x)) {}

  /// From x to x with `step` added to one element. Not a number where that is refused or changes a shape.
  Slope slope(int64_t element, double step) const {
    const Tensor moved = x_.clone();
    std::byte* place = moved.raw() + element * size_of(x_.dtype());
    double before = 0;
    load_as(x_.dtype(), place, 1, &before);
    double after = before + step;
    store_as(x_.dtype(), &after, 1, place);
    load_as(x_.dtype(), place, 1, &after);
    try {
      const Slope rise = change(f_(moved));
      return {rise.value / (after - before), rise.noise / std::abs(after - before)};
    } catch (const Error&) {
      return {not_a_number};
    }
  }

 private:
  Slope change(const std::vector<Tensor>& outputs) const {
    Slope sum = {0, 0};
    double lost = 0;
    for (size_t k = 0; k < seeds_.size(); ++k) {
      if (seeds_[k].raw() == nullptr) continue;
      if (outputs[k].shape() != seeds_[k].shape()) return {not_a_number};
      const double epsilon = outputs[k].dtype() == DType::float64  ? 0x1p-52
                             : halves.contains(outputs[k].dtype()) ? 0x1p-7
                                                                   : 0x1p-23;
      const std::vector<double> seed = seeds_[k].to_vector<double>();
      const std::vector<double> was = outputs_[k].to_vector<double>();
      const std::vector<double> is = outputs[k].to_vector<double>();
      for (size_t i = 0; i < seed.size(); ++i) {
        // An output that has not changed may have lost the change to rounding. One that stays infinite is left out.
        if (is[i] == was[i]) lost = std::max(lost, std::isfinite(was[i]) ? epsilon * std::abs(was[i] * seed[i]) : 0);
        if (is[i] == was[i]) continue;
        sum.value += (is[i] - was[i]) * seed[i];
        sum.noise += 4 * epsilon * std::abs(was[i] * seed[i]);
      }
    }
    return {sum.value, sum.noise + lost};
  }

  const Function& f_;
  const Tensor& x_;
  const std::vector<Tensor>& seeds_;
  std::vector<Tensor> outputs_;
};

}  // namespace

bool check_slopes(const std::string& name, const Function& f, const Tensor& x, const std::vector<Tensor>& seeds,
                  const Tensor& gradient, Random& random) {
  if (gradient.shape() != x.shape())
    throw Fault(text("the gradient of ", name, " is ", gradient, ", but ", name, " is ", x));
  const bool is_wide = x.dtype() == DType::float64;
  const double step = is_wide ? 1e-5 : 1e-2;
  const double tolerance = is_wide ? 1e-5 : 5e-3;
  const std::vector<double> claimed = gradient.to_vector<double>();
  const Differences differences(f, x, seeds);
  bool has_judged = false;
  for (int64_t n = 0; n < std::min(x.count(), most_elements); ++n) {
    // The last element is always among them, since that is where a remainder's mistakes are.
    const int64_t i = x.count() <= most_elements ? n
                      : n == 0                   ? x.count() - 1
                                                 : static_cast<int64_t>(random() % x.count());
    // The derivative lies between the slopes to the left and to the right, at a kink too. A second kink or a sharp
    // bend within the step gets a shorter one.
    std::string complaint;
    for (const double length : {step, step / 8, step / 64}) {
      const Slope left = differences.slope(i, -length);
      const Slope right = differences.slope(i, length);
      if (!std::isfinite(left.value + right.value)) continue;
      const double size = std::abs(left.value + right.value) / 2 + 0.1;
      if (left.noise + right.noise > size / 20) break;
      has_judged = true;
      const double slack = tolerance * size + left.noise + right.noise;
      if (std::isfinite(claimed[i]) && claimed[i] >= std::min(left.value, right.value) - slack &&
          claimed[i] <= std::max(left.value, right.value) + slack) {
        complaint.clear();
        break;
      }
      if (complaint.empty())
        complaint =
            text(claimed[i], " at element ", i, ", but finite differences give ", (left.value + right.value) / 2);
    }
    if (!complaint.empty()) throw Fault(text("the gradient of ", name, " is ", complaint));
  }
  return has_judged;
}

}  // namespace tenon::checking
