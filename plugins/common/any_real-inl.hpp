// Lets one template serve float in vectors and double one number at a time. Instantiate it for double just once, with
// HWY_STATIC_DISPATCH.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "plugins/common/vector_math-inl.hpp"

#if defined(TENON_ANY_REAL_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_ANY_REAL_INL
#undef TENON_ANY_REAL_INL
#else
#define TENON_ANY_REAL_INL
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {

template <class T>
using VecOf = std::conditional_t<std::is_same_v<T, float>, Vec, double>;
template <class T>
inline constexpr int64_t lanes_of = sizeof(VecOf<T>) / sizeof(T);

template <class V>
HWY_INLINE V splat_as(double x) {
  if constexpr (std::is_same_v<V, double>) {
    return x;
  } else {
    return splat(static_cast<float>(x));
  }
}

HWY_INLINE Vec select(hn::Mask<hn::ScalableTag<float>> condition, Vec yes, Vec no) {
  return hn::IfThenElse(condition, yes, no);
}
inline double select(bool condition, double yes, double no) { return condition ? yes : no; }

inline double load(const double* from) { return *from; }
inline void store(double x, double* to) { *to = x; }
inline double sum_of(double x) { return x; }
inline double max_of(double x) { return x; }
inline double at_least(double x, double low) { return std::max(x, low); }
inline double at_most(double x, double high) { return std::min(x, high); }

inline double exp_bounded(double x) { return std::exp(x); }
inline double expm1_bounded(double x) { return std::expm1(x); }
inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
using std::tanh;

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
