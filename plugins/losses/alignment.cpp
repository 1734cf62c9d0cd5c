// The forward-backward algorithm with vectors across the target's positions.
//
// The probabilities span far more than a float's range. Logarithms would cost an exp and a log for every sum, and lose
// digits as they grow; so each probability here is a mantissa with an exponent of its own.
#include "plugins/losses/alignment.hpp"

#include <numbers>

#include "tenon/sdk/shape.hpp"

#define HWY_TARGET_INCLUDE "plugins/losses/alignment.cpp"
#include "plugins/common/any_real-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// The exponent that stands for a probability of 0. A float holds the sum of several.
constexpr double zero_exponent = -1e37;

/// mantissa * 2^exponent, where the exponent is a whole number.
template <class V>
struct Scaled {
  V mantissa;
  V exponent;
};

/// For a whole n <= 0.
HWY_INLINE Vec power_of_two(Vec n) {
  const Vec biased = hn::Max(n, splat(-127)) + splat(0x1p23F + 127);
  return hn::BitCast(df, hn::ShiftLeft<23>(hn::BitCast(di, biased)));
}

/// Brings a positive mantissa into [1, 2).
HWY_INLINE Scaled<Vec> normalized(Scaled<Vec> x) {
  const IntVec excess = hn::ShiftRight<23>(hn::BitCast(di, x.mantissa)) - hn::Set(di, 127);
  return {hn::BitCast(df, hn::BitCast(di, x.mantissa) - hn::ShiftLeft<23>(excess)),
          x.exponent + hn::ConvertTo(df, excess)};
}

HWY_INLINE Vec rounded(Vec x) { return hn::Round(x); }

[[maybe_unused]] double power_of_two(double n) { return std::exp2(n); }
[[maybe_unused]] double rounded(double x) { return std::round(x); }
[[maybe_unused]] Scaled<double> normalized(Scaled<double> x) {
  const int excess = std::ilogb(x.mantissa);
  return {std::scalbn(x.mantissa, -excess), x.exponent + excess};
}

template <class V>
HWY_INLINE Scaled<V> add(Scaled<V> a, Scaled<V> b) {
  const V exponent = at_least(a.exponent, b.exponent);
  return {a.mantissa * power_of_two(a.exponent - exponent) + b.mantissa * power_of_two(b.exponent - exponent),
          exponent};
}

template <class V>
HWY_INLINE Scaled<V> multiply(Scaled<V> a, Scaled<V> b) {
  return normalized({a.mantissa * b.mantissa, at_least(a.exponent + b.exponent, splat_as<V>(zero_exponent))});
}

/// Positions 1 to `length` of a row are the target's labels, and one more lies on either side. A spare vector lies
/// between rows, for the zeros that a shifted load reads.
template <class T>
int64_t row_width(int64_t length) {
  return round_up(length + 2, lanes_of<T>);
}

template <class T>
struct Row {
  using V = VecOf<T>;

  HWY_INLINE Scaled<V> get(int64_t i) const { return {load(mantissas + i), load(exponents + i)}; }
  HWY_INLINE void set(int64_t i, Scaled<V> x) const {
    store(x.mantissa, mantissas + i);
    store(x.exponent, exponents + i);
  }
  Scaled<double> at(int64_t i) const { return {mantissas[i], exponents[i]}; }

  T* mantissas;
  T* exponents;
};

/// For each position, the probability of the paths that end in its label, and of those that end in the blank that
/// leads to it. Both include the step's own emission.
template <class T>
struct Paths {
  Row<T> label;
  Row<T> blank;
};

template <class T>
class Lattice {
 public:
  using V = VecOf<T>;
  static constexpr int64_t step = lanes_of<T>;
  /// Emissions and forward paths for each step. Besides: the start, two steps of backward paths and three work rows.
  static int64_t size(int64_t steps, int64_t length) { return (3 * steps + 9) * 2 * (row_width<T>(length) + step); }

  Lattice(const Alignment<T>& problem, T* workspace)
      : p_(problem), width_(row_width<T>(problem.length)), rows_(workspace) {}

  double run() const {
    if (!find_emissions()) return NAN;
    mark_repeats();
    start(forward(-1), 1);
    for (int64_t t = 0; t < p_.steps; ++t) advance(forward(t - 1), t, -1, forward(t));
    const Paths<T> last = forward(p_.steps - 1);
    const Scaled<double> total = add(last.label.at(p_.length), last.blank.at(p_.length + 1));
    if (total.exponent < zero_exponent / 2) return INFINITY;

    if (p_.gradient != nullptr) {
      start(backward(p_.steps), p_.length);
      for (int64_t t = p_.steps - 1; t >= 0; --t) {
        advance(backward(t + 1), t, 1, backward(t));
        subtract_posterior(t);
      }
    }
    return 0 - std::log(total.mantissa) - total.exponent * std::numbers::ln2;
  }

 private:
  Row<T> row(int64_t index) const {
    T* first = rows_ + index * 2 * (width_ + step);
    return {first, first + width_ + step};
  }
  T* repeats() const { return row(0).mantissas; }
  Paths<T> posterior() const { return {row(1), row(2)}; }
  Paths<T> backward(int64_t t) const { return {row(3 + t % 2 * 2), row(4 + t % 2 * 2)}; }
  Paths<T> forward(int64_t t) const { return {row(10 + 3 * t), row(11 + 3 * t)}; }
  /// Position 0 holds the blank's.
  Row<T> emission(int64_t t) const { return row(9 + 3 * t); }

  static Scaled<V> zero() { return {splat_as<V>(1), splat_as<V>(zero_exponent)}; }
  Scaled<V> blank_emission(int64_t t) const {
    return {splat_as<V>(emission(t).mantissas[0]), splat_as<V>(emission(t).exponents[0])};
  }

  /// False if a log probability is NaN or +inf.
  bool find_emissions() const {
    for (int64_t t = 0; t < p_.steps; ++t) {
      const T* scores = p_.scores + t * p_.stride;
      T* gathered = emission(t).mantissas;
      store(splat_as<V>(scores[p_.blank]), gathered);
      store(splat_as<V>(scores[p_.blank]), gathered + width_ - step);
      gathered[p_.length + 1] = scores[p_.blank];
      for (int64_t i = 0; i < p_.length; ++i) gathered[i + 1] = scores[p_.target[i]];
    }
    V checksum = splat_as<V>(0);
    for (int64_t t = 0; t < p_.steps; ++t) {
      const Row<T> emitted = emission(t);
      const LogSoftmax<V> log_probability{splat_as<V>(p_.normalizer[t].highest), splat_as<V>(p_.normalizer[t].log_sum)};
      for (int64_t i = 0; i < width_; i += step) {
        const V nats = (load(emitted.mantissas + i) - log_probability.highest) - log_probability.log_sum;
        const V bits = at_least(nats * splat_as<V>(std::numbers::log2e), splat_as<V>(zero_exponent));
        const V exponent = rounded(bits);
        const V mantissa = exp_bounded((bits - exponent) * splat_as<V>(std::numbers::ln2));
        emitted.set(i, {mantissa, exponent});
        checksum += mantissa;
      }
    }
    return !std::isnan(sum_of(checksum));
  }

  /// 1 where a position's label equals the one before, so that a blank must come between them.
  void mark_repeats() const {
    std::fill_n(repeats(), width_ + step, T{0});
    for (int64_t i = 1; i < p_.length; ++i) repeats()[i + 1] = p_.target[i] == p_.target[i - 1] ? 1 : 0;
  }

  /// Before its first step, a path is in the blank that leads to `position`.
  void start(Paths<T> paths, int64_t position) const {
    for (int64_t i = 0; i < width_; i += step) {
      paths.label.set(i, zero());
      paths.blank.set(i, zero());
    }
    paths.blank.exponents[position] = 0;
  }

  /// Takes step t. A position is entered from the one at `side`, which is -1 going forward and 1 going backward.
  void advance(Paths<T> from, int64_t t, int64_t side, Paths<T> to) const {
    from.label.set(side < 0 ? -step : width_, zero());
    const T* needs_blank = repeats() + (side < 0 ? 0 : 1);
    const Row<T> emitted = emission(t);
    const Scaled<V> blank_emitted = blank_emission(t);
    for (int64_t i = 0; i < width_; i += step) {
      const Scaled<V> blank = from.blank.get(i);
      const Scaled<V> either = add(blank, from.label.get(i + side));
      const auto repeated = load(needs_blank + i) > splat_as<V>(0);
      const Scaled<V> entering{select(repeated, blank.mantissa, either.mantissa),
                               select(repeated, blank.exponent, either.exponent)};
      to.blank.set(i, multiply(either, blank_emitted));
      to.label.set(i, multiply(add(from.label.get(i), entering), emitted.get(i)));
    }
  }

  /// The paths through a state are the forward ones times the backward ones, with the emission counted once.
  static Scaled<V> through(Scaled<V> forward, Scaled<V> backward, Scaled<V> emitted) {
    return {forward.mantissa * backward.mantissa / emitted.mantissa,
            forward.exponent + (backward.exponent - emitted.exponent)};
  }

  /// Dividing by the step's own sum keeps the posterior a distribution, however large the exponents are.
  void subtract_posterior(int64_t t) const {
    const Paths<T> ahead = forward(t);
    const Paths<T> behind = backward(t);
    const Paths<T> both = posterior();
    ahead.blank.set(width_, zero());
    V highest = splat_as<V>(zero_exponent);
    for (int64_t i = 0; i < width_; i += step) {
      const Scaled<V> label = through(ahead.label.get(i), behind.label.get(i), emission(t).get(i));
      const Scaled<V> blank = through(ahead.blank.get(i + 1), behind.blank.get(i), blank_emission(t));
      both.label.set(i, label);
      both.blank.set(i, blank);
      highest = at_least(highest, at_least(label.exponent, blank.exponent));
    }
    highest = splat_as<V>(max_of(highest));
    V labels = splat_as<V>(0);
    V blanks = splat_as<V>(0);
    for (int64_t i = 0; i < width_; i += step) {
      const V label = both.label.get(i).mantissa * power_of_two(both.label.get(i).exponent - highest);
      store(label, both.label.mantissas + i);
      labels += label;
      blanks += both.blank.get(i).mantissa * power_of_two(both.blank.get(i).exponent - highest);
    }
    const T share = 1 / sum_of(labels + blanks);
    T* gradient = p_.gradient + t * p_.stride;
    gradient[p_.blank] -= share * sum_of(blanks);
    for (int64_t i = 0; i < p_.length; ++i) gradient[p_.target[i]] -= share * both.label.mantissas[i + 1];
  }

  const Alignment<T> p_;
  int64_t width_;
  T* rows_;
};

}  // namespace

int64_t float_workspace(int64_t steps, int64_t length) { return Lattice<float>::size(steps, length); }
double align_floats(const Alignment<float>& problem, float* workspace) { return Lattice(problem, workspace).run(); }

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

// Rows of vectors are never shorter than rows of single numbers, so this serves double too.
int64_t alignment_workspace(int64_t steps, int64_t length) { return TENON_DISPATCH(float_workspace)(steps, length); }

double align(const Alignment<float>& problem, float* workspace) {
  return TENON_DISPATCH(align_floats)(problem, workspace);
}

double align(const Alignment<double>& problem, double* workspace) {
  return HWY_STATIC_DISPATCH(Lattice)(problem, workspace).run();
}

}  // namespace tenon
#endif
