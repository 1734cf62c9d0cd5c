// Depthwise convolution, with vectors across the channels.
#include "plugins/common/thread_work.hpp"
#include "plugins/nn/convolution/tiles.hpp"
#include "plugins/nn/workspace.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

#define HWY_TARGET_INCLUDE "plugins/nn/convolution/depthwise.cpp"
#include "plugins/common/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// Adjacent outputs that are computed together. Their sums and a row of the filter fit into the registers.
constexpr int together = 7;

/// Computes `count` outputs, `spacing` apart from `first` on. The window is `rows` runs of Size taps, and `sources`
/// lists the input pixels that each run passes over, so that each is loaded once.
template <int Size, int Stride>
void depthwise_tile(const Convolution& conv, const ConvOperands& in, const float* const* sources, int64_t rows,
                    int64_t first, int64_t count, int64_t spacing) {
  constexpr int reach = (together - 1) * Stride + Size;
  const int64_t channels = conv.filter.groups;
  const ConvActivation clip = conv.activation.only_clips() ? conv.activation : ConvActivation();
  const float* bias = in.bias != nullptr ? in.bias : conv.zeros.data();
  const float* residual = in.residual != nullptr ? in.residual + first * channels : nullptr;
  const float* filter = in.packed_filter;
  float* y = in.y + first * channels;
  const int64_t step = spacing * channels;
  for_vectors(channels, [&](int64_t channel, auto part) HWY_ATTR {
    Tile<together, 1> tile;
    tile.for_each([&](int, int, Vec& sum) HWY_ATTR { sum = part.load(bias + channel); });
    for (int64_t row = 0; row < rows; ++row, filter += Size * lanes) {
      Vec weights[Size];
      unrolled<Size>([&](int tap) HWY_ATTR { weights[tap] = load(filter + tap * lanes); });
#pragma GCC unroll 32
      for (int i = 0; i < reach; ++i) {
        const Vec x = part.load(sources[row * reach + i] + channel);
        tile.for_each([&](int p, int, Vec& sum) HWY_ATTR {
          if (i >= p * Stride && i < p * Stride + Size) sum = hn::MulAdd(x, weights[i - p * Stride], sum);
        });
      }
    }
    tile.for_each([&](int p, int, Vec& sum) HWY_ATTR {
      if (p >= count) return;
      if (residual != nullptr) sum += part.load(residual + p * step + channel);
      part.store(at_most(at_least(sum, splat(clip.a)), splat(clip.b)), y + p * step + channel);
    });
  });
}

/// A kernel, and how it wants a row of the window cut up.
struct DepthwisePlan {
  explicit DepthwisePlan(const Convolution& conv) {
    const WindowAxis& axis = conv.window.columns();
    // Outputs that are a dilation apart share their inputs as neighbours otherwise do.
    const bool interleaves = axis.stride == 1 && 2 * axis.output >= together * axis.dilation;
    const auto fits = [&](int size, int stride) {
      return axis.size == size && axis.stride == stride && (axis.dilation == 1 || interleaves);
    };
    if (fits(2, 1)) kernel = depthwise_tile<2, 1>;
    if (fits(3, 1)) kernel = depthwise_tile<3, 1>;
    if (fits(3, 2)) kernel = depthwise_tile<3, 2>;
    if (fits(5, 1)) kernel = depthwise_tile<5, 1>;
    if (fits(5, 2)) kernel = depthwise_tile<5, 2>;
    if (fits(7, 1)) kernel = depthwise_tile<7, 1>;
    const bool tap_by_tap = kernel == depthwise_tile<1, 1>;
    runs = tap_by_tap ? axis.size : 1;
    reach = tap_by_tap ? together : (together - 1) * axis.stride + axis.size;
    spacing = tap_by_tap ? 1 : axis.dilation;
    step = tap_by_tap ? axis.stride : spacing;
    table_size = conv.window.row_taps() * runs * reach;
  }

  decltype(&depthwise_tile<1, 1>) kernel = depthwise_tile<1, 1>;
  int64_t runs, reach, spacing, step, table_size;
};

/// x and y start at the pixels `first_input` and `first_output`.
void depthwise_line(const Convolution& conv, const ConvOperands& in, const DepthwisePlan& plan,
                    const Window::Line& line, int64_t first_input, int64_t first_output) {
  const float** sources = thread_workspace<const float*>(plan.table_size);
  const WindowAxis axis = conv.window.columns();
  const int64_t channels = conv.filter.groups;
  const float* zeros = conv.zeros.data();
  const auto run_outputs = [&](int64_t column) {
    const float** next = sources;
    for (int64_t row = 0; row < conv.window.row_taps(); ++row) {
      const int64_t width = line.sources[row] < 0 ? 0 : axis.input;
      const int64_t start = line.image_start + line.sources[row] - first_input;
      for (int64_t run = 0; run < plan.runs; ++run) {
        for (int64_t i = 0, at = axis.source(column, run); i < plan.reach; ++i, at += plan.step) {
          *next++ = at >= 0 && at < width ? in.x + (start + at) * channels : zeros;
        }
      }
    }
    const int64_t count = std::min<int64_t>(together, ceil_div(line.columns.end - column, plan.spacing));
    plan.kernel(conv, in, sources, conv.window.row_taps() * plan.runs, line.first_pixel + column - first_output, count,
                plan.spacing);
  };
  for (int64_t first = line.columns.begin, last = 0; first < line.columns.end; first = last) {
    last = std::min(first + together * plan.spacing, line.columns.end);
    for (int64_t column = first; column < std::min(first + plan.spacing, last); ++column) run_outputs(column);
    if (conv.activation.only_clips()) continue;
    float* y = in.y + (line.first_pixel + first - first_output) * channels;
    tenon::activate(conv.activation, y, last - first, channels, channels);
  }
}

int64_t packed_size(const FilterShape& filter) { return round_up(filter.groups, lanes) * filter.taps; }

/// To [vector of channels, taps, lanes].
void pack_filter(const FilterShape& filter, const float* from, float* packed) {
  std::fill_n(packed, packed_size(filter), 0.0F);
  for (int64_t channel = 0; channel < filter.groups; ++channel) {
    float* to = packed + channel / lanes * filter.taps * lanes + channel % lanes;
    for (int64_t tap = 0; tap < filter.taps; ++tap) to[tap * lanes] = *from++;
  }
}

void depthwise_pixels(const Convolution& conv, const ConvOperands& in, Span pixels, int64_t first_input,
                      int64_t first_output) {
  const DepthwisePlan plan(conv);
  conv.window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) {
    depthwise_line(conv, in, plan, line, first_input, first_output);
  });
}

void convolve(const Convolution& conv, const ConvOperands& in) {
  constexpr int64_t grain = min_thread_work / 4;  // each multiplication loads its own operands
  parallel_for(conv.pixels(), ceil_div(grain, conv.filter.groups * conv.filter.taps), [&](int64_t begin, int64_t end) {
    depthwise_pixels(conv, in, {begin, end}, 0, 0);
  });
}

constexpr ConvMethod method{packed_size, pack_filter, convolve};

/// One column of the window: the taps of up to most_gradient_rows rows, which all read the same columns of the image.
constexpr int most_gradient_rows = 5;
struct TapColumn {
  const float* x[most_gradient_rows];
  float* sums[most_gradient_rows];
  const float* dy;
  int64_t pixels, x_step, channels;
};

template <int Rows>
void add_tap_gradients(const TapColumn& given) {
  constexpr int chains = Rows <= 2 ? 4 : 2;  // of additions for each sum, which overlap
  const TapColumn taps = given;
  for_vectors(taps.channels, [&](int64_t c, auto part) HWY_ATTR {
    Tile<Rows, chains> tile;
    const auto add = [&](int64_t pixel, int chain) HWY_ATTR {
      const Vec dy = part.load(taps.dy + pixel * taps.channels + c);
      unrolled<Rows>([&](int r) HWY_ATTR {
        tile.sums[r][chain] = hn::MulAdd(part.load(taps.x[r] + pixel * taps.x_step + c), dy, tile.sums[r][chain]);
      });
    };
    int64_t pixel = 0;
    for (; pixel + chains <= taps.pixels; pixel += chains) unrolled<chains>([&](int i) HWY_ATTR { add(pixel + i, i); });
    for (; pixel < taps.pixels; ++pixel) add(pixel, 0);
    unrolled<Rows>([&](int r) HWY_ATTR {
      Vec sum = part.load(taps.sums[r] + c);
      unrolled<chains>([&](int i) HWY_ATTR { sum += tile.sums[r][i]; });
      part.store(sum, taps.sums[r] + c);
    });
  });
}

void add_line_gradient(const Convolution& conv, const Window::Line& line, const float* x, const float* dy,
                       float* sums) {
  constexpr std::array kernels{add_tap_gradients<1>, add_tap_gradients<2>, add_tap_gradients<3>, add_tap_gradients<4>,
                               add_tap_gradients<most_gradient_rows>};
  const WindowAxis& axis = conv.window.columns();
  const int64_t channels = conv.filter.groups;
  for (int64_t tap = 0; tap < axis.size; ++tap) {
    const auto columns_before = [&](int64_t limit) {
      return ceil_div(std::max<int64_t>(limit - axis.source(0, tap), 0), axis.stride);
    };
    const Span inside{std::max(columns_before(0), line.columns.begin),
                      std::min(columns_before(axis.input), line.columns.end)};
    if (inside.size() <= 0) continue;
    TapColumn column{
        {}, {}, dy + (line.first_pixel + inside.begin) * channels, inside.size(), axis.stride * channels, channels};
    int rows = 0;
    for (int64_t row = 0; row < conv.window.row_taps(); ++row) {
      if (line.sources[row] < 0) continue;
      column.x[rows] = x + (line.image_start + line.sources[row] + axis.source(inside.begin, tap)) * channels;
      column.sums[rows++] = sums + (row * axis.size + tap) * channels;
      if (rows == most_gradient_rows) kernels[std::exchange(rows, 0) - 1](column);
    }
    if (rows > 0) kernels[rows - 1](column);
  }
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

const ConvMethod& depthwise_method() { return *TENON_DISPATCH(method); }

void convolve_depthwise_pixels(const Convolution& conv, const ConvOperands& in, Span pixels, int64_t first_input) {
  TENON_DISPATCH(depthwise_pixels)(conv, in, pixels, first_input, pixels.begin);
}

void add_depthwise_filter_gradient(const Convolution& conv, Span pixels, const float* x, const float* dy, float* sums) {
  const auto kernel = TENON_DISPATCH(add_line_gradient);
  conv.window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) { kernel(conv, line, x, dy, sums); });
}

}  // namespace tenon
#endif
