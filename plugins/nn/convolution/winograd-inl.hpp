// The transforms of Winograd's F(4, 3) and F(2, 5). A tile of the output is A' ((G w) o (B' x)), where o multiplies the
// 6 elements of the transformed filter and input one by one. In two dimensions each transform applies along both.
//
// They evaluate and interpolate polynomials at 0, +-p, +-q and infinity.
#include "plugins/common/product-inl.hpp"

#if defined(TENON_WINOGRAD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_WINOGRAD_INL
#undef TENON_WINOGRAD_INL
#else
#define TENON_WINOGRAD_INL
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE::winograd {

inline constexpr int span = 6;
// These round several times less than the usual 1 and 2.
inline constexpr float p = 0.625F;
inline constexpr float q = 1.5F;

constexpr float power(float x, int exponent) { return exponent == 0 ? 1 : x * power(x, exponent - 1); }

/// Multiplies each value by what makes its point's Lagrange polynomial 1 there.
HWY_INLINE void normalize(Vec (&values)[span]) {
  constexpr float at_p = 1 / (2 * p * p * (p * p - q * q));
  constexpr float at_q = 1 / (2 * q * q * (q * q - p * p));
  constexpr float factors[] = {1 / (p * p * q * q), at_p, at_p, at_q, at_q};
  unrolled<span - 1>([&](int i) HWY_ATTR { values[i] *= splat(factors[i]); });
}

/// B'
HWY_INLINE void transform_input(const Vec (&x)[span], Vec (&out)[span]) {
  const auto ends = [&](int i) HWY_ATTR {
    return hn::MulAdd(splat(p * p * q * q), x[i], hn::NegMulAdd(splat(p * p + q * q), x[i + 2], x[i + 4]));
  };
  const auto pair = [&](int i, float point, float other) HWY_ATTR {
    const Vec even = hn::NegMulAdd(splat(other * other), x[2], x[4]);
    const Vec odd = hn::NegMulAdd(splat(other * other), x[1], x[3]);
    out[i] = hn::MulAdd(splat(point), odd, even);
    out[i + 1] = hn::NegMulAdd(splat(point), odd, even);
  };
  out[0] = ends(0);
  pair(1, p, q);
  pair(3, q, p);
  out[5] = ends(1);
}

/// A: the values of the polynomial that has these coefficients.
template <int Count>
HWY_INLINE void evaluate(const Vec (&c)[Count], Vec (&out)[span]) {
  const auto pair = [&](int i, float point) HWY_ATTR {
    Vec even_and_odd[] = {c[0], c[1]};
    unrolled<Count - 2>([&](int j) HWY_ATTR {
      even_and_odd[j % 2] = hn::MulAdd(splat(j < 2 ? power(point, 2) : power(point, 4)), c[j + 2], even_and_odd[j % 2]);
    });
    out[i] = hn::MulAdd(splat(point), even_and_odd[1], even_and_odd[0]);
    out[i + 1] = hn::NegMulAdd(splat(point), even_and_odd[1], even_and_odd[0]);
  };
  out[0] = c[0];
  pair(1, p);
  pair(3, q);
  out[5] = c[Count - 1];
}

/// A', the adjoint of evaluate().
template <int Count>
HWY_INLINE void take_moments(const Vec (&m)[span], Vec (&out)[Count]) {
  constexpr float of_p[] = {1, p, power(p, 2), power(p, 3), power(p, 4)};
  constexpr float of_q[] = {1, q, power(q, 2), power(q, 3), power(q, 4)};
  const Vec at_p[] = {m[1] + m[2], m[1] - m[2]};
  const Vec at_q[] = {m[3] + m[4], m[3] - m[4]};
  out[0] = m[0] + at_p[0] + at_q[0];
#pragma GCC unroll 4
  for (int i = 1; i < Count; ++i) {
    const Vec rest = i == Count - 1 ? hn::MulAdd(splat(of_q[i]), at_q[i % 2], m[5]) : splat(of_q[i]) * at_q[i % 2];
    out[i] = hn::MulAdd(splat(of_p[i]), at_p[i % 2], rest);
  }
}

/// G
template <int Taps>
HWY_INLINE void transform_filter(const Vec (&w)[Taps], Vec (&out)[span]) {
  evaluate(w, out);
  normalize(out);
}

/// G'
template <int Taps>
HWY_INLINE void transform_filter_gradient(const Vec (&m)[span], Vec (&out)[Taps]) {
  Vec scaled[] = {m[0], m[1], m[2], m[3], m[4], m[5]};
  normalize(scaled);
  take_moments(scaled, out);
}

/// The elements of a line or a square with that side.
constexpr int elements(int axes, int side) { return axes == 1 ? side : side * side; }

/// Applies a transform along the axes of a line or a square. read(index) gives its elements, row by row, and
/// write(index, result) takes the results.
template <int Axes, int In, int Out, void Transform(const Vec (&)[In], Vec (&)[Out]), class Read, class Write>
HWY_INLINE void transform_axes(const Read& read, const Write& write) {
  constexpr int rows = Axes == 1 ? 1 : Out;
  Vec half[rows][In];
  if constexpr (Axes == 1) {
    unrolled<In>([&](int column) HWY_ATTR { half[0][column] = read(column); });
  } else {
    for (int column = 0; column < In; ++column) {
      Vec given[In];
      Vec results[Out];
      unrolled<In>([&](int row) HWY_ATTR { given[row] = read(row * In + column); });
      Transform(given, results);
      unrolled<Out>([&](int row) HWY_ATTR { half[row][column] = results[row]; });
    }
  }
  for (int row = 0; row < rows; ++row) {
    Vec results[Out];
    Transform(half[row], results);
    unrolled<Out>([&](int column) HWY_ATTR { write(row * Out + column, results[column]); });
  }
}

}  // namespace tenon::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();

#endif
