// Three ways to multiply, which all read the one layout of weights.hpp:
//
//   decoding    few rows, bound by memory: the codes become floats in registers
//   expanding   many rows, or the transpose: a piece of the weights becomes floats in the cache, for the float product
//   rounding    a is rounded to bytes, and each block is summed in integers
#include "plugins/quantized/blocks/product.hpp"

#include <algorithm>
#include <limits>

#include "tenon/sdk/half.hpp"

#define HWY_TARGET_INCLUDE "plugins/quantized/blocks/product.cpp"
#include "plugins/quantized/codes-inl.hpp"

#ifndef TENON_BLOCK_PRODUCT_METHODS
#define TENON_BLOCK_PRODUCT_METHODS
namespace tenon {
namespace {

/// Up to here, decoding the weights for each tile of rows costs less than storing them and reading them back.
int64_t max_decoding_rows() { return simd_target() == SimdTarget::avx512 ? 12 : 3; }
/// The piece that is expanded at once, which stays in L2 beside the rows of a.
constexpr int64_t piece_depth = 384;
constexpr int64_t piece_columns = 256;
/// The rows of a that are rounded at once.
constexpr int64_t rounded_rows = 96;
/// A block's integer sum must not overflow.
constexpr int64_t max_rounded_block = 1 << 15;

/// The words that follow the bytes of a rounded block of a.
enum RoundedWord { rounded_scale, rounded_start, rounded_sum, rounded_words };

enum class Method { decoding, expanding, rounding };

Method method_of(const BlockProduct& p) {
  if (p.adjoint || p.format.k == 0) return Method::expanding;
  if (p.int8_activations && !p.format.levels && p.format.block_size <= max_rounded_block) return Method::rounding;
  return p.m <= max_decoding_rows() ? Method::decoding : Method::expanding;
}

/// The words of a staged row of a. For decoding, each block is its floats and then their sum.
int64_t staged_size(const BlockFormat& format, Method method) {
  return format.blocks() * (method == Method::rounding ? format.block_size / 4 + rounded_words : format.block_size + 1);
}

}  // namespace
}  // namespace tenon
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

constexpr int strip_vectors = 2;
constexpr int64_t strip_width = strip_vectors * lanes;
/// As many as the registers hold, with a block's sums beside the totals.
constexpr int decoding_tile_rows = HWY_TARGET == HWY_AVX3 || TENON_NEON ? 4 : 2;
constexpr int rounding_tile_rows = HWY_TARGET == HWY_AVX3 || TENON_NEON ? 6 : 3;
/// How far ahead of the kernels the weights are fetched, in words.
constexpr int64_t weights_ahead = 512;

HWY_INLINE Vec load_floats(const int32_t* from) { return hn::BitCast(df, hn::LoadU(di, from)); }

HWY_INLINE IntVec load_codes(const int32_t* from, int vector) {
  if (vector * lanes % 16 == 0) __builtin_prefetch(from + vector * lanes + weights_ahead);
  return hn::LoadU(di, from + vector * lanes);
}

/// Where code i of a word starts.
constexpr int code_position(int i) { return i % 4 * 8 + i / 4 * 4; }

// Each of these gives the level of code i of its words.

template <int Bits>
struct EvenLevels {
  static constexpr int per_word = 32 / Bits;

  HWY_INLINE explicit EvenLevels(const BlockFormat& format) : zero_point(splat_int(format.zero_point)) {}

  HWY_INLINE Vec operator()(IntVec words, int i) const {
    return hn::ConvertTo(df,
                         hn::And(hn::ShiftRightSame(words, code_position(i)), splat_int((1 << Bits) - 1)) - zero_point);
  }

  IntVec zero_point;
};

struct ListedLevels {
  static constexpr int per_word = 8;

  HWY_INLINE explicit ListedLevels(const BlockFormat& format) {
    for (int code = 0; code < 16; ++code)
      table[code] = format.levels ? (*format.levels)[code] : static_cast<float>(code - format.zero_point);
  }

  // A permutation ignores the bits above its index.
  HWY_INLINE Vec operator()(IntVec words, int i) const {
    const IntVec codes = i == 0 ? words : hn::ShiftRightSame(words, code_position(i));
#if HWY_TARGET == HWY_AVX3
    return Vec{_mm512_maskz_permutexvar_ps(0xFFFF, codes.raw, load(table).raw)};
#elif HWY_TARGET == HWY_AVX2
    const __m256 low = _mm256_permutevar8x32_ps(load(table).raw, codes.raw);
    const __m256 high = _mm256_permutevar8x32_ps(load(table + 8).raw, codes.raw);
    return Vec{_mm256_blendv_ps(low, high, hn::BitCast(df, hn::ShiftLeft<28>(codes)).raw)};
#else
    return hn::GatherIndex(df, table, hn::And(codes, splat_int(15)));
#endif
  }

  float table[16];
};

/// Calls f with the fastest levels that serve the format.
template <class F>
HWY_INLINE void with_levels(const BlockFormat& format, const F& f) {
  if (format.bits == 8) return f(EvenLevels<8>(format));
  if constexpr (HWY_TARGET != HWY_AVX3) {
    if (!format.levels) return f(EvenLevels<4>(format));
  }
  f(ListedLevels(format));
}

const int32_t* strip_at(const BlockProduct& p, int64_t column) {
  return p.packed + column * p.format.blocks() * p.format.block_rows();
}

/// Some rows of c over one strip, and the staged rows of a that give them.
struct StripTile {
  const float* a;
  int64_t a_stride;
  int64_t row;
  int64_t column;
};

template <int Rows>
HWY_INLINE void store_tile(const BlockProduct& p, const StripTile& at, Tile<Rows, strip_vectors>& totals) {
  HWY_ALIGN float tile[Rows * strip_width];
  totals.for_each([&](int r, int v, Vec total) HWY_ATTR { store(total, tile + r * strip_width + v * lanes); });
  const int64_t columns = std::min(strip_width, p.format.n - at.column);
  const int64_t first = at.row * p.format.n + at.column;
  for_vectors(columns, [&](int64_t j, auto part) HWY_ATTR {
    const Vec bias = p.bias != nullptr ? part.load(p.bias + at.column + j) : zeros();
    for (int r = 0; r < Rows; ++r) {
      Vec y = load(tile + r * strip_width + j) + bias;
      if (p.residual != nullptr) y += part.load(p.residual + first + r * p.format.n + j);
      part.store(y, p.c + first + r * p.format.n + j);
    }
  });
  activate(p.activation, p.c + first, Rows, columns, p.format.n);
}

/// Adds a block's offsets, times the sums of its rows of a.
template <int Rows>
HWY_INLINE void add_offsets(const int32_t* offsets, const float* sums, int64_t stride,
                            Tile<Rows, strip_vectors>& totals) {
  totals.for_each([&](int r, int v, Vec& total) HWY_ATTR {
    total = hn::MulAdd(load_floats(offsets + v * lanes), splat(sums[r * stride]), total);
  });
}

/// Calls run(tile, rows as a constant) on tiles of up to MaxRows that cover these rows and strips.
template <int MaxRows, class F>
HWY_INLINE void for_tiles(const float* staged, int64_t stride, const Share& share, const F& run) {
  for (int64_t strip = share.panels.begin; strip < share.panels.end; ++strip) {
    for (int64_t row = share.rows.begin; row < share.rows.end; row += MaxRows) {
      const StripTile at{staged + (row - share.rows.begin) * stride, stride, row, strip * strip_width};
      const int64_t height = std::min<int64_t>(MaxRows, share.rows.end - row);
      [&]<int... Index>(std::integer_sequence<int, Index...>) HWY_ATTR {
        ((height == Index + 1 ? run(at, std::integral_constant<int, Index + 1>()) : void()), ...);
      }
      (std::make_integer_sequence<int, MaxRows>());
    }
  }
}

template <int Rows, class Levels>
HWY_NOINLINE void decode_tile(const BlockProduct& p, const StripTile& at, const Levels levels) {
  // With few rows, several sums for each keep the multipliers busy.
  constexpr int chains = decoding_tile_rows / Rows;
  const int32_t* words = strip_at(p, at.column);
  const float* a = at.a;
  Tile<Rows, strip_vectors> totals;
  for (int64_t blocks = p.format.blocks(); blocks > 0; --blocks, ++a) {
    Tile<Rows * chains, strip_vectors> block;
    for (int64_t rows = p.format.code_rows(); rows > 0; --rows, words += strip_width, a += Levels::per_word) {
      const IntVec codes[] = {load_codes(words, 0), load_codes(words, 1)};
      unrolled<Levels::per_word>([&](int i) HWY_ATTR {
        const Vec weights[] = {levels(codes[0], i), levels(codes[1], i)};
        unrolled<Rows * strip_vectors>([&](int j) HWY_ATTR {
          Vec& sum = block.sums[i % chains * Rows + j / 2][j % 2];
          sum = hn::MulAdd(weights[j % 2], splat(a[j / 2 * at.a_stride + i]), sum);
        });
      });
    }
    totals.for_each([&](int r, int v, Vec& total) HWY_ATTR {
      unrolled<chains - 1>([&](int chain) HWY_ATTR { block.sums[r][v] += block.sums[(chain + 1) * Rows + r][v]; });
      total = hn::MulAdd(block.sums[r][v], load_floats(words + v * lanes), total);
    });
    words += strip_width;
    if (!p.format.has_offsets) continue;
    add_offsets(words, a, at.a_stride, totals);
    words += strip_width;
  }
  store_tile(p, at, totals);
}

/// Calls f(i, vector) on the vectors of a block of a row of a, which is 0 beyond its end.
template <class F>
HWY_INLINE void for_block(const float* row, const BlockFormat& format, int64_t block, const F& f) {
  const int64_t first = block * format.block_size;
  const int64_t count = std::min(format.block_size, format.k - first);
  for_vectors(count, [&](int64_t i, auto part) HWY_ATTR { f(i, part.load(row + first + i)); });
  for (int64_t i = round_up(count, lanes); i < format.block_size; i += lanes) f(i, zeros());
}

void stage_floats(const float* row, const BlockFormat& format, float* staged) {
  for (int64_t block = 0; block < format.blocks(); ++block, staged += format.block_size + 1) {
    Vec sum = zeros();
    for_block(row, format, block, [&](int64_t i, Vec x) HWY_ATTR {
      store(x, staged + i);
      sum += x;
    });
    if (format.has_offsets) staged[format.block_size] = sum_of(sum);
  }
}

/// Each block gets the scale that takes its largest size to 127. One that is not finite gets NaN.
void round_row(const float* row, const BlockFormat& format, float* staged) {
  constexpr float largest_code = 127;
  for (int64_t block = 0; block < format.blocks(); ++block) {
    // As integers, sizes keep their order, and NaN is above them all.
    IntVec sizes = hn::Zero(di);
    for_block(row, format, block,
              [&](int64_t, Vec x) HWY_ATTR { sizes = hn::Max(sizes, hn::BitCast(di, hn::Abs(x))); });
    const auto size = bit_cast<float>(hn::GetLane(hn::MaxOfLanes(di, sizes)));
    const bool is_finite = size <= std::numeric_limits<float>::max();
    const float scale = is_finite ? size / largest_code : std::numeric_limits<float>::quiet_NaN();
    const Vec inverse = splat(scale >= std::numeric_limits<float>::min() ? largest_code / size : 0);
    IntVec sums = hn::Zero(di);
    for_block(row, format, block, [&](int64_t i, Vec x) HWY_ATTR {
      const IntVec codes = is_finite ? nearest(x * inverse) : hn::Zero(di);
      store_bytes(codes, reinterpret_cast<uint8_t*>(staged) + i, Whole{});
      sums += codes;
    });
    const int32_t sum = hn::GetLane(hn::SumOfLanes(di, sums));
    const int32_t start = -format.zero_point * sum;
    staged += format.block_size / 4;
    staged[rounded_scale] = scale;
    std::memcpy(staged + rounded_start, &start, sizeof start);
    staged[rounded_sum] = scale * static_cast<float>(sum);
    staged += rounded_words;
  }
}

/// Adds one row of codes to the sums of a block. Halves of bytes cannot saturate, even four to a sum of 16 bits.
template <int Rows, int Bits, bool Vnni>
HWY_INLINE void add_code_row(const int32_t* words, const float* a, int64_t a_stride,
                             IntVec (&sums)[Rows][strip_vectors]) {
  const IntVec mask = splat_int(0x0F0F0F0F);
  const IntVec codes[] = {load_codes(words, 0), load_codes(words, 1)};
  const IntVec low[] = {hn::And(codes[0], mask), hn::And(codes[1], mask)};
  const IntVec high[] = {hn::And(hn::ShiftRight<4>(codes[0]), mask), hn::And(hn::ShiftRight<4>(codes[1]), mask)};
  unrolled<Rows * strip_vectors>([&](int j) HWY_ATTR {
    const int v = j % strip_vectors;
    const float* terms = a + j / strip_vectors * a_stride;
    const IntVec first = splat_word(terms);
    IntVec& sum = sums[j / strip_vectors][v];
    if constexpr (Bits == 4) {
#if TENON_NEON
      sum = add_signed_words<Vnni>(add_signed_words<Vnni>(sum, low[v], first), high[v], splat_word(terms + 1));
#else
      sum = add_small_words<Vnni>(sum, low[v], first, high[v], splat_word(terms + 1));
#endif
    } else if constexpr (Vnni || !on_x86) {
      sum = add_words<Vnni>(sum, codes[v], first);
    } else {
      sum = add_words<false>(sum, low[v], first) + hn::ShiftLeft<4>(add_words<false>(hn::Zero(di), high[v], first));
    }
  });
}

template <int Rows, int Bits, bool Vnni>
HWY_NOINLINE void round_tile(const BlockProduct& p, const StripTile& at) {
  const int32_t* words = strip_at(p, at.column);
  const float* a = at.a;
  const int64_t stride = at.a_stride;
  Tile<Rows, strip_vectors> totals;
  for (int64_t blocks = p.format.blocks(); blocks > 0; --blocks, a += rounded_words) {
    const float* end = a + p.format.block_size / 4;
    IntVec sums[Rows][strip_vectors];
    unrolled<Rows>([&](int r) HWY_ATTR { sums[r][0] = sums[r][1] = splat_word(end + r * stride + rounded_start); });
    do {
      add_code_row<Rows, Bits, Vnni>(words, a, stride, sums);
      words += strip_width;
      a += 8 / Bits;
    } while (a < end);
    totals.for_each([&](int r, int v, Vec& total) HWY_ATTR {
      const Vec scale = load_floats(words + v * lanes) * splat(a[r * stride + rounded_scale]);
      total = hn::MulAdd(to_floats(sums[r][v]), scale, total);
    });
    words += strip_width;
    if (!p.format.has_offsets) continue;
    add_offsets(words, a + rounded_sum, stride, totals);
    words += strip_width;
  }
  store_tile(p, at, totals);
}

template <int Bits, bool Vnni>
void round_tiles(const BlockProduct& p, const float* staged, int64_t stride, const Share& share) {
  for_tiles<rounding_tile_rows>(
      staged, stride, share, [&](const StripTile& at, auto rows) HWY_ATTR { round_tile<rows(), Bits, Vnni>(p, at); });
}

/// Writes some rows of a strip as floats. Both ends are multiples of the codes in a word.
template <class Levels>
HWY_NOINLINE void expand_strip(const BlockProduct& p, int64_t column, Span rows, const Levels levels, float* to,
                               int64_t stride) {
  const BlockFormat& format = p.format;
  for (int64_t row = rows.begin, block = row / format.block_size; row < rows.end; ++block) {
    const int32_t* start = strip_at(p, column) + block * format.block_rows() * strip_width;
    const int32_t* words = start + (row - block * format.block_size) / Levels::per_word * strip_width;
    const int32_t* parameters = start + format.code_rows() * strip_width;
    Vec scales[strip_vectors];
    Vec offsets[strip_vectors];
    unrolled<strip_vectors>([&](int v) HWY_ATTR {
      scales[v] = load_floats(parameters + v * lanes);
      offsets[v] = format.has_offsets ? load_floats(parameters + strip_width + v * lanes) : zeros();
    });
    for (; words < parameters && row < rows.end; words += strip_width, row += Levels::per_word) {
      const IntVec codes[] = {load_codes(words, 0), load_codes(words, 1)};
      unrolled<Levels::per_word>([&](int i) HWY_ATTR {
        unrolled<strip_vectors>(
            [&](int v) HWY_ATTR { store(hn::MulAdd(levels(codes[v], i), scales[v], offsets[v]), to + v * lanes); });
        to += stride;
      });
    }
  }
}

/// Expands a piece of the weights, for the float product to take as its right side. `depth` and `columns` are w's.
Matrix<float> expand_piece(const BlockProduct& p, Span depth, Span columns, float* piece) {
  const Span rows = p.adjoint ? columns : depth;
  const Span strips = p.adjoint ? depth : columns;
  const Span whole_rows{rows.begin, round_up(rows.end, block_granule)};
  // Panels follow one another closely, so each overwrites the spare rows of the one before.
  const int64_t stride = p.adjoint ? piece_depth + block_granule : panel_width;
  for (int64_t j = 0; j < strips.size(); j += strip_width) {
    float* to = piece + (p.adjoint ? j : j / panel_width * panel_width * rows.size() + j % panel_width);
    with_levels(p.format,
                [&](auto levels) HWY_ATTR { expand_strip(p, strips.begin + j, whole_rows, levels, to, stride); });
  }
  return p.adjoint ? Matrix<float>{piece, 1, stride} : Matrix<float>::from_packed(piece);
}

}  // namespace

constexpr int64_t strip_columns = strip_width;

/// The share's panels are strips.
void multiply_decoding(const BlockProduct& p, const Share& share, float* staged) {
  const int64_t stride = staged_size(p.format, Method::decoding);
  for (int64_t r = 0; r < share.rows.size(); ++r)
    stage_floats(p.a + (share.rows.begin + r) * p.format.k, p.format, staged + r * stride);
  with_levels(p.format, [&](auto levels) HWY_ATTR {
    for_tiles<decoding_tile_rows>(staged, stride, share,
                                  [&](const StripTile& at, auto rows) HWY_ATTR { decode_tile<rows()>(p, at, levels); });
  });
}

/// The share's panels are strips.
void multiply_rounding(const BlockProduct& p, const Share& share, float* staged) {
  const int64_t stride = staged_size(p.format, Method::rounding);
  auto tiles = p.format.bits == 4 ? round_tiles<4, false> : round_tiles<8, false>;
  if constexpr (may_have_vnni) {
    if (has_vnni()) tiles = p.format.bits == 4 ? round_tiles<4, true> : round_tiles<8, true>;
  }
  for (int64_t top = share.rows.begin; top < share.rows.end; top += rounded_rows) {
    const Span rows{top, std::min(top + rounded_rows, share.rows.end)};
    for (int64_t r = 0; r < rows.size(); ++r) round_row(p.a + (top + r) * p.format.k, p.format, staged + r * stride);
    tiles(p, staged, stride, {rows, share.panels});
  }
}

/// Computes these rows and columns of c. The first column starts a panel and a word.
void multiply_expanding(const BlockProduct& p, Span rows, Span all_columns, float* piece) {
  for (int64_t left = all_columns.begin; left < all_columns.end; left += piece_columns) {
    const Span columns{left, std::min(left + piece_columns, all_columns.end)};
    const int64_t first = rows.begin * p.columns() + left;
    for (int64_t top = 0; top == 0 || top < p.depth(); top += piece_depth) {
      const Span depth{top, std::min(top + piece_depth, p.depth())};
      Product<float> part{.m = rows.size(), .n = columns.size(), .k = depth.size()};
      part.a = {p.a + rows.begin * p.depth() + top, p.depth()};
      part.b = expand_piece(p, depth, columns, piece);
      part.c = p.c + first;
      part.c_stride = p.columns();
      part.accumulate = top > 0;
      if (top == 0 && p.bias != nullptr) part.bias = p.bias + left;
      if (top == 0 && p.residual != nullptr) part.residual = p.residual + first;
      if (depth.end == p.depth()) part.activation = p.activation;
      multiply_serial(part);
    }
  }
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// With this many rows for each thread, all may expand the same weights.
constexpr int64_t min_expanding_rows = 96;
/// With this many, it is cheaper for all to read the weights than for all to round the same rows.
constexpr int64_t min_rounding_rows = 12;
/// Reading a weight takes as long as this many multiplications of bytes, and a multiplication of floats as long as
/// this.
constexpr int64_t reading_cost = 8;
constexpr int64_t float_cost = 4;

}  // namespace

int64_t strip_columns() { return *TENON_DISPATCH(strip_columns); }

int64_t scratch_size(const BlockProduct& p) {
  const Method method = method_of(p);
  if (method == Method::expanding) return (piece_depth + block_granule) * piece_columns;
  return round_up((Dim(std::min(p.m, rounded_rows)) * staged_size(p.format, method)).raw(), 16);
}

void multiply(const BlockProduct& p, float* scratch) {
  const Method method = method_of(p);
  const int64_t size = scratch_size(p);
  const int64_t work = (p.m * (method == Method::rounding ? 1 : float_cost) + reading_cost) * p.format.k * p.format.n;
  if (method == Method::expanding) {
    const int64_t width = std::max(packed_panel_width(), block_granule);
    share_out(p.m, ceil_div(p.columns(), width), min_expanding_rows, work, [&](const Share& share, int thread) {
      const Span columns{share.panels.begin * width, std::min(share.panels.end * width, p.columns())};
      TENON_DISPATCH(multiply_expanding)(p, share.rows, columns, scratch + thread * size);
    });
    return;
  }
  const auto kernel =
      method == Method::rounding ? TENON_DISPATCH(multiply_rounding) : TENON_DISPATCH(multiply_decoding);
  share_out(p.m, ceil_div(p.format.n, strip_columns()), min_rounding_rows, work,
            [&](const Share& share, int thread) { kernel(p, share, scratch + thread * size); });
}

}  // namespace tenon
#endif
