#include "plugins/math/reduction_kernels.hpp"

#include <algorithm>
#include <cmath>
#include <type_traits>

#define HWY_TARGET_INCLUDE "plugins/math/reduction_kernels.cpp"
#include "plugins/common/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// Partial results that advance side by side, which hides the latency of combining.
constexpr int chains = 4;

/// Keeps a NaN in either operand.
template <Reducer R>
HWY_INLINE Vec combine(Vec a, Vec b) {
  if constexpr (R == Reducer::sum) return a + b;
  if constexpr (R == Reducer::product) return a * b;
  return hn::IfThenElse(b == b, R == Reducer::minimum ? at_most(a, b) : at_least(a, b), b);
}

/// Combines `count` vectors that are `step` apart.
template <Reducer R, class Part>
HWY_INLINE Vec combine_series(const float* x, int64_t count, int64_t step, Part part) {
  Vec result = splat(identity_of<float>(R));
  if (count >= 2 * chains) {
    Vec partial[chains] = {result, result, result, result};
    for (; count >= chains; count -= chains, x += chains * step) {
#pragma GCC unroll 4
      for (int c = 0; c < chains; ++c) partial[c] = combine<R>(partial[c], part.load(x + c * step));
    }
    result = combine<R>(combine<R>(partial[0], partial[1]), combine<R>(partial[2], partial[3]));
  }
  for (; count > 0; --count, x += step) result = combine<R>(result, part.load(x));
  return result;
}

// Each line is reduced to a vector, and a transposition then lets the lanes of many be combined at once.
template <Reducer R>
void reduce_lines(const void* input, int64_t length, int64_t stride, int64_t width, void* output) {
  const Tail tail{length % lanes};
  for_vectors(width, [&](int64_t first, auto part) HWY_ATTR {
    Vec partial[lanes];
    for (int64_t j = 0; j < lanes; ++j) {
      partial[j] = zeros();
      if (first + j >= width) continue;
      const float* x = static_cast<const float*>(input) + (first + j) * stride;
      partial[j] = combine_series<R>(x, length / lanes, lanes, Whole{});
      if (tail.count > 0)
        partial[j] = combine<R>(partial[j], tail.pad(tail.load(x + length - tail.count), identity_of<float>(R)));
    }
    transpose_square(partial);
    for (int64_t j = 1; j < lanes; ++j) partial[0] = combine<R>(partial[0], partial[j]);
    part.store(partial[0], static_cast<float*>(output) + first);
  });
}

template <Reducer R>
void reduce_columns(const void* input, int64_t length, int64_t stride, int64_t width, void* output) {
  const auto* x = static_cast<const float*>(input);
  auto* y = static_cast<float*>(output);
  // Wide rows are taken a few at a time, so that each is read in order.
  const int64_t rows = width <= chains * lanes ? length : chains;
  for (int64_t i = 0; i < length; i += rows) {
    for_vectors(width, [&](int64_t j, auto part) HWY_ATTR {
      const Vec more = combine_series<R>(x + i * stride + j, std::min(rows, length - i), stride, part);
      part.store(i == 0 ? more : combine<R>(part.load(y + j), more), y + j);
    });
  }
}

template <Reducer R>
constexpr ReductionKernels kernels{reduce_lines<R>, reduce_columns<R>};

}  // namespace

ReductionKernels float_kernels(Reducer reducer) {
  if (reducer == Reducer::product) return kernels<Reducer::product>;
  if (reducer == Reducer::minimum) return kernels<Reducer::minimum>;
  return reducer == Reducer::maximum ? kernels<Reducer::maximum> : kernels<Reducer::sum>;
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// Integers wrap around.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <Reducer R, class T>
T combine(T a, T b) {
  if constexpr (R == Reducer::sum) return a + b;
  if constexpr (R == Reducer::product) return a * b;
  return (R == Reducer::minimum ? b < a : b > a) || std::isnan(b) ? b : a;
}

template <Reducer R, class T>
void reduce_plain_lines(const void* input, int64_t length, int64_t stride, int64_t width, void* output) {
  for (int64_t j = 0; j < width; ++j) {
    const T* x = static_cast<const T*>(input) + j * stride;
    T result = x[0];
    for (int64_t i = 1; i < length; ++i) result = combine<R>(result, x[i]);
    static_cast<T*>(output)[j] = result;
  }
}

template <Reducer R, class T>
void reduce_plain_columns(const void* input, int64_t length, int64_t stride, int64_t width, void* __restrict output) {
  const auto* x = static_cast<const T*>(input);
  auto* y = static_cast<T*>(output);
  std::copy_n(x, width, y);
  for (int64_t i = 1; i < length; ++i) {
    for (int64_t j = 0; j < width; ++j) y[j] = combine<R>(y[j], x[i * stride + j]);
  }
}

template <Reducer R, class T>
constexpr ReductionKernels plain{reduce_plain_lines<R, T>, reduce_plain_columns<R, T>};

template <class T>
ReductionKernels plain_kernels(Reducer reducer) {
  if (reducer == Reducer::product) return plain<Reducer::product, Wrapping<T>>;
  if (reducer == Reducer::minimum) return plain<Reducer::minimum, T>;
  return reducer == Reducer::maximum ? plain<Reducer::maximum, T> : plain<Reducer::sum, Wrapping<T>>;
}

}  // namespace

ReductionKernels reduction_kernels(Reducer reducer, DType dtype) {
  if (dtype == DType::float32) return TENON_DISPATCH(float_kernels)(reducer);
  ReductionKernels kernels{};
  dispatch<double, int64_t, uint64_t, uint8_t, int8_t, int32_t>(
      dtype, [&]<class T>(T) { kernels = plain_kernels<T>(reducer); });
  return kernels;
}

}  // namespace tenon
#endif
