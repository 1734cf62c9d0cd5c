#include "frontend/check/slopes.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include "frontend/check/fault.hpp"

namespace tenon::checking {
namespace {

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

  /// The central difference along a direction, which has an entry for each element.
  double slope_along(const std::vector<double>& direction) const {
    const auto moved = [&](double sign) {
      std::vector<double> items = x_.to_vector<double>();
      for (size_t i = 0; i < items.size(); ++i) items[i] += sign * direction[i];
      Tensor made = x_.allocated();
      store_as(made.dtype(), items.data(), made.count(), made.raw());
      return made;
    };
    try {
      return (change(f_(moved(1))).value - change(f_(moved(-1))).value) / 2;
    } catch (const Error&) {
      return not_a_number;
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

class Judge {
 public:
  Judge(const Function& f, const Tensor& x, const std::vector<Tensor>& seeds, const Tensor& gradient)
      : differences_(f, x, seeds),
        claimed_(gradient.to_vector<double>()),
        step_(x.dtype() == DType::float64 ? 1e-5 : 1e-2),
        tolerance_(x.dtype() == DType::float64 ? 1e-5 : 5e-3) {}

  /// The element most likely to be wrong, if any seems so. All move at once in a random direction, and the half that
  /// explains more of the error is kept. This finds one in a million in some forty runs, but proves nothing.
  std::optional<int64_t> find_suspect(Random& random) const {
    const auto infinite = std::ranges::find_if(claimed_, [](double claim) { return !std::isfinite(claim); });
    if (infinite != claimed_.end()) return infinite - claimed_.begin();
    std::vector<double> direction(claimed_.size());
    double squares = 0;
    for (size_t i = 0; i < direction.size(); ++i) {
      direction[i] = (random() % 2 == 0 ? step_ : -step_) * std::uniform_real_distribution(0.25, 0.5)(random);
      squares += std::pow(direction[i] * claimed_[i], 2);
    }
    const auto error_of = [&](int64_t begin, int64_t end) {
      std::vector<double> part(direction.size());
      double expected = 0;
      for (int64_t i = begin; i < end; ++i) {
        part[i] = direction[i];
        expected += direction[i] * claimed_[i];
      }
      return differences_.slope_along(part) - expected;
    };
    int64_t begin = 0;
    int64_t end = std::ssize(claimed_);
    double error = error_of(begin, end);
    if (!(std::abs(error) > tolerance_ / 10 * std::sqrt(squares))) return std::nullopt;
    while (end - begin > 1) {
      const int64_t middle = (begin + end) / 2;
      const double of_first = error_of(begin, middle);
      const bool is_in_first = std::abs(of_first) > std::abs(error - of_first);
      (is_in_first ? end : begin) = middle;
      error = is_in_first ? of_first : error - of_first;
    }
    return begin;
  }

  /// The slope at an element, if that is not what the gradient says.
  std::optional<double> contradict(int64_t i) {
    // The derivative lies between the slopes to the left and to the right, at a kink too. A second kink or a sharp
    // bend within the step gets a shorter one.
    std::optional<double> found;
    for (const double length : {step_, step_ / 8, step_ / 64}) {
      const Slope left = differences_.slope(i, -length);
      const Slope right = differences_.slope(i, length);
      if (!std::isfinite(left.value + right.value)) continue;
      const double size = std::abs(left.value + right.value) / 2 + 0.1;
      if (left.noise + right.noise > size / 20) break;
      has_judged = true;
      const double slack = tolerance_ * size + left.noise + right.noise;
      const auto [low, high] = std::minmax(left.value, right.value);
      if (claimed_[i] >= low - slack && claimed_[i] <= high + slack) return std::nullopt;
      if (!found && is_steady(i, length, (low + high) / 2)) found = (low + high) / 2;
    }
    return found;
  }

  double claim(int64_t i) const { return claimed_[i]; }

  bool has_judged = false;

 private:
  /// Whether other steps give nearly the same slope, by the measure of its distance from the claim. They do not where
  /// the function jumps, or loses more to rounding inside than its outputs show.
  bool is_steady(int64_t i, double length, double slope) const {
    const double distance = std::isfinite(claimed_[i]) ? std::abs(claimed_[i] - slope) : std::abs(slope) + 0.1;
    return std::ranges::all_of(std::array{0.37, 0.61, 1.7}, [&](double factor) {
      const double sum = differences_.slope(i, -length * factor).value + differences_.slope(i, length * factor).value;
      return std::abs(sum / 2 - slope) < distance / 8;
    });
  }

  Differences differences_;
  std::vector<double> claimed_;
  double step_;
  double tolerance_;
};

}  // namespace

bool check_slopes(const std::string& name, const Function& f, const Tensor& x, const std::vector<Tensor>& seeds,
                  const Tensor& gradient, const Probes& probes, Random& random) {
  if (gradient.shape() != x.shape())
    throw Fault(text("the gradient of ", name, " is ", gradient, ", but ", name, " is ", x));
  Judge judge(f, x, seeds, gradient);
  std::vector<int64_t> elements;
  for (int64_t n = 0; n < std::min(x.count(), probes.elements); ++n) {
    // The last element is always among them, since that is where a remainder's mistakes are.
    elements.push_back(x.count() <= probes.elements ? n
                       : n == 0                     ? x.count() - 1
                                                    : static_cast<int64_t>(random() % x.count()));
  }
  if (probes.searches && x.count() > probes.elements) {
    if (const std::optional<int64_t> suspect = judge.find_suspect(random)) elements.push_back(*suspect);
  }
  for (const int64_t i : elements) {
    if (const std::optional<double> slope = judge.contradict(i)) {
      throw Fault(text("the gradient of ", name, " is ", judge.claim(i), " at element ", i,
                       ", but finite differences give ", *slope));
    }
  }
  return judge.has_judged;
}

}  // namespace tenon::checking
