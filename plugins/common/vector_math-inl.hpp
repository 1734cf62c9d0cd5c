// Elementary functions of float vectors, within a few units in the last place. Each keeps NaN, and reaches its limits
// at the infinities. The polynomials are minimax fits.
#include "plugins/common/simd-inl.hpp"

#if defined(TENON_VECTOR_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_VECTOR_MATH_INL
#undef TENON_VECTOR_MATH_INL
#else
#define TENON_VECTOR_MATH_INL
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {

/// Horner's rule; the highest power's coefficient comes first.
template <class... Rest>
HWY_INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  Vec sum = splat(first);
  ((sum = hn::MulAdd(sum, x, splat(rest))), ...);
  return sum;
}

// ln 2 in two parts, of which the first has an exact product with any exponent.
inline constexpr float ln2_high = 0.693359375F;
inline constexpr float ln2_low = -2.12194440e-4F;

/// Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
inline constexpr float exponent_rounder = 0x1.8p23F + 127;

/// e^x = 2^n (1 + fraction), for |x| up to a few hundred.
struct ExpParts {
  HWY_INLINE explicit ExpParts(Vec x) {
    const Vec shifted = hn::MulAdd(x, splat(1.44269504F), splat(exponent_rounder));
    const Vec n = shifted - splat(exponent_rounder);
    const Vec r = hn::NegMulAdd(n, splat(ln2_low), hn::NegMulAdd(n, splat(ln2_high), x));
    const Vec series = polynomial(r, 0.00138825219F, 0.00836651399F, 0.0416671997F, 0.166665437F, 0.499999982F);
    fraction = hn::MulAdd(series, r * r, r);
    exponent = hn::BitCast(di, shifted);
  }

  /// 2^(n + offset), for a sum in [-126, 127]; and 0 for -127.
  HWY_INLINE Vec power(IntVec offset = hn::Zero(di)) const {
    return hn::BitCast(df, hn::ShiftLeft<23>(exponent + offset));
  }

  Vec fraction;
  IntVec exponent;  // the low 9 bits are n + 127
};

HWY_INLINE Vec exp(Vec x) {
  // Scaling in two steps reaches both the subnormal numbers and infinity.
  const ExpParts parts(at_most(at_least(x, splat(-105)), splat(89)));
  const IntVec offset = hn::Or(hn::ShiftLeft<7>(hn::BroadcastSignBit(hn::BitCast(di, x))), hn::Set(di, 64));
  const Vec power = parts.power(hn::Neg(offset));
  return hn::MulAdd(power, parts.fraction, power) * hn::BitCast(df, hn::ShiftLeft<23>(offset + hn::Set(di, 127)));
}

/// A faster exp for x <= 88, as in a softmax. Below about -87.7 it gives 0.
HWY_INLINE Vec exp_bounded(Vec x) {
  const ExpParts parts(at_least(x, splat(-88)));
  return hn::MulAdd(parts.power(), parts.fraction, parts.power());
}

/// 2^x for x <= 127. Below -126.5 it gives 0.
HWY_INLINE Vec exp2_bounded(Vec unbounded) {
  const Vec x = at_least(unbounded, splat(-127));
  const Vec shifted = x + splat(exponent_rounder);
  const Vec f = x - (shifted - splat(exponent_rounder));
  const Vec series = polynomial(f, 0.0013264726F, 0.00967151272F, 0.0555073375F, 0.240222421F, 0.693146978F, 1.0F);
  return series * hn::BitCast(df, hn::ShiftLeft<23>(hn::BitCast(di, shifted)));
}

/// e^x - 1, for x <= 88.
HWY_INLINE Vec expm1_bounded(Vec x) {
  const ExpParts parts(at_least(x, splat(-88)));
  return hn::MulAdd(parts.power(), parts.fraction, parts.power() - splat(1));
}

/// log(x) - shift * log(2), for positive, normal and finite x only.
HWY_INLINE Vec log_normal(Vec x, Vec shift = zeros()) {
  // x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
  const IntVec exponent = hn::ShiftRight<23>(hn::BitCast(di, x) - hn::BitCast(di, splat(0.707106781F)));
  const Vec f = hn::BitCast(df, hn::BitCast(di, x) - hn::ShiftLeft<23>(exponent)) - splat(1);
  const Vec n = hn::ConvertTo(df, exponent) - shift;
  const Vec series = polynomial(f, -0.076344742F, 0.127615681F, -0.131601866F, 0.142017595F, -0.166233571F,
                                0.200012268F, -0.25000821F, 0.333333317F, -0.5F);
  return hn::MulAdd(n, splat(ln2_high), hn::MulAdd(series, f * f, n * splat(ln2_low)) + f);
}

HWY_INLINE Vec log(Vec x) {
  const auto subnormal = x < splat(0x1p-126F);
  const Vec usual =
      log_normal(hn::IfThenElse(subnormal, x * splat(0x1p24F), x), hn::IfThenElseZero(subnormal, splat(24)));
  const Vec infinity = splat(__builtin_inff());
  const Vec outside = hn::IfThenElse(x == zeros(), hn::Neg(infinity), hn::IfThenElse(x < zeros(), hn::NaN(df), x));
  return hn::IfThenElse(hn::And(x > zeros(), x < infinity), usual, outside);
}

/// log(1 + x), for finite x >= 0. The second term restores what rounding 1 + x lost.
HWY_INLINE Vec log1p_nonnegative(Vec x) {
  const Vec sum = x + splat(1);
  return log_normal(sum) + (x - (sum - splat(1))) / sum;
}

HWY_INLINE Vec relu(Vec x) { return at_least(x, zeros()); }

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_bounded(hn::Or(x, hn::SignBit(df)));
  return hn::IfThenElse(x < zeros(), e, splat(1)) / (splat(1) + e);
}

/// log(1 + e^x)
HWY_INLINE Vec softplus(Vec x) { return relu(x) + log1p_nonnegative(exp_bounded(hn::Or(x, hn::SignBit(df)))); }

HWY_INLINE Vec tanh(Vec x) {
  const Vec e = expm1_bounded(hn::Or(x + x, hn::SignBit(df)));
  return hn::CopySign(e / (e + splat(2)), x);
}

HWY_INLINE Vec erf(Vec x) {
  const Vec a = hn::Abs(x);
  const Vec log_erfc = a * polynomial(a, -1.80887944e-05F, 0.000214578393F, -0.000795601883F, -0.000793419073F,
                                      0.0196895102F, -0.102917765F, -0.636606281F, -1.12837936F);
  return hn::CopySign(expm1_bounded(log_erfc), x);
}

/// The probability that a standard normal variable exceeds a >= 0, to within 1e-7.
HWY_INLINE Vec normal_tail(Vec a) {
  return exp2_bounded(polynomial(a, -1.01972831e-06F, 1.74259555e-05F, -8.25714798e-05F, -0.000380690617F,
                                 0.00736565363F, -0.0526875571F, -0.459153645F, -1.15111017F, -1.0F));
}

/// x (1 + erf(x / sqrt(2))) / 2
HWY_INLINE Vec gelu(Vec x) {
  const Vec a = at_most(hn::Abs(x), splat(16));  // the tail is 0 from here on, and must not meet an infinity
  return hn::NegMulAdd(a, normal_tail(a), relu(x));
}

/// x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2
HWY_INLINE Vec gelu_tanh(Vec x) {
  return at_least(x, splat(-16)) * sigmoid(x * polynomial(x * x, 0.0713548163F, 1.59576912F));
}

/// x sigmoid(x)
HWY_INLINE Vec swish(Vec x) { return at_least(x, splat(-128)) * sigmoid(x); }

/// Gelu's derivative: the normal distribution's cumulative function, plus x times its density. At -a that is
/// e^(-a^2 / 2) times a smooth function, to which the polynomial is fitted.
HWY_INLINE Vec gelu_slope(Vec x) {
  const Vec a = at_most(hn::Abs(x), splat(16));
  const Vec series = polynomial(a, 1.67823471e-06F, -3.60401476e-05F, 0.000345985096F, -0.00200030153F, 0.00800265515F,
                                -0.0244101139F, 0.0612443672F, -0.132562591F, 0.249931021F, -0.797880634F, 0.5F);
  const Vec at_minus_a = series * exp2_bounded(a * a * splat(-0.72134752F));
  return hn::IfThenElse(x < zeros(), at_minus_a, splat(1) - at_minus_a);
}

/// The derivative of x s, where s = sigmoid(u(x)), is s + x s (1 - s) u'(x).
HWY_INLINE Vec gelu_tanh_slope(Vec unbounded) {
  const Vec x = at_most(at_least(unbounded, splat(-16)), splat(16));
  const Vec s = sigmoid(x * polynomial(x * x, 0.0713548163F, 1.59576912F));
  return hn::MulAdd(x * s * (splat(1) - s), polynomial(x * x, 3 * 0.0713548163F, 1.59576912F), s);
}

HWY_INLINE Vec swish_slope(Vec x) {
  const Vec s = sigmoid(x);
  return hn::MulAdd(x * s, splat(1) - s, s);
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
