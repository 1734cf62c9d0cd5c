// These are plain loops over the channels, which the compiler vectorizes for each target.
#include "plugins/nn/pool_kernels.hpp"

#include <limits>

#define HWY_TARGET_INCLUDE "plugins/nn/pool_kernels.cpp"
#include "plugins/common/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// Channels are taken in runs of this length, which stay in registers.
constexpr int64_t run = 32;

/// Calls f(first channel, count), where the count is a constant for whole runs.
template <class F>
HWY_INLINE void for_runs(Span channels, const F& f) {
  int64_t first = channels.begin;
  for (; first + run <= channels.end; first += run) f(first, std::integral_constant<int64_t, run>());
  if (first < channels.end) f(first, channels.end - first);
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
    for_runs({0, channels}, [&](int64_t first, auto count) HWY_ATTR {
      T results[run];
      for (int64_t c = 0; c < count; ++c) results[c] = Maximum ? -std::numeric_limits<T>::infinity() : 0;
      pool.window.for_taps(line, column, [&](int64_t /*tap*/, int64_t pixel) HWY_ATTR {
        const T* from = x + pixel * channels + first;
        for (int64_t c = 0; c < count; ++c) {
          const T larger = from[c] > results[c] ? from[c] : results[c];
          results[c] = !Maximum ? results[c] + from[c] : __builtin_isnan(from[c]) ? from[c] : larger;
        }
      });
      for (int64_t c = 0; c < count; ++c) y[output + first + c] = results[c] * factor;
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
    for_runs(slab, [&](int64_t first, auto count) HWY_ATTR {
      T left[run];  // of the gradient, to be given out
      for (int64_t c = 0; c < count; ++c) left[c] = dy[output + first + c] * factor;
      window.for_taps(line, column, [&](int64_t /*tap*/, int64_t pixel) HWY_ATTR {
        const int64_t input = pixel * channels + first;
        const int64_t length = count;
#pragma GCC ivdep
        for (int64_t c = 0; c < length; ++c) {
          const T offered = left[c];
          const bool takes = !Maximum || ((x[input + c] == y[output + first + c]) | __builtin_isnan(x[input + c]));
          dx[input + c] += takes ? offered : 0;
          left[c] = Maximum && takes ? 0 : offered;
        }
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
