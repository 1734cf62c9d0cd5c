#include "plugins/nn/pooling/kernels.hpp"

#include <limits>
#include <type_traits>

#define HWY_TARGET_INCLUDE "plugins/nn/pooling/kernels.cpp"
#include "plugins/common/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// Calls f(tag, count, first channel) on runs of a constant count of vectors. Only floats are worth wide ones.
template <class T, class F>
HWY_INLINE void for_runs(Span channels, const F& f) {
  int64_t first = channels.begin;
  if constexpr (std::is_same_v<T, float> && lanes > 1) {
    constexpr int run = 32 / lanes;
    for (; first + run * lanes <= channels.end; first += run * lanes) f(df, std::integral_constant<int, run>(), first);
    for (; first + lanes <= channels.end; first += lanes) f(df, std::integral_constant<int, 1>(), first);
  }
  for (; first < channels.end; ++first) f(hn::CappedTag<T, 1>(), std::integral_constant<int, 1>(), first);
}

/// What the sum over an output pixel's window is multiplied by.
double share(const Pool& pool, int64_t pixel) {
  if (pool.kind == PoolKind::sum) return 1;
  int64_t taps = 1;
  for (auto axis = pool.window.axes().rbegin(); axis != pool.window.axes().rend(); ++axis) {
    const int64_t position = pixel % axis->output;
    const Span padded = axis->taps_within(position, -axis->pad_before, axis->input + axis->pad_after);
    taps *= (pool.kind == PoolKind::average ? axis->taps_inside(position) : padded).size();
    pixel /= axis->output;
  }
  return 1 / static_cast<double>(taps);
}

/// Calls f(line, column, first element of the output pixel, share).
template <class T, class F>
HWY_INLINE void for_outputs(const Pool& pool, Span pixels, const F& f) {
  pool.window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) HWY_ATTR {
    for (int64_t column = line.columns.begin; column < line.columns.end; ++column) {
      const int64_t pixel = line.first_pixel + column;
      f(line, column, pixel * pool.channels, pool.kind == PoolKind::maximum ? 1 : static_cast<T>(share(pool, pixel)));
    }
  });
}

template <class T, bool Maximum>
void pool_pixels(const Pool& pool, Span pixels, const T* x, T* y) {
  const int64_t channels = pool.channels;
  for_outputs<T>(pool, pixels, [&](const Window::Line& line, int64_t column, int64_t output, T factor) HWY_ATTR {
    for_runs<T>({0, channels}, [&](auto d, auto count, int64_t first) HWY_ATTR {
      decltype(hn::Zero(d)) results[count];
      unrolled<count>([&](int v)
                          HWY_ATTR { results[v] = hn::Set(d, Maximum ? -std::numeric_limits<T>::infinity() : 0); });
      pool.window.for_taps(line, column, [&](int64_t /*tap*/, int64_t pixel) HWY_ATTR {
        unrolled<count>([&](int v) HWY_ATTR {
          const auto given = hn::LoadU(d, x + pixel * channels + first + v * lanes);
          results[v] = Maximum ? hn::IfThenElse(hn::Or(given > results[v], hn::IsNaN(given)), given, results[v])
                               : results[v] + given;
        });
      });
      unrolled<count>([&](int v)
                          HWY_ATTR { hn::StoreU(results[v] * hn::Set(d, factor), d, y + output + first + v * lanes); });
    });
  });
}

template <class T, bool Maximum>
void unpool_image(const Pool& pool, int64_t image, Span slab, const T* x, const T* y, const T* dy, T* dx) {
  const Window& window = pool.window;
  const int64_t channels = pool.channels;
  window.clear(image, channels, slab, dx);
  const Span pixels{image * window.output_pixels(), (image + 1) * window.output_pixels()};
  for_outputs<T>(pool, pixels, [&](const Window::Line& line, int64_t column, int64_t output, T factor) HWY_ATTR {
    for_runs<T>(slab, [&](auto d, auto count, int64_t first) HWY_ATTR {
      decltype(hn::Zero(d)) left[count];  // of the gradient, to be given out
      unrolled<count>([&](int v)
                          HWY_ATTR { left[v] = hn::LoadU(d, dy + output + first + v * lanes) * hn::Set(d, factor); });
      window.for_taps(line, column, [&](int64_t /*tap*/, int64_t pixel) HWY_ATTR {
        unrolled<count>([&](int v) HWY_ATTR {
          const int64_t input = pixel * channels + first + v * lanes;
          auto taken = left[v];
          if constexpr (Maximum) {
            const auto given = hn::LoadU(d, x + input);
            const auto takes = hn::Or(given == hn::LoadU(d, y + output + first + v * lanes), hn::IsNaN(given));
            taken = hn::IfThenElseZero(takes, taken);
            left[v] = hn::IfThenZeroElse(takes, left[v]);
          }
          hn::StoreU(hn::LoadU(d, dx + input) + taken, d, dx + input);
        });
      });
    });
  });
}

template <class T>
constexpr PoolKernels<T> kernels{
    [](const Pool& pool, auto... operands) {
      (pool.kind == PoolKind::maximum ? pool_pixels<T, true> : pool_pixels<T, false>)(pool, operands...);
    },
    [](const Pool& pool, auto... operands) {
      (pool.kind == PoolKind::maximum ? unpool_image<T, true> : unpool_image<T, false>)(pool, operands...);
    }};

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

const PoolKernels<float>& pool_kernels(float /*type*/) { return *TENON_DISPATCH(kernels<float>); }
const PoolKernels<double>& pool_kernels(double /*type*/) { return HWY_STATIC_DISPATCH(kernels<double>); }

}  // namespace tenon
#endif
