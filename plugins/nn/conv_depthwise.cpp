// Depthwise convolution, with vectors across the channels; and the activations that follow any convolution.
#include <utility>

#include "plugins/nn/conv_methods.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

#define HWY_TARGET_INCLUDE "plugins/nn/conv_depthwise.cpp"
#include "plugins/common/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

void activate_rows(const ConvActivation& activation, float* data, int64_t rows, int64_t columns, int64_t stride) {
  if (columns == stride) columns *= std::exchange(rows, 1);
  const Vec a = splat(activation.a);
  const Vec b = splat(activation.b);
  const Vec scale = splat(activation.scale);
  const Vec shift = splat(activation.shift);
  const auto apply = [&](const auto& f) HWY_ATTR {
    for (int64_t i = 0; i < rows; ++i) {
      float* row = data + i * stride;
      map_vectors(
          columns, row, [=](Vec x) HWY_ATTR { return hn::MulAdd(f(x), scale, shift); }, row);
    }
  };
  using Kind = ConvActivation::Kind;
  switch (activation.kind) {
    case Kind::clip: return apply([=](Vec x) HWY_ATTR { return at_most(at_least(x, a), b); });
    case Kind::hard_swish:
      return apply([=](Vec x) HWY_ATTR { return x * at_most(relu(hn::MulAdd(x, a, b)), splat(1)); });
    case Kind::leaky_relu: return apply([=](Vec x) HWY_ATTR { return hn::IfThenElse(x < zeros(), a * x, x); });
    case Kind::swish: return apply([=](Vec x) HWY_ATTR { return x * sigmoid(a * x); });
    case Kind::sigmoid: return apply([](Vec x) HWY_ATTR { return sigmoid(x); });
  }
}

/// Computes Pixels adjacent outputs, for Vectors vectors of channels from `channel` on. All use the taps `inside`.
template <int Pixels, int Vectors, class Part>
HWY_INLINE void depthwise_tile(const Convolution& conv, const ConvOperands& in, const Window::Line& line,
                               int64_t column, Span inside, int64_t channel, Part part) {
  const WindowAxis& axis = conv.window.columns();
  const int64_t channels = conv.filter.groups;
  const int64_t pixel_step = axis.stride * channels;
  const int64_t tap_step = axis.dilation * channels;
  Tile<Pixels, Vectors> tile;
  if (in.bias != nullptr)
    tile.for_each([&](int, int v, Vec& sum) HWY_ATTR { sum = part.load(in.bias + channel + v * lanes); });
  const int64_t start = (line.image_start + axis.source(column, inside.begin)) * channels + channel;
  for (int64_t row = 0; row < conv.window.row_taps(); ++row) {
    if (line.sources[row] < 0) continue;
    const float* x = in.x + (start + line.sources[row] * channels);
    const float* filter = in.packed_filter + (row * axis.size + inside.begin) * channels + channel;
    for (int64_t left = inside.size(); left > 0; --left, x += tap_step, filter += channels) {
      tile.for_each([&](int p, int v, Vec& sum) HWY_ATTR {
        sum = hn::MulAdd(part.load(x + p * pixel_step + v * lanes), part.load(filter + v * lanes), sum);
      });
    }
  }
  const int64_t corner = (line.first_pixel + column) * channels + channel;
  if (in.residual != nullptr) {
    tile.for_each([&](int p, int v, Vec& sum)
                      HWY_ATTR { sum += part.load(in.residual + corner + p * channels + v * lanes); });
  }
  if (conv.activation.only_clips()) {
    const Vec low = splat(conv.activation.a);
    const Vec high = splat(conv.activation.b);
    tile.for_each([&](int, int, Vec& sum) HWY_ATTR { sum = at_most(at_least(sum, low), high); });
  }
  tile.for_each([&, y = in.y + corner](int p, int v, Vec& sum)
                    HWY_ATTR { part.store(sum, y + p * channels + v * lanes); });
}

template <int Pixels, int Vectors>
void depthwise_pixels(const Convolution& conv, const ConvOperands& in, const Window::Line& line, int64_t column,
                      Span inside) {
  const int64_t channels = conv.filter.groups;
  int64_t done = 0;
  for (; done + Vectors * lanes <= channels; done += Vectors * lanes) {
    depthwise_tile<Pixels, Vectors>(conv, in, line, column, inside, done, Whole{});
  }
  for_vectors(channels - done, [&](int64_t i, auto part) HWY_ATTR {
    depthwise_tile<Pixels, 1>(conv, in, line, column, inside, done + i, part);
  });
}

void depthwise_line(const Convolution& conv, const ConvOperands& in, const Window::Line& line) {
  // Pixels whose windows lie inside the row share their loads of the filter. Those at its ends go alone.
  constexpr int together = 4;
  const WindowAxis& axis = conv.window.columns();
  const int64_t channels = conv.filter.groups;
  for (int64_t column = line.columns.begin, count = 0; column < line.columns.end; column += count) {
    const int64_t last = column + together - 1;
    const bool whole =
        last < line.columns.end && axis.source(column) >= 0 && axis.source(last, axis.size - 1) < axis.input;
    count = whole ? together : 1;
    if (whole) {
      depthwise_pixels<together, 2>(conv, in, line, column, {0, axis.size});
    } else {
      depthwise_pixels<1, 4>(conv, in, line, column, axis.taps_inside(column));
    }
    if (conv.activation.only_clips()) continue;
    activate_rows(conv.activation, in.y + (line.first_pixel + column) * channels, count, channels, channels);
  }
}

void add_line_gradient(const Convolution& conv, const Window::Line& line, const float* x, const float* dy,
                       float* sums) {
  const int64_t channels = conv.filter.groups;
  for (int64_t column = line.columns.begin; column < line.columns.end; ++column) {
    const float* given = dy + (line.first_pixel + column) * channels;
    conv.window.for_taps(line, column, [&](int64_t tap, int64_t pixel) HWY_ATTR {
      float* sum = sums + tap * channels;
      map_vectors(
          channels, sum, [](Vec a, Vec b, Vec c) HWY_ATTR { return hn::MulAdd(a, b, c); }, x + pixel * channels, given,
          sum);
    });
  }
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// Multiplications that are worth a thread.
constexpr int64_t min_thread_work = 1 << 15;

/// To [taps, channels].
void pack_depthwise(const FilterShape& filter, const float* from, float* packed) {
  for (int64_t channel = 0; channel < filter.groups; ++channel) {
    for (int64_t tap = 0; tap < filter.taps; ++tap) packed[tap * filter.groups + channel] = *from++;
  }
}

void convolve_depthwise(const Convolution& conv, const ConvOperands& in) {
  const auto kernel = TENON_DISPATCH(depthwise_line);
  const int64_t grain = ceil_div(min_thread_work, conv.filter.groups * conv.filter.taps);
  parallel_for(conv.pixels(), grain, [&](int64_t begin, int64_t end) {
    conv.window.for_lines(begin, end, [&](const Window::Line& line) { kernel(conv, in, line); });
  });
}

}  // namespace

void activate(const ConvActivation& activation, float* data, int64_t rows, int64_t columns, int64_t stride) {
  if (!activation.is_identity()) TENON_DISPATCH(activate_rows)(activation, data, rows, columns, stride);
}

const ConvMethod& depthwise_method() {
  static constexpr ConvMethod method{[](const FilterShape& filter) { return filter.groups * filter.taps; },
                                     pack_depthwise, [](const Convolution&) { return int64_t{0}; }, convolve_depthwise};
  return method;
}

void add_depthwise_filter_gradient(const Convolution& conv, Span pixels, const float* x, const float* dy, float* sums) {
  const auto kernel = TENON_DISPATCH(add_line_gradient);
  conv.window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) { kernel(conv, line, x, dy, sums); });
}

}  // namespace tenon
#endif
