// The float product on one thread. A block of a stays in the L2 cache while the panels of b pass through L1.
#include "plugins/common/product_kernels.hpp"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "plugins/common/caches.hpp"
#include "tenon/sdk/shape.hpp"

#define HWY_TARGET_INCLUDE "plugins/common/product_kernels.cpp"
#include "plugins/common/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// What the workspace has room for.
constexpr int64_t max_depth = 384;
constexpr int64_t max_block_rows = 288;
/// One or two rows take this many vectors at a time.
constexpr int wide_vectors(int64_t rows) { return tile_vectors == 4 ? 8 : rows == 1 ? 6 : 4; }
/// With up to this many rows or columns, dot products beat transposing b into panels.
constexpr int64_t max_dot_side = 4;
constexpr int64_t line_floats = 16;
constexpr int64_t line_bytes = 64;
/// The columns of b that are packed together, so that its rows are read several cache lines at a time.
constexpr int64_t strip_width = 64;
/// Rows that are a multiple of this far apart compete for a few sets of the cache.
constexpr int64_t conflicting_stride = 1024;
/// The hardware's prefetcher follows about this many rows of b that are read in place.
constexpr int64_t streamed_depth = 16;

/// The terms and the rows of a block.
struct BlockSize {
  /// A panel takes three quarters of the first cache, and leaves room for a tile's rows of a. One that is wider than a
  /// cache line would then be too shallow to pay for its stores, and so passes through from the second cache.
  int64_t depth = std::min(caches().first * 3 / 4 / line_floats, max_depth);
  /// A block of a takes under half of the second cache.
  int64_t rows = std::min(caches().second * 7 / 16 / depth / tile_rows * tile_rows, max_block_rows);
  int64_t floats = rows * depth;
};

const BlockSize& block_size() {
  static const BlockSize size;
  return size;
}

struct alignas(64) Workspace {
  float a[(max_block_rows + rounding_margin) * (max_depth + rounding_margin)];
  float b[max_depth * strip_width];
};

/// Made when a thread first packs an operand.
Workspace& workspace() {
  thread_local const std::unique_ptr<Workspace> space(new Workspace);
  return *space;
}

/// c = alpha a b + bias + addend, for one tile.
struct TileTask {
  Matrix<float> a;
  const float* b;
  int64_t b_stride;
  int64_t panel_stride;
  int64_t depth;
  float alpha;
  const float* bias;
  const float* addend;
  float* c;
  int64_t c_stride;
  bool relu;
  bool pairs;             // a and b hold words of two terms, which `depth` counts
  const char* upcoming;   // a part of the next panel, which is fetched meanwhile
  int64_t upcoming_step;  // its bytes for each term
  Packing packing;        // of b; only a wide tile reads 16 bits
};

template <int Rows, int Vectors, bool Pairs, class B = float>
void run_tile(const TileTask& task) {
  Tile<Rows, Vectors> tile;
  auto fetch = [upcoming = task.upcoming, step = task.upcoming_step]() mutable {
    if (Rows > 2 && Vectors == tile_vectors) __builtin_prefetch(std::exchange(upcoming, upcoming + step), 0, 2);
  };
  tile.template add_product<Pairs>(task.a, reinterpret_cast<const B*>(task.b), task.b_stride, task.depth,
                                   task.panel_stride, fetch);
  const int64_t stride = task.c_stride;
  if (task.alpha != 1) tile.for_each([&](int, int, Vec& sum) HWY_ATTR { sum *= splat(task.alpha); });
  if (task.bias != nullptr) tile.for_each([&](int, int v, Vec& sum) HWY_ATTR { sum += load(task.bias + v * lanes); });
  if (task.addend != nullptr) {
    tile.for_each([&](int r, int v, Vec& sum) HWY_ATTR { sum += load(task.addend + r * stride + v * lanes); });
  }
  if (task.relu) tile.for_each([&](int, int, Vec& sum) HWY_ATTR { sum = relu(sum); });
  tile.for_each([stride, c = task.c](int r, int v, Vec& sum) HWY_ATTR { store(sum, c + r * stride + v * lanes); });
}

using TileKernel = void (*)(const TileTask&);

template <bool Pairs>
struct PanelTiles {
  template <int Rows, int Vectors>
  static constexpr TileKernel run = run_tile<Rows, Vectors, Pairs>;
};

template <bool Pairs>
TileKernel float_tile_kernel(int64_t rows, int64_t vectors) {
  if (vectors <= tile_vectors) return tile_kernel<PanelTiles<Pairs>>(rows, vectors);
  return rows == 1 ? run_tile<1, wide_vectors(1), Pairs> : run_tile<2, wide_vectors(2), Pairs>;
}

template <class B>
TileKernel wide_tile_kernel(int64_t rows) {
  return rows == 1 ? run_tile<1, wide_vectors(1), false, B> : run_tile<2, wide_vectors(2), false, B>;
}

void run_whole_tile(const TileTask& task, int64_t rows, int64_t vectors) {
  if (task.packing == Packing::float16) return wide_tile_kernel<Float16>(rows)(task);
  if (task.packing == Packing::bfloat16) return wide_tile_kernel<BFloat16>(rows)(task);
  constexpr bool has_pairs = HWY_TARGET == HWY_AVX3;
  if (has_pairs && task.pairs) return float_tile_kernel<has_pairs>(rows, vectors)(task);
  float_tile_kernel<false>(rows, vectors)(task);
}

/// A tile whose last vector is partial goes through a buffer.
void run_edge_tile(const TileTask& task, int64_t rows, int64_t columns) {
  HWY_ALIGN float sums[tile_rows * panel_width];
  run_whole_tile({task.a, task.b, task.b_stride, 0, task.depth, task.alpha, nullptr, nullptr, sums, panel_width, false,
                  task.pairs},
                 rows, ceil_div(columns, lanes));
  for (int64_t r = 0; r < rows; ++r) {
    for_vectors(columns, [&](int64_t j, auto part) HWY_ATTR {
      Vec sum = load(sums + r * panel_width + j);
      if (task.bias != nullptr) sum += part.load(task.bias + j);
      if (task.addend != nullptr) sum += part.load(task.addend + r * task.c_stride + j);
      part.store(task.relu ? relu(sum) : sum, task.c + r * task.c_stride + j);
    });
  }
}

/// Copies a block of a whose rows are not contiguous. Each tile becomes a column-major matrix of its own.
void pack_tiles(const Matrix<float> a, int64_t rows, int64_t depth, float* packed) {
  constexpr int columns_at_once = 8;  // their cache lines stay in L1, whatever the stride
  for (int64_t first = 0; first < depth; first += columns_at_once) {
    const int64_t count = std::min<int64_t>(columns_at_once, depth - first);
    for (int64_t row = 0, height = 0; row < rows; row += height) {
      height = tile_height(rows - row);
      const float* from = a.at(row, first);
      float* to = packed + row * depth + first * height;
      if (height == tile_rows && a.row_stride == 1 && count == columns_at_once) {
        unrolled<columns_at_once>(
            [&](int i) { std::memcpy(to + i * tile_rows, from + i * a.column_stride, tile_rows * sizeof(float)); });
        continue;
      }
      for (int64_t r = 0; r < height; ++r) {
        for (int64_t i = 0; i < count; ++i) to[i * height + r] = from[r * a.row_stride + i * a.column_stride];
      }
    }
  }
}

/// Copies up to strip_width columns of b into consecutive panels.
void pack_strip(const Matrix<float> b, int64_t depth, int64_t columns, float* panels) {
  if (columns == strip_width && b.column_stride == 1) {
    for (int64_t i = 0; i < depth; ++i) {
      unrolled<strip_width / lanes>([&](int v) HWY_ATTR {
        store(load(b.at(i, 0) + v * lanes),
              panels + (v / tile_vectors * depth + i) * panel_width + v % tile_vectors * lanes);
      });
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += panel_width) {
    pack_panel(b.from(0, j), depth, std::min(panel_width, columns - j), panels + j * depth);
  }
}

template <class B>
void widen_panel(const B* panel, int64_t depth, float* wide) {
  for (int64_t i = 0; i < depth * panel_width; i += lanes) store(load(panel + i), wide + i);
}

/// Points a task at a panel of 16-bit elements. Unless one wide tile reads it once, it is widened first.
void take_narrow_panel(TileTask& task, const Product<float>& p, int64_t start, bool is_wide) {
  const uint16_t* panel = reinterpret_cast<const uint16_t*>(p.b.data) + start;
  task.panel_stride = p.k * panel_width;
  task.upcoming = reinterpret_cast<const char*>(panel + task.panel_stride);
  task.packing = is_wide ? p.packing : Packing::whole;
  task.b = is_wide ? reinterpret_cast<const float*>(panel) : workspace().b;
  if (is_wide) return;
  if (p.packing == Packing::float16)
    return widen_panel(reinterpret_cast<const Float16*>(panel), task.depth, workspace().b);
  widen_panel(reinterpret_cast<const BFloat16*>(panel), task.depth, workspace().b);
}

/// Runs the tiles of a block of rows against one panel. `task` describes the first.
void run_panel(TileTask task, int64_t rows, int64_t columns, bool a_is_tiled, Activation late) {
  if (task.upcoming != nullptr) {
    task.upcoming_step = std::min(ceil_div(panel_width * sizeof(float), ceil_div(rows, tile_rows)), line_bytes);
  } else {
    task.upcoming = reinterpret_cast<const char*>(task.b);
  }
  for (int64_t row = 0, height = 0; row < rows; row += height) {
    height = tile_height(rows - row);
    if (a_is_tiled) task.a = {task.a.data, 1, height};
    if (columns % lanes == 0) {
      run_whole_tile(task, height, columns / lanes);
    } else {
      run_edge_tile(task, height, columns);
    }
    if (late != Activation::none) activate(late, task.c, height, columns, task.c_stride);
    task.upcoming += task.upcoming_step * task.depth;
    task.a.data += height * (a_is_tiled ? task.depth : task.a.row_stride);
    task.c += height * task.c_stride;
    if (task.addend != nullptr) task.addend += height * task.c_stride;
  }
}

/// Adds the terms `depth` of the sums to a block of c.
void multiply_block(const Product<float>& p, Range rows, Range columns, Range depth) {
  const bool first = depth.begin == 0;
  const Activation activation = depth.end == p.k ? p.activation : Activation::none;
  const Activation late = activation == Activation::relu ? Activation::none : activation;
  const float* addend = first && !p.accumulate ? p.residual : p.c;
  const bool pairs = p.bf16 && terms_per_word() == 2;
  const auto words = [pairs](int64_t terms) { return pairs ? ceil_div(terms, 2) : terms; };

  TileTask task{.a = p.a.from(rows.begin, depth.begin),
                .depth = words(depth.size()),
                .alpha = p.alpha,
                .c_stride = p.c_stride,
                .relu = activation == Activation::relu,
                .pairs = pairs};
  // A transposed a is worth copying for several panels, or for more if its lines are too few to leave the cache.
  const bool a_stays_cached = p.k <= strip_width && p.a.column_stride % (conflicting_stride / 4) != 0;
  const bool tile_a =
      !p.bf16 && p.a.column_stride > line_floats && columns.size() > (a_stays_cached ? strip_width : panel_width);
  if (p.bf16) {
    task.a = round_block(task.a, rows.size(), depth.size(), workspace().a);
  } else if (tile_a) {
    pack_tiles(task.a, rows.size(), task.depth, workspace().a);
    task.a.data = workspace().a;
  } else if (p.a.column_stride == 1 && p.a.row_stride % conflicting_stride == 0 && rows.size() > 8 * tile_rows &&
             columns.size() > strip_width) {
    for (int64_t r = 0; r < rows.size(); ++r) std::copy_n(task.a.at(r, 0), task.depth, workspace().a + r * task.depth);
    task.a = {workspace().a, task.depth};
  }
  // Packing b pays when several tiles read a panel whose rows are far apart.
  const bool b_in_place =
      !p.bf16 && p.b.column_stride == 1 && (rows.size() <= 2 * tile_rows || p.b.row_stride <= strip_width);
  const int64_t wide_width = wide_vectors(rows.size()) * lanes;
  const bool wide = rows.size() <= 2 && (p.b.packed || b_in_place);

  for (int64_t column = columns.begin, width = 0; column < columns.end; column += width) {
    const int64_t remaining = columns.end - column;
    width = wide && remaining >= wide_width ? wide_width : std::min(panel_width, remaining);
    task.b_stride = panel_width;
    if (p.packing != Packing::whole) {
      take_narrow_panel(task, p, column * p.k + depth.begin * panel_width, width > panel_width);
    } else if (p.b.packed) {
      task.b = p.b.data + column * p.k + words(depth.begin) * panel_width;
      task.panel_stride = p.k * panel_width;
      const float* next_block =
          depth.end < p.k ? p.b.data + columns.begin * p.k + words(depth.end) * panel_width : nullptr;
      task.upcoming = reinterpret_cast<const char*>(width < remaining ? task.b + task.panel_stride : next_block);
    } else if (p.bf16) {
      round_panel(p.b.from(depth.begin, column), depth.size(), width, workspace().b);
      task.b = workspace().b;
    } else if (b_in_place && width % lanes == 0) {
      task.b = p.b.at(depth.begin, column);
      task.b_stride = p.b.row_stride;
      task.panel_stride = panel_width;
    } else {
      // A transposed b is read along its columns, and gains nothing from strips.
      const int64_t strip = b_in_place || p.b.column_stride != 1 ? panel_width : strip_width;
      const int64_t offset = (column - columns.begin) % strip;
      if (offset == 0) pack_strip(p.b.from(depth.begin, column), task.depth, std::min(strip, remaining), workspace().b);
      task.b = workspace().b + offset * task.depth;
    }
    const int64_t corner = rows.begin * p.c_stride + column;
    task.c = p.c + corner;
    task.addend = addend != nullptr ? addend + corner : nullptr;
    task.bias = first && p.bias != nullptr ? p.bias + column : nullptr;
    run_panel(task, rows.size(), width, tile_a, late);
  }
}

/// For a narrow product whose operands are both contiguous along k.
void multiply_by_dots(const Product<float>& p, Range rows, Range columns) {
  constexpr int group = 8;  // of lines of the longer side, which share the loads of one line of the shorter
  const bool few_rows = p.m <= p.n;
  const Range many = few_rows ? columns : rows;
  const Range few = few_rows ? rows : columns;
  const Matrix<float> many_lines = few_rows ? p.b.transposed() : p.a;
  const Matrix<float> few_lines = few_rows ? p.a : p.b.transposed();
  const float* addend = p.accumulate ? p.c : p.residual;
  for (int64_t first = many.begin; first < many.end; first += group) {
    const float* lines[group];
    unrolled<group>([&](int g) { lines[g] = many_lines.at(std::min(first + g, many.end - 1), 0); });
    for (int64_t other = few.begin; other < few.end; ++other) {
      Tile<1, group> tile;
      for_vectors(p.k, [&](int64_t i, auto part) HWY_ATTR {
        const Vec shared = part.load(few_lines.at(other, 0) + i);
        tile.for_each([&](int, int g, Vec& sum) HWY_ATTR { sum = hn::MulAdd(shared, part.load(lines[g] + i), sum); });
      });
      float dots[group];
      tile.for_each([&](int, int g, Vec& sum) HWY_ATTR { dots[g] = p.alpha * sum_of(sum); });
      for (int64_t line = first; line < std::min(first + group, many.end); ++line) {
        const int64_t column = few_rows ? line : other;
        const int64_t at = (few_rows ? other : line) * p.c_stride + column;
        p.c[at] = dots[line - first] + (p.bias != nullptr ? p.bias[column] : 0) + (addend != nullptr ? addend[at] : 0);
      }
    }
  }
  activate(p.activation, p.c + rows.begin * p.c_stride + columns.begin, rows.size(), columns.size(), p.c_stride);
}

/// Cuts the product into equal blocks of at most `max_terms` terms and `max_rows` rows.
void multiply_blocks(const Product<float>& p, Range rows, Range columns, int64_t max_terms, int64_t max_rows) {
  const int64_t depth = round_up(ceil_div(p.k, ceil_div(p.k, max_terms)), line_floats);
  const int64_t cached_rows = block_size().floats / std::min(depth, block_size().depth);
  const int64_t max_height = std::min(max_rows, cached_rows / tile_rows * tile_rows);
  const int64_t height = round_up(ceil_div(rows.size(), ceil_div(rows.size(), max_height)), tile_rows);
  for (int64_t row = rows.begin; row < rows.end; row += height) {
    for (int64_t term = 0; term < p.k; term += depth) {
      multiply_block(p, {row, std::min(row + height, rows.end)}, columns, {term, std::min(term + depth, p.k)});
    }
  }
}

void multiply_part(const Product<float>& p, Range rows, Range columns) {
  const BlockSize& block = block_size();
  if (p.bf16) return multiply_blocks(p, rows, columns, block.depth * terms_per_word(), block.rows);
  if (p.a.column_stride == 1 && p.b.row_stride == 1 && std::min(p.m, p.n) <= max_dot_side && p.k >= 2 * lanes) {
    return multiply_by_dots(p, rows, columns);
  }
  const bool streams_b = p.m <= 2 && p.b.column_stride == 1 && p.b.row_stride > 4 * strip_width;
  const int64_t limit = streams_b ? streamed_depth : block.depth;
  if (p.k <= limit && rows.size() * p.k <= block.floats) return multiply_block(p, rows, columns, {0, p.k});
  multiply_blocks(p, rows, columns, limit, rows.size());
}

}  // namespace

void activate(Activation activation, float* data, int64_t rows, int64_t columns, int64_t stride) {
  const auto apply = [&](const auto& f) HWY_ATTR {
    for (int64_t r = 0; r < rows; ++r) map_vectors(columns, data + r * stride, f, data + r * stride);
  };
  switch (activation) {
    case Activation::none: return;
    case Activation::relu: return apply([](Vec x) HWY_ATTR { return relu(x); });
    case Activation::gelu: return apply([](Vec x) HWY_ATTR { return gelu(x); });
    case Activation::gelu_tanh: return apply([](Vec x) HWY_ATTR { return gelu_tanh(x); });
    case Activation::sigmoid: return apply([](Vec x) HWY_ATTR { return sigmoid(x); });
    case Activation::tanh: return apply([](Vec x) HWY_ATTR { return tanh(x); });
    case Activation::swish: return apply([](Vec x) HWY_ATTR { return swish(x); });
  }
}

void pack_panel(const Matrix<float>& b, int64_t depth, int64_t columns, float* panel) {
  const Matrix<float> from = b;  // a copy, which the stores cannot alias
  if (from.column_stride == 1) {
    for (int64_t i = 0; i < depth; ++i, panel += panel_width) {
      const float* row = from.at(i, 0);
      if (columns == panel_width) {
        unrolled<tile_vectors>([&](int v) HWY_ATTR { store(load(row + v * lanes), panel + v * lanes); });
      } else {
        for_vectors(columns, [&](int64_t j, auto part) HWY_ATTR { store(part.load(row + j), panel + j); });
      }
    }
    return;
  }
  const int64_t transposable = from.row_stride == 1 ? depth / lanes * lanes : 0;
  for (int64_t j = 0; j < columns; j += lanes) {
    const int64_t count = std::min(lanes, columns - j);
    for (int64_t i = 0; i < transposable; i += lanes) {
      const float* corner = from.data + i + j * from.column_stride;
      Vec square[lanes];
      unrolled<lanes>([&](int l) HWY_ATTR { square[l] = l < count ? load(corner + l * from.column_stride) : zeros(); });
      transpose_square(square);
      unrolled<lanes>([&](int l) HWY_ATTR { store(square[l], panel + (i + l) * panel_width + j); });
    }
    for (int64_t i = transposable; i < depth; ++i) {
      store(zeros(), panel + i * panel_width + j);
      for (int64_t l = 0; l < count; ++l) panel[i * panel_width + j + l] = *from.at(i, j + l);
    }
  }
}

constexpr ProductKernels kernels{panel_width, multiply_part, pack_panel, round_panel};

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

const ProductKernels& product_kernels() { return *TENON_DISPATCH(kernels); }

}  // namespace tenon
#endif
