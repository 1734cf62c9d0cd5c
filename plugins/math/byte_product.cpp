// Each 32-bit word holds four neighbouring terms of a sum: signed bytes of a, or unsigned ones of b. Processors with
// VNNI multiply such words directly. Others multiply their even and their odd bytes as 16-bit numbers, since x86's
// older instruction for bytes saturates. The zero points come in at the end:
//
//   sum (a - za)(b - zb) = sum a b - zb sum a - za sum (b - zb)
//
// A panel of b is a row of zb, a row of sum (b - zb), and a row of words for every four terms.
#include "plugins/math/byte_product.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

#define HWY_TARGET_INCLUDE "plugins/math/byte_product.cpp"
#include "plugins/common/product-inl.hpp"

#ifndef TENON_BYTE_PRODUCT_LAYOUT
#define TENON_BYTE_PRODUCT_LAYOUT
namespace tenon {
namespace {

constexpr int64_t header_rows = 2;
/// The rows of a that are staged at once, which at usual depths stay in L2.
constexpr int64_t block_rows = 96;

int64_t word_count(int64_t k) { return ceil_div(k, 4); }
/// A staged row of a: its words, or else their even bytes and then their odd ones; and last its sum.
int64_t staged_stride(int64_t k) { return 2 * word_count(k) + 1; }

}  // namespace
}  // namespace tenon
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

enum class Terms { all, even, odd };

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
constexpr hn::ScalableTag<int16_t> d16;

template <Terms Which>
HWY_INLINE IntVec select_terms(IntVec b) {
  if constexpr (Which == Terms::even) return hn::And(b, hn::Set(di, 0x00FF00FF));
  if constexpr (Which == Terms::odd)
    return hn::BitCast(di, hn::ShiftRight<8>(hn::BitCast(hn::ScalableTag<uint16_t>(), b)));
  return b;
}

template <Terms Which>
HWY_INLINE IntVec add_terms(IntVec sum, IntVec a, IntVec b) {
  if constexpr (Which == Terms::all) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(b.raw), "v"(a.raw));  // Highway 1.0 has no such op
  } else {
    IntVec unused = hn::Zero(di);
    sum = hn::ReorderWidenMulAccumulate(di, hn::BitCast(d16, a), hn::BitCast(d16, b), sum, unused);
    asm("" : "+v"(sum.raw));  // keeps GCC from regrouping the sums, for which there are no registers
  }
  return sum;
}
#else
template <Terms Which>
HWY_INLINE IntVec select_terms(IntVec b) {
  return b;
}

template <Terms Which>
HWY_INLINE IntVec add_terms(IntVec sum, IntVec a, IntVec b) {
  for (int byte = 0; byte < 4; ++byte) {
    const IntVec term = hn::ShiftRight<24>(hn::ShiftLeftSame(a, 24 - 8 * byte));
    sum += term * hn::And(hn::ShiftRightSame(b, 8 * byte), hn::Set(di, 0xFF));
  }
  return sum;
}
#endif

bool multiplies_words() {
#if HWY_TARGET == HWY_AVX3
  return __builtin_cpu_supports("avx512vnni");
#else
  return HWY_TARGET != HWY_AVX2;
#endif
}

template <Terms Which, int Rows>
HWY_INLINE void add_products(IntVec (&sums)[Rows][tile_vectors], const int32_t* a, int64_t stride, const int32_t* b,
                             int64_t words) {
  for (const int32_t* end = a + words; a != end; ++a, b += panel_width) {
    IntVec right[tile_vectors];
    unrolled<tile_vectors>([&](int v) HWY_ATTR { right[v] = select_terms<Which>(hn::LoadU(di, b + v * lanes)); });
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const IntVec left = hn::Set(di, a[r * stride]);
      unrolled<tile_vectors>([&](int v) HWY_ATTR { sums[r][v] = add_terms<Which>(sums[r][v], left, right[v]); });
    }
  }
}

template <int Rows>
void run_tile(const int32_t* a, const int32_t* b, int64_t k, int32_t* tile) {
  IntVec sums[Rows][tile_vectors];
  unrolled<Rows * tile_vectors>([&](int i) HWY_ATTR { sums[i / tile_vectors][i % tile_vectors] = hn::Zero(di); });
  const int64_t words = word_count(k);
  if (multiplies_words()) {
    add_products<Terms::all>(sums, a, staged_stride(k), b, words);
  } else {
    add_products<Terms::even>(sums, a, staged_stride(k), b, words);
    add_products<Terms::odd>(sums, a + words, staged_stride(k), b, words);
  }
  unrolled<Rows * tile_vectors>(
      [&](int i) HWY_ATTR { hn::Store(sums[i / tile_vectors][i % tile_vectors], di, tile + i * lanes); });
}

template <int... Index>
constexpr auto list_tiles(std::integer_sequence<int, Index...>) {
  return std::array{run_tile<Index + 1>...};
}

void stage_row(Bytes a, int64_t k, int32_t* staged) {
  const int64_t words = word_count(k);
  auto* bytes = reinterpret_cast<int8_t*>(staged);
  const uint8_t flip = a.is_signed ? 0 : 0x80;
  int32_t sum = 0;
  for (int64_t i = 0; i < k; ++i) sum += bytes[i] = static_cast<int8_t>(a.data[i] ^ flip);
  std::fill(bytes + k, bytes + 4 * words, 0);
  staged[2 * words] = sum;
  if (multiplies_words()) return;
  const auto pair = [](int32_t word, int shift) {
    return static_cast<uint16_t>(static_cast<int8_t>(word >> shift)) | static_cast<int8_t>(word >> (shift + 16)) << 16;
  };
  for (int64_t i = 0; i < words; ++i) staged[words + i] = pair(staged[i], 8);
  for (int64_t i = 0; i < words; ++i) staged[i] = pair(staged[i], 0);
}

/// Writes the elements of c that one row of a tile holds.
HWY_INLINE void finish_row(const ByteProduct& p, const int32_t* sums, int32_t row_sum, const int32_t* header,
                           int64_t row, int64_t column, int64_t columns) {
  const IntVec a_zero_point = hn::Set(di, p.a_zero_point - (p.a.is_signed ? 0 : 128));
  const int64_t at = row * p.n + column;
  for_vectors(columns, [&](int64_t j, auto part) HWY_ATTR {
    const IntVec exact = hn::Load(di, sums + j) - hn::LoadU(di, header + j) * hn::Set(di, row_sum) -
                         hn::LoadU(di, header + panel_width + j) * a_zero_point;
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
  static constexpr auto tiles = list_tiles(std::make_integer_sequence<int, tile_rows>());
  const ByteProduct p = product;  // a copy, which the stores cannot alias
  const int64_t stride = staged_stride(p.k);
  for (int64_t r = 0; r < rows; ++r)
    stage_row({p.a.data + (first_row + r) * p.k, p.a.is_signed}, p.k, staged + r * stride);

  for (int64_t column = first_panel * panel_width; column < last_panel * panel_width; column += panel_width) {
    const int32_t* header = p.packed_b + column * (header_rows + word_count(p.k));
    const int64_t columns = std::min(panel_width, p.n - column);
    for (int64_t top = 0; top < rows; top += tile_rows) {
      const int64_t height = std::min<int64_t>(tile_rows, rows - top);
      HWY_ALIGN int32_t tile[tile_rows * panel_width];
      tiles[height - 1](staged + top * stride, header + header_rows * panel_width, p.k, tile);
      for (int64_t r = 0; r < height; ++r) {
        finish_row(p, tile + r * panel_width, staged[(top + r + 1) * stride - 1], header, first_row + top + r, column,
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
constexpr int64_t min_thread_rows = 24;

}  // namespace

int64_t packed_bytes_size(int64_t k, int64_t n) { return packed_size(header_rows + word_count(k), n); }

void pack_bytes(Bytes b, int64_t k, int64_t n, Bytes zero_points, int64_t zero_point_count, int32_t* packed) {
  const int64_t width = packed_panel_width();
  const int32_t offset = b.is_signed ? 128 : 0;
  std::fill_n(packed, packed_bytes_size(k, n), 0);
  for (int64_t column = 0; column < n; ++column) {
    int32_t* header = packed + column / width * width * (header_rows + word_count(k)) + column % width;
    const int32_t zero_point = zero_point_count == 0 ? 0 : zero_points[zero_point_count == 1 ? 0 : column];
    int64_t sum = 0;
    for (int64_t i = 0; i < k; ++i) {
      sum += b[i * n + column] - zero_point;
      header[(header_rows + i / 4) * width] |= (b[i * n + column] + offset) << (8 * (i % 4));
    }
    header[0] = zero_point + offset;
    header[width] = static_cast<int32_t>(sum);
  }
}

int64_t byte_product_scratch(int64_t m, int64_t k) { return round_up(std::min(m, block_rows) * staged_stride(k), 16); }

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
