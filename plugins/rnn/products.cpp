#include "plugins/rnn/products.hpp"

#include "tenon/sdk/shape.hpp"

#define HWY_TARGET_INCLUDE "plugins/rnn/products.cpp"
#include "plugins/common/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

constexpr int64_t line_floats = 16;

template <int Rows, int Vectors>
HWY_NOINLINE void add_tile(const Product<float>& p, int64_t row, int64_t column) {
  Tile<Rows, Vectors> tile;
  tile.add_product({p.a.data + row, 1, p.a.column_stride}, p.b.data + column * p.k, panel_width, p.k);
  const int64_t stride = p.c_stride;
  const int64_t width = p.n - column;
  float* c = p.c + row * stride + column;
  tile.for_each([&](int r, int v, Vec& sum) HWY_ATTR {
    float* at = c + r * stride + v * lanes;
    const Tail tail{width - v * lanes};
    if (tail.count >= lanes) {
      store(load(at) + sum, at);
    } else if (tail.count > 0) {
      tail.store(tail.load(at) + sum, at);
    }
  });
}

template <int Vectors>
auto tile_of(int64_t height) {
  return height == tile_rows ? add_tile<tile_rows, Vectors> : height == 4 ? add_tile<4, Vectors> : add_tile<1, Vectors>;
}

/// Tiles of 4 rows use up what a power of two leaves over.
int64_t outer_tile_height(int64_t rows_left) {
  if (rows_left >= tile_rows && rows_left != 8) return tile_rows;
  return rows_left >= 4 ? 4 : 1;
}

void outer_products(const Product<float>& p) {
  // Another core may have written a. Each tile fetches its share of the cache lines that the next ones will read.
  const int64_t fetches = ceil_div(p.k * tile_rows, ceil_div(p.n, panel_width) * line_floats);
  int64_t fetched_row = line_floats;
  int64_t fetched_term = 0;
  for (int64_t row = 0, height = 0; row < p.m; row += height) {
    height = outer_tile_height(p.m - row);
    for (int64_t column = 0; column < p.n; column += panel_width) {
      for (int64_t i = 0; i < fetches && fetched_row < p.m; ++i) {
        __builtin_prefetch(p.a.at(fetched_row, fetched_term), 0, 2);
        if (++fetched_term < p.k) continue;
        fetched_term = 0;
        fetched_row += line_floats;
      }
      const bool is_narrow = p.n - column <= panel_width / 2;
      (is_narrow ? tile_of<tile_vectors / 2>(height) : tile_of<tile_vectors>(height))(p, row, column);
    }
  }
}

template <int Rows, int Vectors>
void multiply_tile(const Product<float>& p, int64_t row, int64_t column) {
  Tile<Rows, Vectors> tile;
  tile.add_product(p.a.from(row, 0), p.b.data + column * p.k, panel_width, p.k, p.k * panel_width);
  tile.for_each([&](int r, int v, Vec& sum) HWY_ATTR {
    float* c = p.c + (row + r) * p.c_stride + column + v * lanes;
    if (p.bias != nullptr) sum += load(p.bias + column + v * lanes);
    store(p.accumulate ? sum + load(c) : sum, c);
  });
}

/// A low tile spans several panels, to keep the multipliers busy. For that, its last also takes in a partial panel.
template <int Rows>
void multiply_vectors(const Product<float>& p, int64_t row, bool backwards) {
  constexpr int busy_sums = 8;
  constexpr int usual = Rows <= 2 ? busy_sums / Rows : tile_vectors;
  constexpr int widest = Rows <= 2 ? usual + tile_vectors - 1 : usual;
  static constexpr auto tiles = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{multiply_tile<Rows, Index + 1>...};
  }
  (std::make_integer_sequence<int, widest>());

  const int64_t vectors = p.n / lanes;
  const int64_t blocks = 1 + ceil_div(std::max<int64_t>(vectors - widest, 0), usual);
  for (int64_t turn = 0; turn < blocks && vectors > 0; ++turn) {
    const int64_t block = backwards ? blocks - 1 - turn : turn;
    tiles[(block + 1 < blocks ? usual : vectors - block * usual) - 1](p, row, block * usual * lanes);
  }
}

void few_rows_product(const Product<float>& p, bool backwards) {
  static constexpr std::array by_height{multiply_vectors<1>, multiply_vectors<2>, multiply_vectors<3>,
                                        multiply_vectors<4>, multiply_vectors<5>, multiply_vectors<tile_rows>};
  for (int64_t row = 0, height = 0; row < p.m; row += height) {
    height = tile_height(p.m - row);
    by_height[height - 1](p, row, backwards);
  }
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

int64_t vector_width() { return *TENON_DISPATCH(lanes); }

void add_outer_products(const Product<float>& product) {
  if (product.bf16) return multiply_serial(product);
  if (product.n > 0) TENON_DISPATCH(outer_products)(product);
}

void multiply_few_rows(const Product<float>& product, bool backwards) {
  static const auto kernel = TENON_DISPATCH(few_rows_product);
  kernel(product, backwards);
}

}  // namespace tenon
#endif
