#include "plugins/math/loop.hpp"

#define HWY_TARGET_INCLUDE "plugins/math/vector_loops.cpp"
#include "plugins/common/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec elu(Vec x, Vec alpha) { return hn::IfThenElse(x > zeros(), x, alpha * expm1_bounded(x)); }

HWY_INLINE Vec scaled_swish(Vec x, Vec alpha) {
  const Vec gate = sigmoid(alpha * x);
  return hn::IfThenZeroElse(gate == zeros(), x * gate);
}

/// The normal distribution's cumulative function, plus x times its density.
HWY_INLINE Vec gelu_slope(Vec x) {
  const Vec a = at_most(hn::Abs(x), splat(16));
  const Vec density = exp_bounded(polynomial(a * a, -0.5F, -0.918938533F));
  const Vec at_minus_a = hn::NegMulAdd(a, density, normal_tail(a));
  return hn::IfThenElse(x < zeros(), at_minus_a, splat(1) - at_minus_a);
}

/// The derivative of x s, where s = sigmoid(u(x)), is s + x s (1 - s) u'(x).
HWY_INLINE Vec gelu_tanh_slope(Vec unbounded) {
  const Vec x = at_most(at_least(unbounded, splat(-16)), splat(16));
  const Vec s = sigmoid(x * polynomial(x * x, 0.0713548163F, 1.59576912F));
  return hn::MulAdd(x * s * (splat(1) - s), polynomial(x * x, 3 * 0.0713548163F, 1.59576912F), s);
}

template <Vec (*F)(Vec)>
void loop(const void* const* inputs, void* output, int64_t count, Parameters /*parameters*/) {
  const auto f = [](Vec x) HWY_ATTR { return F(x); };
  map_vectors(count, static_cast<float*>(output), f, static_cast<const float*>(inputs[0]));
}

template <Vec (*F)(Vec, Vec)>
void alpha_loop(const void* const* inputs, void* output, int64_t count, Parameters parameters) {
  const auto f = [alpha = static_cast<float>(parameters.alpha)](Vec x) HWY_ATTR { return F(x, splat(alpha)); };
  map_vectors(count, static_cast<float*>(output), f, static_cast<const float*>(inputs[0]));
}

template <Vec (*Exact)(Vec), Vec (*Approximate)(Vec)>
void gelu_loop(const void* const* inputs, void* output, int64_t count, Parameters parameters) {
  (parameters.alpha == 0 ? loop<Exact> : loop<Approximate>)(inputs, output, count, parameters);
}

}  // namespace

constexpr VectorLoops loops{.exp = loop<exp>,
                            .log = loop<log>,
                            .erf = loop<erf>,
                            .sigmoid = loop<sigmoid>,
                            .tanh = loop<tanh>,
                            .softplus = loop<softplus>,
                            .elu = alpha_loop<elu>,
                            .swish = alpha_loop<scaled_swish>,
                            .gelu = gelu_loop<gelu, gelu_tanh>,
                            .gelu_slope = gelu_loop<gelu_slope, gelu_tanh_slope>};

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

const VectorLoops& vector_loops() { return *TENON_DISPATCH(loops); }

}  // namespace tenon
#endif
