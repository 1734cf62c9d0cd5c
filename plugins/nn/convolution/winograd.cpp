// Winograd's F(4 x 4, 3 x 3). A 4 x 4 tile of the output is A' ((G w G') o (B' x B)) A, where o multiplies the 36
// elements of the transformed filter and input one by one. Summed over the channels, those are 36 matrix products.
//
// The transforms evaluate and interpolate polynomials at 0, +-p, +-q and infinity.
#include "plugins/nn/convolution/tiles.hpp"
#include "plugins/nn/workspace.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

#define HWY_TARGET_INCLUDE "plugins/nn/convolution/winograd.cpp"
#include "plugins/common/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

constexpr int side = 4;
constexpr int span = side + 2;
constexpr int points = span * span;
/// The filter gradient is summed in squares of this many inputs and outputs, which stay in cache.
constexpr int64_t gradient_channels = 64;
// These round several times less than the usual 1 and 2.
constexpr float p = 0.625F;
constexpr float q = 1.5F;

/// What makes the Lagrange polynomial of +-point 1 there.
constexpr float norm(float point, float other) { return 1 / (2 * point * point * (point * point - other * other)); }

/// One dimension of B'.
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

/// One dimension of G.
HWY_INLINE void transform_filter(const Vec (&w)[3], Vec (&out)[span]) {
  const auto pair = [&](int i, float point, float other) HWY_ATTR {
    const Vec even = hn::MulAdd(splat(point * point), w[2], w[0]);
    out[i] = hn::MulAdd(splat(point), w[1], even) * splat(norm(point, other));
    out[i + 1] = hn::NegMulAdd(splat(point), w[1], even) * splat(norm(point, other));
  };
  out[0] = w[0] * splat(1 / (p * p * q * q));
  pair(1, p, q);
  pair(3, q, p);
  out[5] = w[2];
}

/// One dimension of A'.
HWY_INLINE void transform_output(const Vec (&m)[span], Vec (&out)[side]) {
  const Vec even[] = {m[1] + m[2], m[3] + m[4]};
  const Vec odd[] = {m[1] - m[2], m[3] - m[4]};
  out[0] = m[0] + even[0] + even[1];
  out[1] = hn::MulAdd(splat(p), odd[0], splat(q) * odd[1]);
  out[2] = hn::MulAdd(splat(p * p), even[0], splat(q * q) * even[1]);
  out[3] = hn::MulAdd(splat(p * p * p), odd[0], hn::MulAdd(splat(q * q * q), odd[1], m[5]));
}

/// One dimension of A, the adjoint of transform_output.
HWY_INLINE void transform_gradient(const Vec (&dy)[side], Vec (&out)[span]) {
  const auto pair = [&](int i, float point) HWY_ATTR {
    const Vec even = hn::MulAdd(splat(point * point), dy[2], dy[0]);
    const Vec odd = hn::MulAdd(splat(point * point), dy[3], dy[1]);
    out[i] = hn::MulAdd(splat(point), odd, even);
    out[i + 1] = hn::NegMulAdd(splat(point), odd, even);
  };
  out[0] = dy[0];
  pair(1, p);
  pair(3, q);
  out[5] = dy[3];
}

/// One dimension of G', the adjoint of transform_filter.
HWY_INLINE void transform_filter_gradient(const Vec (&m)[span], Vec (&out)[3]) {
  const Vec even[] = {(m[1] + m[2]) * splat(norm(p, q)), (m[3] + m[4]) * splat(norm(q, p))};
  out[0] = hn::MulAdd(m[0], splat(1 / (p * p * q * q)), even[0] + even[1]);
  out[1] = hn::MulAdd(m[1] - m[2], splat(p * norm(p, q)), (m[3] - m[4]) * splat(q * norm(q, p)));
  out[2] = hn::MulAdd(splat(p * p), even[0], hn::MulAdd(splat(q * q), even[1], m[5]));
}

/// Applies a transform along both axes of a square that read(row, column) gives, and calls write(row, column, result).
template <int In, int Out, void Transform(const Vec (&)[In], Vec (&)[Out]), class Read, class Write>
HWY_INLINE void transform_both_axes(const Read& read, const Write& write) {
  Vec half[Out][In];
  for (int column = 0; column < In; ++column) {
    Vec given[In];
    Vec results[Out];
    unrolled<In>([&](int row) HWY_ATTR { given[row] = read(row, column); });
    Transform(given, results);
    unrolled<Out>([&](int row) HWY_ATTR { half[row][column] = results[row]; });
  }
  for (int row = 0; row < Out; ++row) {
    Vec results[Out];
    Transform(half[row], results);
    unrolled<Out>([&](int column) HWY_ATTR { write(row, column, results[column]); });
  }
}

/// Of the matrix at one point.
int64_t matrix_size(const FilterShape& filter) { return filter.inputs * round_up(filter.outputs, panel_width); }

/// Transforms the filters of `lanes` output channels.
void pack_vector(const FilterShape& filter, const float* from, int64_t output, float* packed) {
  const int64_t count = std::min(lanes, filter.outputs - output);
  float* to = packed + output / panel_width * panel_width * filter.inputs + output % panel_width;
  for (int64_t input = 0; input < filter.inputs; ++input, to += panel_width) {
    float taps[9][lanes] = {};
    for (int64_t lane = 0; lane < count; ++lane) {
      for (int tap = 0; tap < 9; ++tap) taps[tap][lane] = from[((output + lane) * filter.inputs + input) * 9 + tap];
    }
    transform_both_axes<3, span, transform_filter>(
        [&](int row, int column) HWY_ATTR { return load(taps[3 * row + column]); },
        [&](int row, int column, Vec result)
            HWY_ATTR { store(result, to + (row * span + column) * matrix_size(filter)); });
  }
}

void pack_filter(const FilterShape& filter, const float* from, float* packed) {
  constexpr int64_t grain = 64;  // vectors of filters that are worth a thread
  parallel_for(ceil_div(filter.outputs, panel_width), ceil_div(grain, filter.inputs + 1),
               [&](int64_t begin, int64_t end) {
                 for (int64_t output = begin * panel_width; output < end * panel_width; output += lanes) {
                   pack_vector(filter, from, output, packed);
                 }
               });
}

/// The tiles of a convolution's output.
struct Tiling {
  explicit Tiling(const Convolution& conv)
      : rows(conv.window.axes()[0]),
        columns(conv.window.axes()[1]),
        across(ceil_div(columns.output, side)),
        per_image(across * ceil_div(rows.output, side)),
        count(conv.window.images() * per_image) {}

  struct Corner {
    int64_t image, row, column;
  };
  Corner corner(int64_t tile) const {
    return {tile / per_image, tile % per_image / across * side, tile % across * side};
  }

  WindowAxis rows, columns;
  int64_t across, per_image, count;
};

/// A block of transformed tiles: for each point, a matrix with a row of channels per tile.
struct Transformed {
  Transformed(int64_t tiles, int64_t channels)
      : row_stride(round_up(channels, lanes)), point_stride((ceil_div(tiles * row_stride, 16) | 1) * 16) {}

  int64_t size() const { return points * point_stride; }
  float* at(int64_t tile, int64_t point = 0) const { return data + point * point_stride + tile * row_stride; }

  int64_t row_stride;
  int64_t point_stride;  // an odd number of cache lines, so that a tile's values fall into different sets
  float* data = nullptr;
};

/// Some channels of a batch of images.
struct Images {
  const float* data;
  int64_t height, width, channels;
  Span wanted;
};

/// Transforms the square of pixels at a corner, which may reach outside the image.
template <int Size, void Transform(const Vec (&)[Size], Vec (&)[span])>
void load_tile(const Images& images, Tiling::Corner corner, const float* padding, float* to, int64_t stride) {
  const float* pixels[Size][Size];
  for (int i = 0; i < Size; ++i) {
    const int64_t row = corner.row + i;
    for (int j = 0; j < Size; ++j) {
      const int64_t column = corner.column + j;
      const bool inside = row >= 0 && row < images.height && column >= 0 && column < images.width;
      const int64_t pixel = (corner.image * images.height + row) * images.width + column;
      pixels[i][j] = inside ? images.data + pixel * images.channels + images.wanted.begin : padding;
    }
  }
  for_vectors(images.wanted.size(), [&](int64_t c, auto part) HWY_ATTR {
    transform_both_axes<Size, span, Transform>(
        [&](int row, int column) HWY_ATTR { return part.load(pixels[row][column] + c); },
        [&](int row, int column, Vec result) HWY_ATTR { store(result, to + (row * span + column) * stride + c); });
  });
}

void load_inputs(const Convolution& conv, const Tiling& tiling, Span tiles, const float* x, Span channels,
                 const Transformed& to) {
  const Images images{x, tiling.rows.input, tiling.columns.input, conv.filter.inputs, channels};
  for (int64_t i = 0; i < tiles.size(); ++i) {
    const auto [image, row, column] = tiling.corner(tiles.begin + i);
    load_tile<span, transform_input>(images, {image, tiling.rows.source(row), tiling.columns.source(column)},
                                     conv.zeros.data(), to.at(i), to.point_stride);
  }
}

void store_tile(const Convolution& conv, const ConvOperands& in, const Tiling& tiling, int64_t tile, Span outputs,
                const float* from, int64_t stride) {
  const Tiling::Corner corner = tiling.corner(tile);
  const int64_t channels = conv.filter.outputs;
  const int64_t height = std::min<int64_t>(side, tiling.rows.output - corner.row);
  const int64_t width = std::min<int64_t>(side, tiling.columns.output - corner.column);
  const int64_t row_stride = tiling.columns.output * channels;
  const int64_t first =
      (corner.image * tiling.rows.output + corner.row) * row_stride + corner.column * channels + outputs.begin;
  const ConvActivation clip = conv.activation.only_clips() ? conv.activation : ConvActivation();
  const float* residual = in.residual;
  float* y = in.y;
  for_vectors(outputs.size(), [&](int64_t c, auto part) HWY_ATTR {
    const Vec bias = in.bias != nullptr ? part.load(in.bias + outputs.begin + c) : zeros();
    transform_both_axes<span, side, transform_output>(
        [&](int row, int column) HWY_ATTR { return load(from + (row * span + column) * stride + c); },
        [&](int row, int column, Vec result) HWY_ATTR {
          if (row >= height || column >= width) return;
          const int64_t at = first + row * row_stride + column * channels + c;
          if (residual != nullptr) result += part.load(residual + at);
          part.store(at_most(at_least(result + bias, splat(clip.a)), splat(clip.b)), y + at);
        });
  });
  for (int64_t row = 0; row < height && !conv.activation.only_clips(); ++row) {
    tenon::activate(conv.activation, y + first + row * row_stride, width, outputs.size(), channels);
  }
}

/// A block should fit the L2 cache, yet have enough tiles to pay for loading the filters.
int64_t block_tiles(const FilterShape& filter) {
  constexpr int64_t cached_floats = 1 << 16;
  constexpr int64_t cached_filters = 1 << 18;
  const int64_t least = points * matrix_size(filter) <= cached_filters ? 2 * tile_rows : 9 * tile_rows;
  return std::max(cached_floats / (points * (filter.inputs + filter.outputs)) / tile_rows * tile_rows, least);
}

void convolve_block(const Convolution& conv, const ConvOperands& in, const Tiling& tiling, Span tiles, Span outputs) {
  const FilterShape& filter = conv.filter;
  Transformed inputs(tiles.size(), filter.inputs);
  Transformed products(tiles.size(), outputs.size());
  inputs.data = thread_workspace<float>(inputs.size() + products.size());
  products.data = inputs.data + inputs.size();
  const float** rows = thread_workspace<const float*>(tiles.size());
  for (int64_t i = 0; i < tiles.size(); ++i) rows[i] = inputs.at(i);
  load_inputs(conv, tiling, tiles, in.x, {0, filter.inputs}, inputs);
  const auto filter_at = [&](int point) {
    return in.packed_filter + point * matrix_size(filter) + outputs.begin * filter.inputs;
  };
  for (int point = 0; point < points; ++point) {
    multiply_indirect({tiles.size(), products.row_stride, 1, filter.inputs, rows, point * inputs.point_stride,
                       filter_at(point), products.at(0, point), products.row_stride, filter_at((point + 1) % points)});
  }
  for (int64_t i = 0; i < tiles.size(); ++i) {
    store_tile(conv, in, tiling, tiles.begin + i, outputs, products.at(i), products.point_stride);
  }
}

void convolve(const Convolution& conv, const ConvOperands& in) {
  const Tiling tiling(conv);
  const int64_t block = block_tiles(conv.filter);
  const auto part = [&](Span tiles, Span outputs) {
    for (int64_t first = tiles.begin, last = 0; first < tiles.end; first = last) {
      last = block_end({first, tiles.end}, block);
      convolve_block(conv, in, tiling, {first, last}, outputs);
    }
  };
  // With too few tiles for a block each, the threads divide the filters and each transforms the whole input.
  const bool by_filters = 2 * tiling.count <= block * thread_count();
  split_product(tiling.count, conv.filter.outputs, tiling.count * points * matrix_size(conv.filter), by_filters,
                std::cref(part));
}

/// The filter gradient is G' (the sum over the tiles of (B' x B) o (A dy A')) G. This writes what some tiles give to
/// some inputs and outputs of `sums`, which is [taps, inputs, outputs].
void sum_filter_gradient(const Convolution& conv, const float* x, const float* dy, Span tiles, Span inputs,
                         Span outputs, float* sums) {
  constexpr int64_t block = 6 * tile_rows;
  static constexpr float padding[gradient_channels] = {};
  const Tiling tiling(conv);
  const Images gradients{dy, tiling.rows.output, tiling.columns.output, conv.filter.outputs, outputs};
  Transformed left(block, inputs.size());
  Transformed right(block, outputs.size());
  Transformed total(inputs.size(), outputs.size());
  left.data = thread_workspace<float>(left.size() + right.size() + total.size());
  right.data = left.data + left.size();
  total.data = right.data + right.size();
  for (int64_t first = tiles.begin, last = 0; first < tiles.end; first = last) {
    last = block_end({first, tiles.end}, block);
    load_inputs(conv, tiling, {first, last}, x, inputs, left);
    for (int64_t tile = first; tile < last; ++tile) {
      load_tile<side, transform_gradient>(gradients, tiling.corner(tile), padding, right.at(tile - first),
                                          right.point_stride);
    }
    for (int point = 0; point < points; ++point) {
      multiply_serial({inputs.size(),
                       total.row_stride,
                       last - first,
                       {left.at(0, point), 1, left.row_stride},
                       {right.at(0, point), right.row_stride},
                       total.at(0, point),
                       total.row_stride,
                       first > tiles.begin});
    }
  }
  const int64_t tap_stride = conv.filter.inputs * conv.filter.outputs;
  for (int64_t i = 0; i < inputs.size(); ++i) {
    float* to = sums + (inputs.begin + i) * conv.filter.outputs + outputs.begin;
    for_vectors(outputs.size(), [&](int64_t c, auto part) HWY_ATTR {
      transform_both_axes<span, 3, transform_filter_gradient>(
          [&](int row, int column) HWY_ATTR { return load(total.at(i, row * span + column) + c); },
          [&](int row, int column, Vec result)
              HWY_ATTR { part.store(result, to + (3 * row + column) * tap_stride + c); });
    });
  }
}

void sum_filter_gradients(const Convolution& conv, const float* x, const float* dy, int64_t parts, float* sums) {
  const FilterShape& filter = conv.filter;
  const int64_t tiles = Tiling(conv).count;
  const int64_t down = ceil_div(filter.inputs, gradient_channels);
  const int64_t across = ceil_div(filter.outputs, gradient_channels);
  const auto channels = [](int64_t index, int64_t count) {
    return Span{index * gradient_channels, std::min((index + 1) * gradient_channels, count)};
  };
  parallel_for(parts * down * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / (down * across);
      sum_filter_gradient(conv, x, dy, {tiles * part / parts, tiles * (part + 1) / parts},
                          channels(task / across % down, filter.inputs), channels(task % across, filter.outputs),
                          sums + part * filter.taps * filter.inputs * filter.outputs);
    }
  });
}

constexpr ConvMethod method{[](const FilterShape& filter) { return points * matrix_size(filter); }, pack_filter,
                            convolve};

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

bool winograd_can_run(const Window& window, const FilterShape& filter) {
  const auto fits = [](const WindowAxis& axis) { return axis.size == 3 && axis.stride == 1 && axis.dilation == 1; };
  return filter.groups == 1 && window.axes().size() == 2 && fits(window.axes()[0]) && fits(window.axes()[1]);
}

void winograd_filter_gradient(const Convolution& conv, const float* x, const float* dy, int64_t parts, float* sums) {
  TENON_DISPATCH(sum_filter_gradients)(conv, x, dy, parts, sums);
}

const ConvMethod& winograd_method() { return *TENON_DISPATCH(method); }

}  // namespace tenon
#endif
