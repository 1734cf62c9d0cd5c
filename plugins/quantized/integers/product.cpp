// The kernels multiply unsigned bytes of a by signed ones of b. The zero points come in at the end:
//
//   sum (a - za)(b - zb) = sum a b - zb sum a - za sum (b - zb)
#include "plugins/quantized/integers/product.hpp"

#include <algorithm>

#define HWY_TARGET_INCLUDE "plugins/quantized/integers/product.cpp"
#include "plugins/quantized/codes-inl.hpp"

#ifndef TENON_BYTE_PRODUCT_STAGING
#define TENON_BYTE_PRODUCT_STAGING
namespace tenon {
namespace {

/// Each height of tile divides this.
constexpr int64_t row_granule = 12;
constexpr int64_t most_staged_rows = 16 * row_granule;
constexpr int64_t max_tile_rows = 6;

/// The rows of a that are staged at once: few enough to stay in L2 beside a panel, and enough to pay for reading b.
int64_t staged_rows(const ByteShape& shape) {
  constexpr int64_t staged_bytes = 1 << 18;
  return std::clamp(staged_bytes / (shape.k() + 1) / row_granule * row_granule, 5 * row_granule, most_staged_rows);
}

int64_t staged_stride(const ByteShape& shape) { return round_up(shape.k(), 64); }

}  // namespace
}  // namespace tenon
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

static_assert(tile_rows <= max_tile_rows);
/// Without VNNI, the sums need helpers in registers.
constexpr int helped_tile_rows = tile_rows - 2;

/// Where a tile's operands are.
struct TileOperands {
  const uint8_t* a;
  int64_t a_stride;
  const int32_t* panel;
  const PanelLayout& layout;
  int64_t words;
  int64_t depth;  ///< the terms of each sum
  /// A line for each row of words is fetched from here on, for a later tile.
  const int32_t* ahead;
};

template <int Rows, int Vectors>
HWY_INLINE void store_sums(const IntVec (&sums)[Rows * Vectors], int32_t* tile) {
  unrolled<Rows * Vectors>(
      [&](int j) HWY_ATTR { hn::Store(sums[j], di, tile + j / Vectors * panel_width + j % Vectors * lanes); });
}

#if TENON_NEON
// sum a b = 128 sum b + sum (a - 128) b, and the panel has zb and sum (b - zb).
HWY_INLINE IntVec first_sums(const TileOperands& at, int64_t column) {
  const IntVec shifts = hn::LoadU(di, at.panel + column) * splat_int(static_cast<int32_t>(at.depth));
  return hn::ShiftLeft<7>(hn::LoadU(di, at.panel + at.layout.sums + column) + shifts);
}
HWY_INLINE IntVec add_vnni_words(IntVec sum, IntVec a, IntVec b) { return add_signed_words<true>(sum, lowered(a), b); }
#else
HWY_INLINE IntVec first_sums(const TileOperands& /*at*/, int64_t /*column*/) { return hn::Zero(di); }
HWY_INLINE IntVec add_vnni_words(IntVec sum, IntVec a, IntVec b) { return add_words<true>(sum, a, b); }
#endif

template <int Rows, int Vectors>
void vnni_tile(const TileOperands& at, int32_t* tile) {
  IntVec sums[Rows * Vectors];
  unrolled<Rows * Vectors>([&](int j) HWY_ATTR { sums[j] = first_sums(at, j % Vectors * lanes); });
  const uint8_t* a = at.a;
  const int64_t stride = at.a_stride;
  const int32_t* ahead = at.ahead;
  const int32_t* b = at.panel + at.layout.rows;
  for (const int32_t* end = b + at.words * panel_width; b < end; b += panel_width, a += 4, ahead += 16) {
    __builtin_prefetch(ahead, 0, 2);
    IntVec right[Vectors];
    unrolled<Vectors>([&](int v) HWY_ATTR { right[v] = hn::LoadU(di, b + v * lanes); });
    unrolled<Rows>([&](int r) HWY_ATTR {
      const IntVec left = splat_word(a + r * stride);
      unrolled<Vectors>(
          [&](int v) HWY_ATTR { sums[r * Vectors + v] = add_vnni_words(sums[r * Vectors + v], left, right[v]); });
    });
  }
  store_sums<Rows, Vectors>(sums, tile);
}

/// For the sorted rows that weights.hpp describes.
template <int Rows, int Vectors>
void helped_tile(const TileOperands& at, int32_t* tile) {
  const int32_t* rows = at.panel + at.layout.rows;
  const int32_t* positions = at.panel + at.layout.positions;
  const int64_t stride = at.a_stride;
  const auto words = static_cast<uint64_t>(at.words);
  // The bounds keep a panel that pack_bytes() did not write from leading outside the operands.
  const uint64_t safe = std::min<uint64_t>(at.panel[at.layout.ends + 1], words);
  const uint64_t small = std::min<uint64_t>(at.panel[at.layout.ends], safe) / 2 * 2;
  IntVec sums[Rows * Vectors];
  unrolled<Rows * Vectors>([&](int j) HWY_ATTR { sums[j] = hn::Zero(di); });
  for (uint64_t i = 0; i < small; i += 2) {
    const uint8_t* column = at.a + 4 * std::min<uint64_t>(positions[i], words - 2);
    IntVec right[2 * Vectors];
    unrolled<2 * Vectors>([&](int v) HWY_ATTR {
      right[v] = hn::LoadU(di, rows + (i + v / Vectors) * panel_width + v % Vectors * lanes);
    });
    unrolled<Rows * Vectors>([&](int j) HWY_ATTR {
      const uint8_t* left = column + j / Vectors * stride;
      const int v = j % Vectors;
      sums[j] = add_small_words<false>(sums[j], splat_word(left), right[v], splat_word(left + 4), right[Vectors + v]);
    });
  }
  for (const uint32_t mask : {0xFFFFFFFFU, 0x00FF00FFU, 0xFF00FF00U}) {
    const bool whole = mask == 0xFFFFFFFFU;
    for (uint64_t i = whole ? small : safe; i < (whole ? safe : words); ++i) {
      const uint8_t* column = at.a + 4 * std::min<uint64_t>(positions[i], words - 1);
      IntVec right[Vectors];
      unrolled<Vectors>([&](int v) HWY_ATTR {
        right[v] = hn::And(hn::LoadU(di, rows + i * panel_width + v * lanes), splat_int(static_cast<int32_t>(mask)));
      });
      unrolled<Rows * Vectors>([&](int j) HWY_ATTR {
        sums[j] = add_words<false>(sums[j], splat_word(column + j / Vectors * stride), right[j % Vectors]);
      });
    }
  }
  store_sums<Rows, Vectors>(sums, tile);
}

/// The kernels for each height and width of tile.
struct TileKernels {
  using Kernel = void (*)(const TileOperands&, int32_t*);

  TileKernels() {
    [&]<int... Index>(std::integer_sequence<int, Index...>) {
      ((kernels[Index] = helped_tile<Index / tile_vectors + 1, Index % tile_vectors + 1>), ...);
    }
    (std::make_integer_sequence<int, helped_tile_rows * tile_vectors>());
    if constexpr (may_have_vnni) {
      if (!has_vnni()) return;
      rows = tile_rows;
      [&]<int... Index>(std::integer_sequence<int, Index...>) {
        ((kernels[Index] = vnni_tile<Index / tile_vectors + 1, Index % tile_vectors + 1>), ...);
      }
      (std::make_integer_sequence<int, tile_rows * tile_vectors>());
    }
  }

  Kernel of(int64_t height, int64_t columns) const {
    return kernels[(height - 1) * tile_vectors + (columns - 1) / lanes];
  }

  int64_t rows = helped_tile_rows;
  Kernel kernels[tile_rows * tile_vectors] = {};
};

/// Writes tiles of sums into the columns of c that one panel gives.
class TileWriter {
 public:
  HWY_INLINE TileWriter(const ByteProduct& p, const int32_t* panel, const PanelLayout& layout, Span columns)
      : p_(p), zero_points_(panel), columns_(columns) {
    const IntVec a_zero_point = splat_int(-p.a_zero_point - p.a.shift());
    const Vec inverse = splat(p.quantization ? 1 / p.quantization->scale : 1);
    for_vectors(columns.size(), [&](int64_t j, auto part) HWY_ATTR {
      hn::Store(hn::LoadU(di, panel + layout.sums + j) * a_zero_point, di, corrections_ + j);
      if (p.scale == nullptr) return;
      store((p.scale_per_column ? part.load(p.scale + columns.begin + j) : splat(*p.scale)) * inverse, scales_ + j);
      store(p.bias != nullptr ? part.load(p.bias + columns.begin + j) * inverse : zeros(), biases_ + j);
    });
  }

  /// `row_sums` are those of a, and null if b has no zero points.
  HWY_INLINE void write(int32_t* tile, int64_t row, int64_t height, const int32_t* row_sums) const {
    for (int64_t r = 0; row_sums != nullptr && r < height; ++r) {
      for (int64_t j = 0; j < columns_.size(); j += lanes) {
        int32_t* sums = tile + r * panel_width + j;
        hn::Store(hn::Load(di, sums) - hn::LoadU(di, zero_points_ + j) * splat_int(row_sums[r]), di, sums);
      }
    }
    const int64_t stride = p_.shape.columns();
    const int64_t first = row * stride + columns_.begin;
    if (p_.quantization) {
      const CodeRange to_codes(*p_.quantization);
      uint8_t* c = static_cast<uint8_t*>(p_.c) + first;
      for_scaled(tile, height, [=](Vec y, int64_t at, auto part) HWY_ATTR { store_bytes(to_codes(y), c + at, part); });
      return;
    }
    float* c = static_cast<float*>(p_.c) + first;
    if (p_.scale == nullptr) {
      for_vectors(columns_.size(), [&](int64_t j, auto part) HWY_ATTR {
        for (int64_t r = 0; r < height; ++r) {
          const IntVec exact = hn::Load(di, tile + r * panel_width + j) + hn::Load(di, corrections_ + j);
          part.store(hn::BitCast(df, exact), c + r * stride + j);
        }
      });
    } else if (p_.residual == nullptr) {
      for_scaled(tile, height, [=](Vec y, int64_t at, auto part) HWY_ATTR { part.store(y, c + at); });
    } else {
      const float* residual = p_.residual + first;
      for_scaled(tile, height,
                 [=](Vec y, int64_t at, auto part) HWY_ATTR { part.store(y + part.load(residual + at), c + at); });
    }
    activate(p_.activation, c, height, columns_.size(), stride);
  }

 private:
  /// Calls f(scale sum + bias, its offset from the tile's first element of c, part).
  template <class F>
  HWY_INLINE void for_scaled(const int32_t* tile, int64_t height, const F& f) const {
    const int64_t stride = p_.shape.columns();
    for_vectors(columns_.size(), [&](int64_t j, auto part) HWY_ATTR {
      const IntVec correction = hn::Load(di, corrections_ + j);
      const Vec scale = load(scales_ + j);
      const Vec bias = load(biases_ + j);
      const auto finish = [&](int64_t r) HWY_ATTR {
        f(hn::MulAdd(to_floats(hn::Load(di, tile + r * panel_width + j) + correction), scale, bias), r * stride + j,
          part);
      };
      if (height == tile_rows) return unrolled<tile_rows>(finish);
      for (int64_t r = 0; r < height; ++r) finish(r);
    });
  }

  HWY_ALIGN int32_t corrections_[panel_width];
  HWY_ALIGN float scales_[panel_width];
  HWY_ALIGN float biases_[panel_width];
  const ByteProduct& p_;
  const int32_t* zero_points_;
  Span columns_;
};

/// Most runs are too short for a call to pay.
HWY_INLINE void copy_run(const uint8_t* from, int64_t count, uint8_t* to) {
#if HWY_TARGET == HWY_AVX3
  for (; count > 64; count -= 64, from += 64, to += 64) _mm512_storeu_si512(to, _mm512_loadu_si512(from));
  const __mmask64 mask = _bzhi_u64(~uint64_t{0}, count);
  _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
#else
  std::copy_n(from, count, to);
#endif
}

/// Copies one group's channels of the windows of these output pixels.
void stage_windows(const ByteProduct& p, Span pixels, int64_t group, uint8_t* staged) {
  const Window& window = *p.window;
  const WindowAxis axis = window.columns();
  const int64_t channels = p.shape.channels;
  const int64_t pixel_size = channels * p.shape.groups;
  const int64_t stride = staged_stride(p.shape);
  const int64_t row_taps = window.row_taps();
  const bool has_runs = axis.dilation == 1 && p.shape.groups == 1;
  const uint8_t* image = p.a.data + group * channels;
  window.for_lines(pixels.begin, pixels.end, [&](const Window::Line line) HWY_ATTR {
    const bool lacks_rows =
        std::any_of(line.sources, line.sources + row_taps, [](int64_t source) { return source < 0; });
    for (int64_t column = line.columns.begin; column < line.columns.end; ++column, staged += stride) {
      const Span inside = axis.taps_inside(column);
      if (lacks_rows || inside.size() < axis.size) std::memset(staged, p.a_zero_point, stride);
      for (int64_t row = 0; row < row_taps && inside.size() > 0; ++row) {
        if (line.sources[row] < 0) continue;
        const uint8_t* from =
            image + (line.image_start + line.sources[row] + axis.source(column, inside.begin)) * pixel_size;
        uint8_t* to = staged + (row * axis.size + inside.begin) * channels;
        if (has_runs) {
          copy_run(from, inside.size() * channels, to);
          continue;
        }
        for (int64_t tap = 0; tap < inside.size(); ++tap)
          copy_run(from + tap * axis.dilation * pixel_size, channels, to + tap * channels);
      }
    }
  });
}

/// Some rows of one group of a, as unsigned bytes that can be read in whole words.
Matrix<uint8_t> stage_rows(const ByteProduct& p, Span rows, int64_t group, uint8_t* staged) {
  const int64_t k = p.shape.k();
  const int64_t stride = staged_stride(p.shape);
  const int64_t a_stride = k * p.shape.groups;
  if (p.window != nullptr) {
    stage_windows(p, rows, group, staged);
  } else {
    const uint8_t* first = p.a.data + rows.begin * a_stride + group * k;
    if (!p.a.is_signed && k % 4 == 0) return {first, a_stride};
    for (int64_t r = 0; r < rows.size(); ++r) copy_run(first + r * a_stride, k, staged + r * stride);
  }
  // What follows a row in its last word meets weights of 0.
  const int64_t count = p.a.is_signed ? rows.size() * stride : 0;
  for (int64_t i = 0; i < count; ++i) staged[i] ^= 0x80;
  return {staged, stride};
}

int32_t sum_of_bytes(const uint8_t* row, int64_t count) {
  IntVec sums = hn::Zero(di);
  int64_t i = 0;
  for (; i + 4 * lanes <= count; i += 4 * lanes) {
    HWY_ALIGN int32_t words[lanes];
    std::memcpy(words, row + i, sizeof words);
    sums = add_words<false>(sums, hn::Load(di, words), splat_int(0x01010101));
  }
  auto sum = static_cast<uint32_t>(hn::GetLane(hn::SumOfLanes(di, sums)));
  for (; i < count; ++i) sum += row[i];
  return static_cast<int32_t>(sum);
}

/// Multiplies numbers of 16 bits, where those of x are not negative.
HWY_INLINE IntVec multiply_halves(IntVec x, IntVec weights) {
#if HWY_TARGET == HWY_AVX3
  return IntVec{_mm512_madd_epi16(x.raw, weights.raw)};
#elif HWY_TARGET == HWY_AVX2
  return IntVec{_mm256_madd_epi16(x.raw, weights.raw)};
#else
  return x * hn::ShiftRight<16>(hn::ShiftLeft<16>(weights));
#endif
}

/// For each tap, a row of most_staged_rows: the input pixel that it reads for each of these output pixels, and then
/// padding up to a whole tile.
void list_sources(const ByteProduct& p, Span pixels, const uint8_t* padding, const uint8_t** sources) {
  const WindowAxis axis = p.window->columns();
  const int64_t channels = p.shape.groups;
  for (int64_t tap = 0; tap < p.shape.taps; ++tap)
    std::fill_n(sources + tap * most_staged_rows, round_up(pixels.size(), tile_rows), padding);
  p.window->for_lines(pixels.begin, pixels.end, [&](const Window::Line line) HWY_ATTR {
    for (int64_t tap = 0; tap < axis.size; ++tap) {
      Span inside = line.columns;
      while (inside.size() > 0 && axis.source(inside.begin, tap) < 0) ++inside.begin;
      while (inside.size() > 0 && axis.source(inside.end - 1, tap) >= axis.input) --inside.end;
      for (int64_t row = 0; row < p.window->row_taps() && inside.size() > 0; ++row) {
        if (line.sources[row] < 0) continue;
        const uint8_t* first =
            p.a.data + (line.image_start + line.sources[row] + axis.source(inside.begin, tap)) * channels;
        const uint8_t** to =
            sources + (row * axis.size + tap) * most_staged_rows + (line.first_pixel + inside.begin - pixels.begin);
        for (int64_t i = 0; i < inside.size(); ++i) to[i] = first + i * axis.stride * channels;
      }
    }
  });
}

template <bool Signed>
void depthwise_tile(const uint8_t* const* sources, int64_t taps, const int32_t* weights, Span columns, int32_t* tile) {
  for_vectors(columns.size(), [&](int64_t j, auto part) HWY_ATTR {
    IntVec sums[tile_rows];
    unrolled<tile_rows>([&](int r) HWY_ATTR { sums[r] = hn::Zero(di); });
    for (int64_t tap = 0; tap < taps; ++tap) {
      const IntVec weight = hn::LoadU(di, weights + tap * panel_width + j);
      unrolled<tile_rows>([&](int r) HWY_ATTR {
        const IntVec x = load_bytes(sources[tap * most_staged_rows + r] + columns.begin + j, part);
        sums[r] += multiply_halves(Signed ? hn::Xor(x, splat_int(0x80)) : x, weight);
      });
    }
    unrolled<tile_rows>([&](int r) HWY_ATTR { hn::Store(sums[r], di, tile + r * panel_width + j); });
  });
}

}  // namespace

void multiply_dense(const ByteProduct& product, const Share& share, uint8_t* staged) {
  static const TileKernels tiles;
  const ByteProduct p = product;  // a copy, which the stores cannot alias
  const PanelLayout layout(p.shape, panel_width);
  const int64_t words = p.shape.words();
  const bool has_zero_points = p.packed_b[share.panels.begin * layout.size + layout.has_zero_points] != 0;
  const int64_t blocks = ceil_div(share.rows.size(), staged_rows(p.shape));
  const int64_t block_rows = round_up(ceil_div(share.rows.size(), blocks), tiles.rows);
  int32_t row_sums[most_staged_rows];
  for (int64_t first = share.rows.begin; first < share.rows.end; first += block_rows) {
    const Span rows{first, std::min(first + block_rows, share.rows.end)};
    Matrix<uint8_t> a;
    for (int64_t index = share.panels.begin; index < share.panels.end; ++index) {
      const Span columns = panel_columns(p.shape, index, panel_width);
      if (index == share.panels.begin || columns.begin % p.shape.n == 0) {
        a = stage_rows(p, rows, columns.begin / p.shape.n, staged);
        for (int64_t r = 0; has_zero_points && r < rows.size(); ++r)
          row_sums[r] = sum_of_bytes(a.at(r, 0), p.shape.k());
      }
      const int32_t* panel = p.packed_b + index * layout.size;
      const TileWriter writer(p, panel, layout, columns);
      // The tiles are of even height, since a low one cannot keep the multipliers busy.
      const int64_t count = ceil_div(rows.size(), tiles.rows);
      for (int64_t i = 0, top = 0; i < count; ++i) {
        const int64_t height = rows.size() / count + (i < rows.size() % count ? 1 : 0);
        const int64_t fetched = std::min(i * words * 16, layout.size - words * 16);
        HWY_ALIGN int32_t tile[tile_rows * panel_width];
        tiles.of(height, columns.size())(
            {a.at(top, 0), a.row_stride, panel, layout, words, p.shape.k(), panel + layout.size + fetched}, tile);
        writer.write(tile, first + top, height, has_zero_points ? row_sums + top : nullptr);
        top += height;
      }
    }
  }
}

void multiply_depthwise(const ByteProduct& product, const Share& share, uint8_t* scratch) {
  const ByteProduct p = product;  // a copy, which the stores cannot alias
  const PanelLayout layout(p.shape, panel_width);
  const int64_t taps = p.shape.taps;
  const int64_t channels = p.shape.groups;
  auto* sources = reinterpret_cast<const uint8_t**>(scratch);
  auto* padding = reinterpret_cast<uint8_t*>(sources + most_staged_rows * taps);
  std::memset(padding, p.a_zero_point, channels);
  const auto run_tile = p.a.is_signed ? depthwise_tile<true> : depthwise_tile<false>;
  for (int64_t first = share.rows.begin; first < share.rows.end; first += most_staged_rows) {
    const int64_t count = std::min(most_staged_rows, share.rows.end - first);
    list_sources(p, {first, first + count}, padding, sources);
    for (int64_t index = share.panels.begin; index < share.panels.end; ++index) {
      const Span columns = panel_columns(p.shape, index, panel_width);
      const int32_t* panel = p.packed_b + index * layout.size;
      const TileWriter writer(p, panel, layout, columns);
      for (int64_t top = 0; top < count; top += tile_rows) {
        HWY_ALIGN int32_t tile[tile_rows * panel_width];
        run_tile(sources + top, taps, panel + layout.rows, columns, tile);
        writer.write(tile, first + top, std::min<int64_t>(tile_rows, count - top), nullptr);
      }
    }
  }
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

int64_t scratch_size(const ByteShape& shape, int64_t m) {
  const Dim bytes = shape.is_depthwise() ? Dim(shape.taps) * most_staged_rows * sizeof(void*) + shape.groups
                                         : Dim(std::min(m, staged_rows(shape))) * staged_stride(shape);
  return round_up(bytes.raw(), 64);
}

void multiply(const ByteProduct& p, uint8_t* scratch) {
  // With this many rows for each thread, it is cheaper for all to read b than for all to read a.
  constexpr int64_t min_thread_rows = 48;
  // Reading a weight takes as long as this many multiplications, and so does a multiplication without neighbours.
  constexpr int64_t single_cost = 8;
  const bool is_depthwise = p.shape.is_depthwise();
  const int64_t work = (is_depthwise ? p.m * single_cost : p.m + single_cost) * p.shape.k() * p.shape.columns();
  const auto kernel = is_depthwise ? TENON_DISPATCH(multiply_depthwise) : TENON_DISPATCH(multiply_dense);
  share_out(p.m, panel_count(p.shape), is_depthwise ? 1 : min_thread_rows, work,
            [&](const Share& share, int thread) { kernel(p, share, scratch + thread * scratch_size(p.shape, p.m)); });
}

}  // namespace tenon
#endif
