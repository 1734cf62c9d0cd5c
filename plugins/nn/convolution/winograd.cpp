// Winograd's method on blocks of tiles. Summed over the channels, the multiplications at each point of the transformed
// tiles are a matrix product.
#include "plugins/common/caches.hpp"
#include "plugins/nn/convolution/tiles.hpp"
#include "plugins/nn/convolution/winograd_tiling.hpp"
#include "plugins/nn/workspace.hpp"
#include "tenon/sdk/threads.hpp"

#define HWY_TARGET_INCLUDE "plugins/nn/convolution/winograd.cpp"
#include "plugins/nn/convolution/winograd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE::winograd {
namespace {

/// A block of transformed tiles: for each point, a matrix with a row of channels per tile. A phase's last vector may
/// reach into the next row.
struct Transformed {
  Transformed(int64_t points, int64_t tiles, int64_t channels)
      : row_stride(round_up(channels, lanes)),
        point_stride((ceil_div(tiles * row_stride + lanes, 16) | 1) * 16),
        size(points * point_stride) {}

  float* at(int64_t tile, int64_t point = 0) const { return data + point * point_stride + tile * row_stride; }

  int64_t row_stride;
  int64_t point_stride;  // an odd number of cache lines, so that a tile's values fall into different sets
  int64_t size;
  float* data = nullptr;
};

/// Calls f(phase, its channels, how far those are into `wanted`), where `wanted` counts through all phases' channels.
template <class F>
HWY_INLINE void for_phases(Span wanted, int64_t channels, const F& f) {
  for (int64_t phase = wanted.begin / channels, first = phase * channels; first < wanted.end;
       ++phase, first += channels) {
    const Span part{std::max(wanted.begin, first), std::min(wanted.end, first + channels)};
    f(phase, Span{part.begin - first, part.end - first}, part.begin - wanted.begin);
  }
}

/// A batch of images, and where the tiles lie in them.
struct TiledImages {
  const float* data;
  int64_t channels;
  const TileTrack (&tracks)[2];
  const float* padding;
};

template <int Axes, int Side, void Transform(const Vec (&)[Side], Vec (&)[span])>
void load_tiles(const TiledImages& images, const Tiling& tiling, Span tiles, Span wanted, const Transformed& to) {
  constexpr int count = elements(Axes, Side);
  const int64_t stride = to.point_stride;
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const Tiling::Corner corner = tiling.corner(tile);
    for_phases(wanted, images.channels, [&](int64_t phase, Span channels, int64_t offset) HWY_ATTR {
      int64_t pixels[count];
      tiling.locate<Axes, Side>(images.tracks, corner, phase, pixels);
      const float* sources[count];
      for (int i = 0; i < count; ++i) {
        sources[i] = pixels[i] < 0 ? images.padding : images.data + pixels[i] * images.channels + channels.begin;
      }
      float* row = to.at(tile - tiles.begin) + offset;
      for_vectors(channels.size(), [&](int64_t c, auto part) HWY_ATTR {
        transform_axes<Axes, Side, span, Transform>([&](int i) HWY_ATTR { return part.load(sources[i] + c); },
                                                    [&](int point, Vec result)
                                                        HWY_ATTR { store(result, row + point * stride + c); });
      });
    });
  }
}

template <int Axes, int Side>
void store_tiles(const Convolution& conv, const ConvOperands& in, const Tiling& tiling, Span tiles, Span wanted,
                 const Transformed& from) {
  const int64_t all_channels = WinogradProduct(conv.filter).written_channels;
  const int64_t stride = from.point_stride;
  const ConvActivation clip = conv.activation.only_clips() ? conv.activation : ConvActivation();
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const Tiling::Corner corner = tiling.corner(tile);
    for_phases(wanted, all_channels, [&](int64_t phase, Span channels, int64_t offset) HWY_ATTR {
      int64_t pixels[elements(Axes, Side)];
      tiling.locate<Axes, Side>(tiling.written, corner, phase, pixels);
      const float* row = from.at(tile - tiles.begin) + offset;
      const float* residual = in.residual;
      float* y = in.y;
      for_vectors(channels.size(), [&](int64_t c, auto part) HWY_ATTR {
        const Vec bias = in.bias != nullptr ? part.load(in.bias + channels.begin + c) : zeros();
        transform_axes<Axes, span, Side, take_moments<Side>>(
            [&](int point) HWY_ATTR { return load(row + point * stride + c); },
            [&](int i, Vec result) HWY_ATTR {
              if (pixels[i] < 0) return;
              const int64_t at = pixels[i] * all_channels + channels.begin + c;
              if (residual != nullptr) result += part.load(residual + at);
              part.store(at_most(at_least(result + bias, splat(clip.a)), splat(clip.b)), y + at);
            });
      });
      if (!conv.activation.only_clips()) activate_pixels(conv.activation, y, all_channels, pixels, channels);
    });
  }
}

/// Transforms the filters of `lanes` columns of the products.
template <int Axes, int Taps>
void pack_vector(const FilterShape& filter, const std::vector<Ints>& taps, const float* from, int64_t column,
                 float* packed) {
  const WinogradProduct product(filter);
  const int64_t count = std::min(lanes, product.columns - column);
  // ONNX's filters are [outputs, inputs, taps].
  const int64_t row_stride = filter.form.adjoint ? filter.inputs * filter.taps : filter.taps;
  const int64_t column_stride = filter.form.adjoint ? filter.taps : filter.inputs * filter.taps;
  float* to = packed + column / panel_width * panel_width * product.depth + column % panel_width;
  for_phases({0, product.depth}, product.read_channels, [&](int64_t row_phase, Span rows, int64_t) HWY_ATTR {
    // Which weights go where is the same for each row of a phase.
    constexpr int most = elements(Axes, Taps) * lanes;
    int64_t sources[most], targets[most];
    int copies = 0;
    for (int64_t lane = 0; lane < count; ++lane) {
      const Ints& own = taps[row_phase + (column + lane) / product.written_channels];
      for (int tap = 0; tap < elements(Axes, Taps); ++tap) {
        if (own[tap] < 0) continue;
        sources[copies] = (column + lane) % product.written_channels * column_stride + own[tap];
        targets[copies++] = tap * lanes + lane;
      }
    }
    float weights[most] = {};
    for (int64_t row = rows.begin; row < rows.end; ++row, to += panel_width) {
      for (int i = 0; i < copies; ++i) weights[targets[i]] = from[row * row_stride + sources[i]];
      transform_axes<Axes, Taps, span, transform_filter<Taps>>(
          [&](int tap) HWY_ATTR { return load(weights + tap * lanes); },
          [&](int point, Vec result) HWY_ATTR { store(result, to + point * product.matrix_size); });
    }
  });
}

/// Writes some rows and columns of the filter gradient, which is [taps, inputs, outputs], from their transforms.
template <int Axes, int Taps>
void store_filter_gradient(const FilterShape& filter, const Transformed& from, Span rows, Span outputs, float* sums) {
  const int64_t tap_stride = filter.inputs * filter.outputs;
  for_phases(rows, filter.inputs, [&](int64_t phase, Span inputs, int64_t offset) HWY_ATTR {
    const Ints taps = phase_taps(filter.form, phase);
    for (int64_t i = 0; i < inputs.size(); ++i) {
      float* to = sums + (inputs.begin + i) * filter.outputs + outputs.begin;
      for_vectors(outputs.size(), [&](int64_t c, auto part) HWY_ATTR {
        transform_axes<Axes, span, Taps, transform_filter_gradient<Taps>>(
            [&](int point) HWY_ATTR { return load(from.at(offset + i, point) + c); },
            [&](int tap, Vec result) HWY_ATTR {
              if (taps[tap] >= 0) part.store(result, to + taps[tap] * tap_stride + c);
            });
      });
    }
  });
}

/// The steps that depend on the form.
struct Transforms {
  template <int Axes, int Taps, int Side = span + 1 - Taps>
  static constexpr Transforms make() {
    return {load_tiles<Axes, span, transform_input>, load_tiles<Axes, Side, evaluate<Side>>, store_tiles<Axes, Side>,
            pack_vector<Axes, Taps>, store_filter_gradient<Axes, Taps>};
  }

  decltype(&load_tiles<1, span, transform_input>) load_inputs, load_gradients;
  decltype(&store_tiles<1, 2>) store_outputs;
  decltype(&pack_vector<1, 3>) pack_columns;
  decltype(&store_filter_gradient<1, 3>) store_gradients;
};

const Transforms& transforms_of(const WinogradForm& form) {
  static constexpr Transforms all[2][2] = {{Transforms::make<1, 3>(), Transforms::make<1, 5>()},
                                           {Transforms::make<2, 3>(), Transforms::make<2, 5>()}};
  return all[form.axes - 1][form.taps() == 3 ? 0 : 1];
}

int64_t packed_filter_size(const FilterShape& filter) {
  const WinogradProduct product(filter);
  return product.points * product.matrix_size;
}

void pack_filter(const FilterShape& filter, const float* from, float* packed) {
  constexpr int64_t grain = 2048;  // vectors of transformed filters that are worth a thread
  const WinogradProduct product(filter);
  if (product.matrix_size == 0) return;
  std::vector<Ints> taps;
  for (int64_t phase = 0; phase < product.phases; ++phase) taps.push_back(phase_taps(filter.form, phase));
  const int64_t panels = ceil_div(product.columns, panel_width);
  parallel_for(panels, ceil_div(grain, product.points * product.depth), [&](int64_t begin, int64_t end) {
    for (int64_t column = begin * panel_width; column < end * panel_width; column += lanes) {
      transforms_of(filter.form).pack_columns(filter, taps, from, column, packed);
    }
  });
}

/// A block should fit the second cache, yet have enough tiles to pay for loading the filters.
int64_t block_tiles(const WinogradProduct& product) {
  const bool has_near_filters = product.points * product.matrix_size <= 2 * caches().second;
  const int64_t fitting = caches().second / 2 / (product.points * (product.depth + product.columns));
  return std::clamp<int64_t>(fitting / tile_rows, has_near_filters ? 2 : 9, 16) * tile_rows;
}

void convolve_block(const Convolution& conv, const ConvOperands& in, const Tiling& tiling, Span tiles, Span columns) {
  const WinogradProduct product(conv.filter);
  const Transforms& transforms = transforms_of(conv.filter.form);
  Transformed inputs(product.points, tiles.size(), product.depth);
  Transformed results(product.points, tiles.size(), columns.size());
  inputs.data = thread_workspace<float>(inputs.size + results.size);
  results.data = inputs.data + inputs.size;
  const float** rows = thread_workspace<const float*>(tiles.size());
  for (int64_t i = 0; i < tiles.size(); ++i) rows[i] = inputs.at(i);
  transforms.load_inputs({in.x, product.read_channels, tiling.read, conv.zeros.data()}, tiling, tiles,
                         {0, product.depth}, inputs);
  const auto filter_at = [&](int64_t point) {
    return in.packed_filter + point % product.points * product.matrix_size + columns.begin * product.depth;
  };
  for (int64_t point = 0; point < product.points; ++point) {
    multiply_indirect({tiles.size(), results.row_stride, 1, product.depth, rows, point * inputs.point_stride,
                       filter_at(point), results.at(0, point), results.row_stride, filter_at(point + 1)});
  }
  transforms.store_outputs(conv, in, tiling, tiles, columns, results);
}

void convolve(const Convolution& conv, const ConvOperands& in) {
  const Tiling tiling(conv);
  const WinogradProduct product(conv.filter);
  const int64_t block = block_tiles(product);
  const auto part = [&](Span tiles, Span columns) {
    for (int64_t first = tiles.begin, last = 0; first < tiles.end; first = last) {
      last = block_end({first, tiles.end}, block);
      convolve_block(conv, in, tiling, {first, last}, columns);
    }
  };
  // With too few tiles for a block each, the threads divide the filters and each transforms the whole input.
  const bool by_filters = 2 * tiling.count <= block * thread_count() && product.columns >= 2 * panel_width;
  split_product(tiling.count, product.columns, tiling.count * product.points * product.matrix_size, by_filters,
                std::cref(part));
}

/// The filter gradient is G' (the sum over the tiles of (B' x) o (A dy)). This writes what some tiles give to some rows
/// and outputs of `sums`.
void sum_filter_gradient(const Convolution& conv, const float* x, const float* dy, Span tiles, Span rows, Span outputs,
                         float* sums) {
  constexpr int64_t block = 10 * tile_rows;
  const Tiling tiling(conv);
  const Transforms& transforms = transforms_of(conv.filter.form);
  const int64_t points = WinogradProduct(conv.filter).points;
  Transformed left(points, block, rows.size());
  Transformed right(points, block, outputs.size());
  Transformed total(points, rows.size(), outputs.size());
  left.data = thread_workspace<float>(left.size + right.size + total.size);
  right.data = left.data + left.size;
  total.data = right.data + right.size;
  if (tiles.size() == 0) std::fill_n(total.data, total.size, 0.0F);
  for (int64_t first = tiles.begin, last = 0; first < tiles.end; first = last) {
    last = block_end({first, tiles.end}, block);
    const float* padding = conv.zeros.data();
    transforms.load_inputs({x, conv.filter.inputs, tiling.read, padding}, tiling, {first, last}, rows, left);
    transforms.load_gradients({dy, conv.filter.outputs, tiling.written, padding}, tiling, {first, last}, outputs,
                              right);
    for (int64_t point = 0; point < points; ++point) {
      multiply_serial({.m = rows.size(),
                       .n = total.row_stride,
                       .k = last - first,
                       .a = {left.at(0, point), 1, left.row_stride},
                       .b = {right.at(0, point), right.row_stride},
                       .c = total.at(0, point),
                       .c_stride = total.row_stride,
                       .accumulate = first > tiles.begin});
    }
  }
  transforms.store_gradients(conv.filter, total, rows, outputs, sums);
}

void sum_filter_gradients(const Convolution& conv, const float* x, const float* dy, int64_t parts, float* sums) {
  const FilterShape& filter = conv.filter;
  const WinogradProduct product(filter);
  // The sums are taken in squares of at most this many rows and outputs, which stay in cache.
  const int64_t most = filter.form.axes == 1 ? 128 : 64;
  const int64_t tiles = Tiling(conv).count;
  const int64_t down = ceil_div(product.depth, most);
  const int64_t across = ceil_div(filter.outputs, most);
  const auto share = [](int64_t index, int64_t shares, int64_t count) {
    constexpr int64_t line = 16;
    const int64_t lines = ceil_div(count, line);
    return Span{lines * index / shares * line, std::min(lines * (index + 1) / shares * line, count)};
  };
  parallel_for(parts * down * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / (down * across);
      sum_filter_gradient(conv, x, dy, {tiles * part / parts, tiles * (part + 1) / parts},
                          share(task / across % down, down, product.depth),
                          share(task % across, across, filter.outputs),
                          sums + part * filter.taps * filter.inputs * filter.outputs);
    }
  });
}

constexpr ConvMethod method{packed_filter_size, pack_filter, convolve};

}  // namespace
}  // namespace tenon::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

void winograd_filter_gradient(const Convolution& conv, const float* x, const float* dy, int64_t parts, float* sums) {
  TENON_DISPATCH(winograd::sum_filter_gradients)(conv, x, dy, parts, sums);
}

const ConvMethod& winograd_method() { return *TENON_DISPATCH(winograd::method); }

}  // namespace tenon
#endif
