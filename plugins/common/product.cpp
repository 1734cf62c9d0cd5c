// Splits products among threads, and computes those of float64 plainly.
#include "plugins/common/product.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "plugins/common/product_kernels.hpp"
#include "plugins/common/thread_work.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

/// What it costs, in multiplications, to fetch an element that another thread may just have written. That is any but
/// those of packed weights.
constexpr int64_t fetch_cost = 24;
/// A thin product is as slow as one with this many more rows and columns.
constexpr int64_t thin_overhead = 4;
/// With fewer rows than this, the time goes into reading b.
constexpr int64_t memory_bound_rows = 16;
/// The elements that a thread should have to pack.
constexpr int64_t min_thread_packing = 1 << 14;

/// The largest c that has its sums split, and so the size of a buffer.
constexpr int64_t max_deep_results = 1 << 16;

/// Of one term of the sums in a block of c.
int64_t cost(int64_t rows, int64_t columns, bool packed) {
  return (std::max(rows, memory_bound_rows) + (packed ? 0 : fetch_cost)) * columns + fetch_cost * rows;
}

/// Calls part(product, rows, columns) on a grid of blocks of c, whose shape makes the largest block cheapest.
template <class T, class F>
void split(const Product<T>& p, F part) {
  const int64_t worthwhile = (p.m + thin_overhead) * (p.n + thin_overhead) * p.k / min_thread_work;
  const int64_t threads = worthwhile < 2 ? 1 : std::min<int64_t>(worthwhile, thread_count());
  if (threads == 1) return part(p, {0, p.m}, {0, p.n});

  const int64_t width = packed_panel_width();
  const int64_t panels = ceil_div(p.n, width);
  const auto block_cost = [&](int64_t across) {
    return cost(ceil_div(p.m, threads / across), std::min(ceil_div(panels, across) * width, p.n), p.b.packed);
  };
  int64_t across = 1;
  for (int64_t candidate = 2; candidate <= std::min(threads, panels); ++candidate) {
    if (block_cost(candidate) < block_cost(across)) across = candidate;
  }
  const int64_t down = std::min(threads / across, p.m);
  parallel_for(down * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t i = block / across;
      const int64_t j = block % across;
      part(p, {p.m * i / down, p.m * (i + 1) / down},
           {panels * j / across * width, std::min(panels * (j + 1) / across * width, p.n)});
    }
  });
}

double activated(Activation activation, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return std::max(x, 0.0);
    case Activation::gelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::gelu_tanh: return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
    case Activation::sigmoid: return 1 / (1 + std::exp(-x));
    case Activation::tanh: return std::tanh(x);
    case Activation::swish: return x / (1 + std::exp(-x));
  }
  return x;
}

template <class T>
void multiply_plainly(const Product<T>& p, Range rows, Range columns) {
  constexpr int64_t widest_panel = 64;
  const int64_t width = p.b.packed ? packed_panel_width() : widest_panel;
  const T* addend = p.accumulate ? p.c : p.residual;
  for (int64_t first = columns.begin; first < columns.end; first += width) {
    const int64_t count = std::min(width, columns.end - first);
    const Matrix<T> panel = p.b.packed ? Matrix<T>{p.b.data + first * p.k, width} : p.b.from(0, first);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      T sums[widest_panel] = {};
      for (int64_t i = 0; i < p.k; ++i) {
        const T factor = *p.a.at(row, i);
        for (int64_t j = 0; j < count; ++j) sums[j] += factor * *panel.at(i, j);
      }
      for (int64_t j = 0; j < count; ++j) {
        const int64_t at = row * p.c_stride + first + j;
        const T shift = (p.bias != nullptr ? p.bias[first + j] : 0) + (addend != nullptr ? addend[at] : 0);
        p.c[at] = static_cast<T>(activated(p.activation, p.alpha * sums[j] + shift));
      }
    }
  }
}

void multiply_floats(const Product<float>& p, Range rows, Range columns) {
  if (p.k == 0) return multiply_plainly(p, rows, columns);
  if (rows.size() > 0 && columns.size() > 0) product_kernels().multiply(p, rows, columns);
}

/// Whether to share out the terms of the sums. Threads that share out a small c would each read and pack most of a and
/// b, as in a weight's gradient over a large batch.
bool is_deep(const Product<float>& p) {
  return p.k >= 2 * std::max(p.m, p.n) && p.m * p.n <= max_deep_results && p.m * p.n * p.k >= 8 * min_thread_work &&
         p.a.column_stride != 1 && !p.b.packed && p.activation == Activation::none;
}

/// Adds up two halves of each sum, however many threads there are.
void multiply_in_halves(const Product<float>& p) {
  thread_local std::vector<float> kept(max_deep_results);
  float* second_sums = kept.data();
  const int64_t middle = p.k / 2;
  Product<float> halves[] = {p, {p.m, p.n, p.k - middle, p.a.from(0, middle), p.b.from(middle, 0), second_sums, p.n}};
  halves[0].k = middle;
  halves[1].alpha = p.alpha;
  halves[1].bf16 = p.bf16;
  parallel_for(2 * p.m, 1, [&](int64_t begin, int64_t end) {
    // The first threads take the first half, and so the rows of a batch that they are likely to have written.
    for (int64_t row = begin; row < end; row = (row / p.m + 1) * p.m) {
      const int64_t half = row / p.m;
      multiply_floats(halves[half], {row % p.m, std::min(end - half * p.m, p.m)}, {0, p.n});
    }
  });
  parallel_for(p.m, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* sums = p.c + row * p.c_stride;
      std::transform(sums, sums + p.n, second_sums + row * p.n, sums, std::plus());
    }
  });
}

template <class T>
void pack_panel_plainly(const Matrix<T>& b, int64_t depth, int64_t columns, T* panel) {
  const int64_t width = packed_panel_width();
  for (int64_t i = 0; i < depth; ++i, panel += width) {
    if (b.column_stride == 1) {
      std::copy_n(b.at(i, 0), columns, panel);
    } else {
      for (int64_t j = 0; j < columns; ++j) panel[j] = *b.at(i, j);
    }
  }
}

template <class T, class F>
void pack_panels(const Matrix<T>& b, int64_t k, int64_t n, T* packed, F pack_panel) {
  if (k == 0) return;
  const int64_t width = packed_panel_width();
  const auto pack_range = [&](int64_t begin, int64_t end) {
    for (int64_t column = begin * width; column < end * width; column += width) {
      T* panel = packed + column * k;
      if (n - column < width) std::fill_n(panel, k * width, T{});
      pack_panel(b.from(0, column), k, std::min(width, n - column), panel);
    }
  };
  if (k * n < 2 * min_thread_packing) return pack_range(0, ceil_div(n, width));
  parallel_for(ceil_div(n, width), ceil_div(min_thread_packing, k * width), pack_range);
}

}  // namespace

void multiply(const Product<float>& product) {
  if (is_deep(product)) return multiply_in_halves(product);
  split(product, multiply_floats);
}
void multiply(const Product<double>& product) { split(product, multiply_plainly<double>); }

void multiply_serial(const Product<float>& product) { multiply_floats(product, {0, product.m}, {0, product.n}); }
void multiply_serial(const Product<double>& product) { multiply_plainly(product, {0, product.m}, {0, product.n}); }

int64_t packed_panel_width() { return product_kernels().panel_width; }
int64_t packed_size(int64_t k, int64_t n) { return k * round_up(n, packed_panel_width()); }

void pack_matrix(const Matrix<float>& b, int64_t k, int64_t n, float* packed, bool bf16) {
  pack_panels(b, k, n, packed, bf16 ? product_kernels().round_panel : product_kernels().pack_panel);
}

void pack_matrix(const Matrix<double>& b, int64_t k, int64_t n, double* packed, bool /*bf16*/) {
  pack_panels(b, k, n, packed, pack_panel_plainly<double>);
}

void pack_matrix(const Matrix<uint16_t>& b, int64_t k, int64_t n, uint16_t* packed) {
  pack_panels(b, k, n, packed, pack_panel_plainly<uint16_t>);
}

}  // namespace tenon
