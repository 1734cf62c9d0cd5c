#include "plugins/nn/convolution/windows.hpp"

#include <utility>

#include "plugins/nn/convolution/fold.hpp"
#include "plugins/nn/workspace.hpp"
#include "tenon/sdk/shape.hpp"

namespace tenon {
namespace {

bool windows_are_pixels(const Window& window) {
  return std::all_of(window.axes().begin(), window.axes().end(), [](const WindowAxis& axis) {
    return axis.size == 1 && axis.stride == 1 && axis.input == axis.output && axis.pad_before == 0;
  });
}

}  // namespace

Matrix<float> copy_windows(const Convolution& conv, const float* x, int64_t group, Span pixels) {
  constexpr int64_t line_floats = 16;
  const int64_t channels = conv.filter.input_channels();
  x += group * conv.filter.inputs;
  if (windows_are_pixels(conv.window)) return {x + pixels.begin * channels, channels};
  // Long rows take an odd number of cache lines, so that they fall into different sets.
  const int64_t depth = conv.filter.depth();
  const int64_t stride = depth < 4 * line_floats ? depth : (ceil_div(depth, line_floats) | 1) * line_floats;
  float* buffer = thread_workspace<float>(pixels.size() * stride);
  constexpr int64_t bytes = sizeof(float);
  unfold(conv.window, pixels, reinterpret_cast<const std::byte*>(x), channels * bytes, conv.filter.inputs * bytes,
         reinterpret_cast<std::byte*>(buffer), stride * bytes);
  return {buffer, stride};
}

WindowLister::WindowLister(const Convolution& conv) : conv_(conv), axis_(conv.window.columns()) {
  constexpr int64_t short_segment = 32;
  const FilterShape& filter = conv.filter;
  const bool by_rows = filter.groups == 1 && axis_.dilation == 1 && filter.inputs < short_segment;
  run_ = by_rows ? axis_.size : 1;
  segments = filter.taps / run_;
  depth = run_ * filter.inputs;
}

const float* const* WindowLister::list(const float* x, Span pixels) const {
  const float** sources = thread_workspace<const float*>(pixels.size() * segments);
  const int64_t channels = conv_.filter.input_channels();
  if (windows_are_pixels(conv_.window)) {
    for (int64_t i = 0; i < pixels.size(); ++i) sources[i] = x + (pixels.begin + i) * channels;
    return sources;
  }
  float* copies = thread_workspace<float>(run_ > 1 ? pixels.size() * segments * depth : 0);
  conv_.window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) {
    const float** next = sources + (line.first_pixel + line.columns.begin - pixels.begin);
    for (int64_t row = 0; row < conv_.window.row_taps(); ++row) {
      const float* input = line.sources[row] < 0 ? nullptr : x + (line.image_start + line.sources[row]) * channels;
      for (int64_t tap = 0; tap < axis_.size; tap += run_, next += pixels.size()) {
        list_segments(input, axis_.source(line.columns.begin, tap), line.columns.size(), next, copies);
      }
    }
  });
  return sources;
}

/// For `count` adjacent pixels, of which the first reads an input row from position `at` on.
void WindowLister::list_segments(const float* input, int64_t at, int64_t count, const float** sources,
                                 float*& copies) const {
  const int64_t channels = conv_.filter.input_channels();
  const int64_t width = input != nullptr ? axis_.input : 0;
  for (int64_t i = 0; i < count; ++i, at += axis_.stride) {
    if (at >= 0 && at + run_ <= width) {
      sources[i] = input + at * channels;
      continue;
    }
    sources[i] = conv_.zeros.data();
    const Span inside{std::max<int64_t>(at, 0), std::min(at + run_, width)};
    if (inside.size() <= 0) continue;
    std::fill_n(copies, depth, 0.0F);
    std::copy_n(input + inside.begin * channels, inside.size() * channels, copies + (inside.begin - at) * channels);
    sources[i] = std::exchange(copies, copies + depth);
  }
}

}  // namespace tenon
