#include "plugins/nn/convolution/tiles.hpp"

#include <utility>

#include "plugins/common/thread_work.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

#define HWY_TARGET_INCLUDE "plugins/nn/convolution/tiles.cpp"
#include "plugins/common/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

static_assert(tile_rows == conv_tile_rows);

/// Applies the activation to `columns` floats of each of the rows that row_at(0), row_at(1) ... give, unless null.
template <class Rows>
HWY_INLINE void activate_each(const ConvActivation& activation, int64_t rows, int64_t columns, const Rows& row_at) {
  const Vec a = splat(activation.a);
  const Vec b = splat(activation.b);
  const Vec scale = splat(activation.scale);
  const Vec shift = splat(activation.shift);
  const auto apply = [&](const auto& f) HWY_ATTR {
    const auto whole = [=](Vec x) HWY_ATTR { return hn::MulAdd(f(x), scale, shift); };
    for (int64_t i = 0; i < rows; ++i) {
      if (float* row = row_at(i)) map_vectors(columns, row, whole, row);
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
    case Kind::gelu:
      if (activation.a == 0) return apply([](Vec x) HWY_ATTR { return gelu(x); });
      return apply([](Vec x) HWY_ATTR { return gelu_tanh(x); });
  }
}

void activate_rows(const ConvActivation& activation, float* data, int64_t rows, int64_t columns, int64_t stride) {
  if (columns == stride) columns *= std::exchange(rows, 1);
  activate_each(activation, rows, columns, [=](int64_t i) { return data + i * stride; });
}

void activate_listed(const ConvActivation& activation, float* y, int64_t stride, std::span<const int64_t> pixels,
                     Span channels) {
  activate_each(activation, std::ssize(pixels), channels.size(),
                [=](int64_t i) { return pixels[i] < 0 ? nullptr : y + pixels[i] * stride + channels.begin; });
}

/// One tile of an IndirectProduct.
struct TileTask {
  const float* const* sources;
  const float* filter;
  const float* bias;
  const float* residual;
  float* y;
  int64_t stride;
  bool clips;
  Tail last;  // the columns of its last vector
  // Filters often come from main memory, so each tile fetches its share of the next panel as it goes.
  const char* ahead;
  int64_t ahead_step;
};

template <int Rows, int Vectors>
void run_tile(const IndirectProduct& p, const TileTask& task) {
  const int64_t stride = task.stride;
  float* y = task.y;
  Tile<Rows, Vectors> tile;
  const Tail last = task.last;
  const auto is_whole = [&](int v) { return v < Vectors - 1 || last.count == lanes; };
  const auto read = [&](const float* row, int v)
                        HWY_ATTR { return is_whole(v) ? load(row + v * lanes) : last.load(row + v * lanes); };
  if (task.bias != nullptr) {
    Vec biases[Vectors];
    unrolled<Vectors>([&](int v) HWY_ATTR { biases[v] = read(task.bias, v); });
    tile.for_each([&](int, int v, Vec& sum) HWY_ATTR { sum = biases[v]; });
  }
  unrolled<Rows>([&](int r) { __builtin_prefetch(y + r * stride, 1); });

  const float* filter = task.filter;
  const char* ahead = task.ahead;
  const float* const* sources = task.sources;
  for (int64_t segment = 0; segment < p.segments; ++segment, sources += p.rows) {
    const float* rows[Rows];
    unrolled<Rows>([&](int r) { rows[r] = sources[r]; });
#pragma GCC unroll 2
    for (int64_t i = p.offset; i < p.offset + p.depth; ++i, filter += panel_width, ahead += task.ahead_step) {
      __builtin_prefetch(ahead, 0, 2);
      tile.add_term([&](int r) { return rows[r][i]; }, [&](int v) HWY_ATTR { return load(filter + v * lanes); });
    }
  }

  if (task.residual != nullptr) {
    tile.for_each([&](int r, int v, Vec& sum) HWY_ATTR { sum += read(task.residual + r * stride, v); });
  }
  if (task.clips) {
    tile.for_each([&](int, int, Vec& sum)
                      HWY_ATTR { sum = at_most(at_least(sum, splat(p.activation.a)), splat(p.activation.b)); });
  }
  tile.for_each([&](int r, int v, Vec& sum) HWY_ATTR {
    float* at = y + r * stride + v * lanes;
    is_whole(v) ? store(sum, at) : last.store(sum, at);
  });
}

struct IndirectTiles {
  template <int Rows, int Vectors>
  static constexpr auto run = run_tile<Rows, Vectors>;
};

/// Runs each panel of the filter against some rows, which are shared out evenly among the tiles: a low one is slow.
HWY_INLINE void multiply_rows(const IndirectProduct& p, Span rows, bool clips) {
  const int64_t panel_size = p.segments * p.depth * panel_width;
  const int64_t tiles = ceil_div(rows.size(), tile_rows);
  const int64_t low = rows.size() / tiles;
  const int64_t taller = rows.size() % tiles;
  TileTask task{};
  task.stride = p.stride;
  task.clips = clips;
  task.ahead_step = ceil_div(panel_width * sizeof(float), tiles);
  task.filter = p.filter;
  for (int64_t column = 0; column < p.columns; column += panel_width, task.filter += panel_size) {
    const int64_t width = std::min(panel_width, p.columns - column);
    const int64_t vectors = ceil_div(width, lanes);
    task.last = {width - (vectors - 1) * lanes};
    const float* after_last = p.next_filter != nullptr ? p.next_filter : p.filter;
    task.ahead = reinterpret_cast<const char*>(column + width < p.columns ? task.filter + panel_size : after_last);
    task.bias = p.bias != nullptr ? p.bias + column : nullptr;
    for (int64_t tile = 0, row = rows.begin; tile < tiles; ++tile) {
      const int64_t height = tile < taller ? low + 1 : low;
      task.sources = p.sources + row;
      task.y = p.y + row * p.stride + column;
      task.residual = p.residual != nullptr ? p.residual + row * p.stride + column : nullptr;
      tile_kernel<IndirectTiles>(height, vectors)(p, task);
      task.ahead += task.ahead_step * p.segments * p.depth;
      row += height;
    }
  }
}

void multiply_all(const IndirectProduct& p) {
  // With a filter that stays in the L1 cache, finishing a few rows at a time reads and writes memory in order.
  constexpr int64_t small_filter = 4096;
  const int64_t step = p.segments * p.depth * p.columns <= small_filter ? 4 * tile_rows : p.rows;
  const bool clips = p.activation.only_clips() && !p.activation.is_identity();
  for (Span rows{0, 0}; rows.end < p.rows;) {
    rows = {rows.end, p.rows - rows.end < step + tile_rows ? p.rows : rows.end + step};
    multiply_rows(p, rows, clips);
    if (!p.activation.only_clips())
      activate_rows(p.activation, p.y + rows.begin * p.stride, rows.size(), p.columns, p.stride);
  }
}

struct OuterTiles {
  template <int Rows, int Vectors>
  static void run(const IndirectOuterProducts& p, int64_t row, int64_t column) {
    const int64_t stride = p.stride;
    const int64_t offset = p.offset + row;
    float* sums = p.sums + row * stride + column;
    unrolled<Rows>([&](int r) { __builtin_prefetch(sums + r * stride, 1); });
    Tile<Rows, Vectors> tile;
    const float* b = p.packed + column * p.terms;
#pragma GCC unroll 2
    for (const float* const source : std::span(p.sources, p.terms)) {
      tile.add_term([&](int r) { return source[offset + r]; }, [&](int v) HWY_ATTR { return load(b + v * lanes); });
      b += panel_width;
    }
    const Tail last{p.columns - column - (Vectors - 1) * lanes};
    tile.for_each([&](int r, int v, Vec& sum) HWY_ATTR {
      float* at = sums + r * stride + v * lanes;
      if (v < Vectors - 1 || last.count >= lanes) return store(load(at) + sum, at);
      last.store(last.load(at) + sum, at);
    });
  }
};

void add_all_outer_products(const IndirectOuterProducts& p) {
  for (int64_t column = 0; column < p.columns; column += panel_width) {
    const int64_t vectors = ceil_div(std::min(panel_width, p.columns - column), lanes);
    for (int64_t row = 0, height = 0; row < p.rows; row += height) {
      height = tile_height(p.rows - row);
      tile_kernel<OuterTiles>(height, vectors)(p, row, column);
    }
  }
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

void split_product(int64_t rows, int64_t columns, int64_t work, bool by_columns,
                   const std::function<void(Span, Span)>& part) {
  const int64_t threads = std::clamp<int64_t>(work / min_thread_work, 1, thread_count());
  const int64_t width = packed_panel_width();
  const int64_t panels = ceil_div(columns, width);
  const int64_t across = by_columns ? std::min(threads, panels) : 1;
  const int64_t down = threads / across;
  parallel_for(down * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t i = block / across;
      const int64_t j = block % across;
      part({rows * i / down, rows * (i + 1) / down},
           {panels * j / across * width, std::min(panels * (j + 1) / across * width, columns)});
    }
  });
}

void multiply_indirect(const IndirectProduct& product) { TENON_DISPATCH(multiply_all)(product); }

void add_indirect_outer_products(const IndirectOuterProducts& products) {
  TENON_DISPATCH(add_all_outer_products)(products);
}

void activate_pixels(const ConvActivation& activation, float* y, int64_t stride, std::span<const int64_t> pixels,
                     Span channels) {
  TENON_DISPATCH(activate_listed)(activation, y, stride, pixels, channels);
}

void activate(const ConvActivation& activation, float* data, int64_t rows, int64_t columns, int64_t stride) {
  TENON_DISPATCH(activate_rows)(activation, data, rows, columns, stride);
}

}  // namespace tenon
#endif
