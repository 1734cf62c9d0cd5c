// Each 32-bit word holds four neighbouring terms of a sum: unsigned bytes of a, or signed ones of b. The zero points
// come in at the end:
//
//   sum (a - za)(b - zb) = sum a b - zb sum a - za sum (b - zb)
//
// Without VNNI, x86 adds the products of bytes in pairs, which saturate at 16 bits, and a second multiplication widens
// them. So packing sorts the rows of words by their weights:
//
//   small    two neighbouring rows, whose pairs can also be added in 16 bits, and so are widened together
//   safe     no pair can saturate
//   large    the rest, which are multiplied twice, with half of their bytes each time
#include "plugins/math/byte_product.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>
#include <vector>

#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

#define HWY_TARGET_INCLUDE "plugins/math/byte_product.cpp"
#include "plugins/common/product-inl.hpp"

#ifndef TENON_BYTE_PRODUCT_LAYOUT
#define TENON_BYTE_PRODUCT_LAYOUT
namespace tenon {
namespace {

/// The rows of a that are staged at once, which at usual depths stay in L2.
constexpr int64_t block_rows = 100;

/// A staged row of a is its words and then its sum.
int64_t word_count(int64_t k) { return ceil_div(k, 4); }

/// Where the parts of a panel of b start. It begins with a row of zb.
struct PanelLayout {
  PanelLayout(int64_t k, int64_t width)
      : sums(width),
        rows(2 * width),
        positions(rows + word_count(k) * width),
        ends(positions + word_count(k)),
        size(round_up(ends + 2, width)) {}

  int64_t sums;       // a row of sum (b - zb)
  int64_t rows;       // the rows of words, the small ones first and the large ones last
  int64_t positions;  // for each of these, the word of a that it meets
  int64_t ends;       // of the small rows, and of the safe ones
  int64_t size;
};

}  // namespace
}  // namespace tenon
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// Fewer rows than for floats, since the sums need helpers in registers.
constexpr int byte_tile_rows = tile_rows - 2;

// Highway 1.0 has none of these instructions.
template <bool Vnni>
HWY_INLINE IntVec add_words(IntVec sum, IntVec a, IntVec b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto total = sum.raw;
  if constexpr (Vnni) {
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(a.raw), "v"(b.raw));
  } else {
    decltype(total) pairs;
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+v"(total), "=&v"(pairs)
        : "v"(a.raw), "v"(b.raw), "v"(hn::Set(di, 0x00010001).raw));
  }
  return IntVec{total};
#else
  for (int byte = 0; byte < 4; ++byte) {
    const IntVec weight = hn::ShiftRight<24>(hn::ShiftLeftSame(b, 24 - 8 * byte));
    sum += weight * hn::And(hn::ShiftRightSame(a, 8 * byte), hn::Set(di, 0xFF));
  }
  return sum;
#endif
}

/// Two words of a, with two small rows of b.
HWY_INLINE IntVec add_small_words(IntVec sum, IntVec a0, IntVec b0, IntVec a1, IntVec b1) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  // AVX2 has no register left for the ones.
  HWY_ALIGN static constexpr auto ones = [] {
    std::array<int16_t, 2 * lanes> all{};
    all.fill(1);
    return all;
  }();
  auto total = sum.raw;
  decltype(total) first, second;
  asm("vpmaddubsw %4, %3, %1; vpmaddubsw %6, %5, %2; vpaddw %2, %1, %1; vpmaddwd %7, %1, %1; vpaddd %1, %0, %0"
      : "+v"(total), "=&v"(first), "=&v"(second)
      : "v"(a0.raw), "v"(b0.raw), "v"(a1.raw), "v"(b1.raw), "m"(ones));
  return IntVec{total};
#else
  return add_words<false>(add_words<false>(sum, a0, b0), a1, b1);
#endif
}

template <int Rows, bool Vnni>
void run_tile(const int32_t* a, const int32_t* panel, int64_t k, int32_t* tile) {
  const PanelLayout layout(k, panel_width);
  const auto words = static_cast<uint64_t>(word_count(k));
  // The bounds keep a panel that pack_bytes() did not write from leading outside the operands.
  const uint64_t safe = Vnni ? words : std::min<uint64_t>(panel[layout.ends + 1], words);
  const uint64_t small = Vnni ? 0 : std::min<uint64_t>(panel[layout.ends], safe) / 2 * 2;
  IntVec sums[Rows * tile_vectors];
#pragma GCC unroll 32
  for (IntVec& sum : sums) sum = hn::Zero(di);
  for (uint64_t i = 0; i < small; i += 2) {
    const int32_t* column = a + std::min<uint64_t>(panel[layout.positions + i], words - 1);
    IntVec right[2 * tile_vectors];
#pragma GCC unroll 8
    for (int v = 0; v < 2 * tile_vectors; ++v)
      right[v] = hn::LoadU(di, panel + layout.rows + i * panel_width + v * lanes);
#pragma GCC unroll 32
    for (int j = 0; j < Rows * tile_vectors; ++j) {
      const int32_t* left = column + j / tile_vectors * (words + 1);
      const int v = j % tile_vectors;
      sums[j] = add_small_words(sums[j], hn::Set(di, left[0]), right[v], hn::Set(di, left[1]), right[tile_vectors + v]);
    }
  }
  for (const uint32_t mask : {0xFFFFFFFFU, 0x00FF00FFU, 0xFF00FF00U}) {
    const bool whole = mask == 0xFFFFFFFFU;
    for (uint64_t i = whole ? small : safe; i < (whole ? safe : words); ++i) {
      const int32_t* column = a + std::min<uint64_t>(panel[layout.positions + i], words);
      IntVec right[tile_vectors];
#pragma GCC unroll 4
      for (int v = 0; v < tile_vectors; ++v) {
        right[v] = hn::LoadU(di, panel + layout.rows + i * panel_width + v * lanes);
        if (!Vnni) right[v] = hn::And(right[v], hn::Set(di, static_cast<int32_t>(mask)));
      }
#pragma GCC unroll 32
      for (int j = 0; j < Rows * tile_vectors; ++j) {
        sums[j] =
            add_words<Vnni>(sums[j], hn::Set(di, column[j / tile_vectors * (words + 1)]), right[j % tile_vectors]);
      }
    }
  }
#pragma GCC unroll 32
  for (int j = 0; j < Rows * tile_vectors; ++j) hn::Store(sums[j], di, tile + j * lanes);
}

/// The kernels for 1, 2, ... rows.
template <int... Index>
auto list_tiles(std::integer_sequence<int, Index...>) {
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) return std::array{run_tile<Index + 1, true>...};
#endif
  return std::array{run_tile<Index + 1, false>...};
}

void stage_row(Bytes a, int64_t k, int32_t* staged) {
  auto* __restrict bytes = reinterpret_cast<uint8_t*>(staged);
  const uint8_t flip = a.is_signed ? 0x80 : 0;
  uint32_t sum = 0;
  for (int64_t i = 0; i < k; ++i) sum += bytes[i] = a.data[i] ^ flip;
  std::fill(bytes + k, bytes + 4 * word_count(k), 0);
  staged[word_count(k)] = static_cast<int32_t>(sum);
}

/// Writes the elements of c that one row of a tile holds.
HWY_INLINE void finish_row(const ByteProduct& p, const int32_t* sums, int32_t row_sum, const int32_t* panel,
                           int64_t row, int64_t column, int64_t columns) {
  const IntVec a_zero_point = hn::Set(di, p.a_zero_point + (p.a.is_signed ? 128 : 0));
  const int64_t at = row * p.n + column;
  for_vectors(columns, [&](int64_t j, auto part) HWY_ATTR {
    const IntVec exact = hn::Load(di, sums + j) - hn::LoadU(di, panel + j) * hn::Set(di, row_sum) -
                         hn::LoadU(di, panel + PanelLayout(p.k, panel_width).sums + j) * a_zero_point;
    Vec y = hn::BitCast(df, exact);
    if (p.scale != nullptr) {
      y = hn::ConvertTo(df, exact) * (p.scale_per_column ? part.load(p.scale + column + j) : splat(*p.scale));
      if (p.bias != nullptr) y += part.load(p.bias + column + j);
      if (p.residual != nullptr) y += part.load(p.residual + at + j);
    }
    part.store(y, static_cast<float*>(p.c) + at + j);
  });
}

}  // namespace

/// Computes up to block_rows rows of c, over a range of panels.
void multiply_bytes(const ByteProduct& product, int64_t first_row, int64_t rows, int64_t first_panel,
                    int64_t last_panel, int32_t* staged) {
  static const auto tiles = list_tiles(std::make_integer_sequence<int, byte_tile_rows>());
  const ByteProduct p = product;  // a copy, which the stores cannot alias
  const int64_t stride = word_count(p.k) + 1;
  const int64_t panel_size = PanelLayout(p.k, panel_width).size;
  for (int64_t r = 0; r < rows; ++r)
    stage_row({p.a.data + (first_row + r) * p.k, p.a.is_signed}, p.k, staged + r * stride);

  for (int64_t column = first_panel * panel_width; column < last_panel * panel_width; column += panel_width) {
    const int32_t* panel = p.packed_b + column / panel_width * panel_size;
    const int64_t columns = std::min(panel_width, p.n - column);
    for (int64_t top = 0; top < rows; top += byte_tile_rows) {
      const int64_t height = std::min<int64_t>(byte_tile_rows, rows - top);
      HWY_ALIGN int32_t tile[byte_tile_rows * panel_width];
      tiles[height - 1](staged + top * stride, panel, p.k, tile);
      for (int64_t r = 0; r < height; ++r) {
        finish_row(p, tile + r * panel_width, staged[(top + r + 1) * stride - 1], panel, first_row + top + r, column,
                   columns);
      }
      activate(p.activation, static_cast<float*>(p.c) + (first_row + top) * p.n + column, height, columns, p.n);
    }
  }
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// The multiplications that pay for a thread.
constexpr int64_t min_thread_work = 1 << 18;
/// With this many rows for each thread, it is cheaper for all to read b than for all to stage a.
constexpr int64_t min_thread_rows = 10;
/// 255 times the sum of the weights of one sign must fit in 16 bits.
constexpr int32_t max_weight_sum = 128;

enum RowKind { small_row, safe_row, large_row };

/// Whether the pairs of `count` rows of words, from `word` on, can be added in 16 bits.
template <class Weight>
bool fits_16_bits(const Weight& weight, int64_t word, int count, int64_t columns) {
  int32_t largest = 0;
  for (const int64_t first : {4 * word, 4 * word + 2}) {
    for (int64_t j = 0; j < columns; ++j) {
      int32_t sum = 0;
      int32_t size = 0;
      for (int term = 0; term < 2 * count; ++term) {
        const int32_t w = weight(first + term / 2 * 4 + term % 2, j);
        sum += w;
        size += std::abs(w);
      }
      largest = std::max(largest, (size + std::abs(sum)) / 2);
    }
  }
  return largest <= max_weight_sum;
}

}  // namespace

int64_t packed_bytes_size(int64_t k, int64_t n) {
  return (Dim(PanelLayout(k, packed_panel_width()).size) * ceil_div(n, packed_panel_width())).raw();
}

void pack_bytes(Bytes b, int64_t k, int64_t n, Bytes zero_points, int64_t zero_point_count, int32_t* packed) {
  const int64_t width = packed_panel_width();
  const PanelLayout layout(k, width);
  const int32_t offset = b.is_signed ? 0 : -128;
  std::fill_n(packed, packed_bytes_size(k, n), 0);
  std::vector<RowKind> kinds(word_count(k));
  for (int64_t first = 0; first < n; first += width) {
    int32_t* panel = packed + first / width * layout.size;
    const int64_t columns = std::min(width, n - first);
    const auto weight = [&](int64_t i, int64_t j) { return i < k ? b[i * n + first + j] + offset : 0; };
    for (int64_t j = 0; j < columns; ++j) {
      panel[j] = (zero_point_count == 0 ? 0 : zero_points[zero_point_count == 1 ? 0 : first + j]) + offset;
      panel[layout.sums + j] = static_cast<int32_t>(-k * panel[j]);
    }
    for (int64_t word = 0; word < word_count(k); ++word) {
      if (word + 1 < word_count(k) && fits_16_bits(weight, word, 2, columns)) {
        kinds[word] = small_row;
        kinds[++word] = small_row;
      } else {
        kinds[word] = fits_16_bits(weight, word, 1, columns) ? safe_row : large_row;
      }
    }
    int64_t next[] = {0, std::ranges::count(kinds, small_row), word_count(k) - std::ranges::count(kinds, large_row)};
    std::copy_n(next + safe_row, 2, panel + layout.ends);
    for (int64_t word = 0; word < word_count(k); ++word) {
      const int64_t row = next[kinds[word]]++;
      panel[layout.positions + row] = static_cast<int32_t>(word);
      for (int64_t j = 0; j < columns; ++j) {
        for (int byte = 0; byte < 4; ++byte) {
          panel[layout.rows + row * width + j] |= (weight(4 * word + byte, j) & 0xFF) << (8 * byte);
          panel[layout.sums + j] += weight(4 * word + byte, j);
        }
      }
    }
  }
}

int64_t byte_product_scratch(int64_t m, int64_t k) {
  return round_up(std::min(m, block_rows) * (word_count(k) + 1), 16);
}

void multiply(const ByteProduct& p, int32_t* scratch) {
  const auto part = [&](int64_t first_row, int64_t last_row, int64_t first_panel, int64_t last_panel, int thread) {
    for (int64_t row = first_row; row < last_row; row += block_rows) {
      TENON_DISPATCH(multiply_bytes)
      (p, row, std::min(block_rows, last_row - row), first_panel, last_panel,
       scratch + thread * byte_product_scratch(p.m, p.k));
    }
  };
  const int64_t panels = ceil_div(p.n, packed_panel_width());
  if (p.m >= min_thread_rows * thread_count()) {
    parallel_for(p.m, ceil_div(min_thread_work, p.n * p.k + 1),
                 [&](int64_t begin, int64_t end, int thread) { part(begin, end, 0, panels, thread); });
  } else {
    parallel_for(panels, ceil_div(min_thread_work, p.m * p.k * packed_panel_width() + 1),
                 [&](int64_t begin, int64_t end, int thread) { part(0, p.m, begin, end, thread); });
  }
}

}  // namespace tenon
#endif
