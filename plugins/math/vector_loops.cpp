#include <cmath>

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

/// The sine or the cosine. Both are sin(r) up to the sign, where x = r + n pi for a whole or a half-way n.
template <bool Cosine>
HWY_INLINE Vec wave(Vec x) {
  // Beyond this, or without fused multiplication, three parts of pi do not give an accurate r.
  if (HWY_NATIVE_FMA == 0 || !hn::AllTrue(df, hn::Abs(x) < splat(50000))) {
    HWY_ALIGN float items[lanes];
    store(x, items);
    for (float& item : items) item = Cosine ? std::cos(item) : std::sin(item);
    return load(items);
  }
  const Vec whole = hn::Round(hn::MulAdd(x, splat(0.318309886F), splat(Cosine ? 0.5F : 0)));
  const Vec n = Cosine ? whole - splat(0.5F) : whole;
  Vec r = x;
  for (const float part : {3.14159274F, -8.74227766e-08F, -3.43024902e-15F}) r = hn::NegMulAdd(n, splat(part), r);
  const Vec y = r * polynomial(r * r, 2.60017061e-06F, -0.000198071586F, 0.00833303444F, -0.166666584F, 1.0F);
  return hn::Xor(y, hn::BitCast(df, hn::ShiftLeft<31>(hn::ConvertTo(di, whole))));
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
                            .sin = loop<wave<false>>,
                            .cos = loop<wave<true>>,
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
