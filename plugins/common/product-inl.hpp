// The register tile at the heart of the matrix product, for kernels that bring their own loops and epilogues.
#include <array>
#include <utility>

#include "plugins/common/product.hpp"
#include "plugins/common/vector_math-inl.hpp"
#include "tenon/sdk/dtype.hpp"

#if defined(TENON_PRODUCT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_PRODUCT_INL
#undef TENON_PRODUCT_INL
#else
#define TENON_PRODUCT_INL
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {

/// The largest tile whose sums and operands fit in the registers: 32 with AVX-512 or NEON, and otherwise 16.
inline constexpr int tile_rows = 6;
inline constexpr int tile_vectors = HWY_TARGET == HWY_AVX3 || TENON_NEON ? 4 : 2;
/// What packed_panel_width() returns.
inline constexpr int64_t panel_width = tile_vectors * lanes;

/// Calls f(0), ... f(Count - 1) without a loop, so that an array which f indexes can stay in registers.
template <int Count, class F>
HWY_INLINE void unrolled(const F& f) {
#pragma GCC unroll 32
  for (int i = 0; i < Count; ++i) f(i);
}

/// sum + a b. With `Pairs`, each lane of a and b holds two bfloat16 numbers, and both products are added.
template <bool Pairs>
HWY_INLINE Vec add_terms(Vec sum, Vec a, Vec b) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (Pairs) {
    auto total = sum.raw;
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a.raw), "v"(b.raw));
    return Vec{total};
  }
#endif
  return hn::MulAdd(a, b, sum);
}

/// Highway's emulation of float16 does not keep infinities, so only the instructions are used.
HWY_INLINE Vec load(const Float16* from) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  const hn::Rebind<hwy::float16_t, decltype(df)> narrow;
  return hn::PromoteTo(df, hn::LoadU(narrow, reinterpret_cast<const hwy::float16_t*>(from)));
#elif TENON_NEON
  return Vec(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(reinterpret_cast<const uint16_t*>(from)))));
#else
  float wide[lanes];
  std::copy_n(from, lanes, wide);
  return load(wide);
#endif
}

HWY_INLINE Vec load(const BFloat16* from) {
  const hn::Rebind<uint16_t, decltype(df)> narrow;
  const IntVec bits = hn::PromoteTo(di, hn::LoadU(narrow, reinterpret_cast<const uint16_t*>(from)));
  return hn::BitCast(df, hn::ShiftLeft<16>(bits));
}

struct Nothing {
  void operator()() const {}
};

/// Rows x Vectors vectors of sums. It takes 8 of them to keep the multipliers busy, so with few rows use many vectors.
template <int Rows, int Vectors = tile_vectors>
struct Tile {
  HWY_INLINE Tile() {
    unrolled<Rows * Vectors>([&](int i) HWY_ATTR { sums[i / Vectors][i % Vectors] = zeros(); });
  }

  /// Adds one term to each sum: left(row), a float, times right(vector).
  template <bool Pairs = false, class Left, class Right>
  HWY_INLINE void add_term(const Left& left, const Right& right) {
    Vec loaded[Vectors];
    unrolled<Vectors>([&](int v) HWY_ATTR { loaded[v] = right(v); });
#pragma GCC unroll 32
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(left(r));
      unrolled<Vectors>([&](int v) HWY_ATTR { sums[r][v] = add_terms<Pairs>(sums[r][v], factor, loaded[v]); });
    }
  }

  /// Adds the product of the first Rows x depth elements of a, and of `depth` rows of b that are b_stride apart.
  /// Within a row of b, each group of tile_vectors vectors starts panel_stride after the one before. So for a packed
  /// matrix of k rows the strides are panel_width and k * panel_width, and for a row-major one the default serves.
  /// each_term() is called once for each of the `depth` terms.
  template <bool Pairs = false, class F = Nothing, class B = float>
  HWY_INLINE void add_product(const Matrix<float>& a, const B* b, int64_t b_stride, int64_t depth,
                              int64_t panel_stride = panel_width, F each_term = {}) {
    const float* column = a.data;
#pragma GCC unroll 2
    for (int64_t left = depth; left > 0; --left, column += a.column_stride, b += b_stride) {
      each_term();
      add_term<Pairs>([&](int r) { return column[r * a.row_stride]; },
                      [&](int v)
                          HWY_ATTR { return load(b + v / tile_vectors * panel_stride + v % tile_vectors * lanes); });
    }
  }

  /// Calls f(row, vector, sum), where sum is a Vec&.
  template <class F>
  HWY_INLINE void for_each(const F& f) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) f(i / Vectors, i % Vectors, sums[i / Vectors][i % Vectors]);
  }

  Vec sums[Rows][Vectors];
};

/// The instance Kernel::run<Rows, Vectors> for a tile of that size.
template <class Kernel>
HWY_INLINE auto tile_kernel(int64_t rows, int64_t vectors) {
  static constexpr auto instances = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{Kernel::template run<Index / tile_vectors + 1, Index % tile_vectors + 1>...};
  }
  (std::make_integer_sequence<int, tile_rows * tile_vectors>());
  return instances[(rows - 1) * tile_vectors + vectors - 1];
}

/// The height of the next tile. The last two share their rows evenly, since a low tile is slow.
HWY_INLINE int64_t tile_height(int64_t rows_left) {
  if (rows_left >= 2 * tile_rows) return tile_rows;
  return rows_left > tile_rows ? (rows_left + 1) / 2 : rows_left;
}

/// Applies an activation to `rows` rows of `columns` floats, in place.
void activate(Activation activation, float* data, int64_t rows, int64_t columns, int64_t stride);

/// Copies the first depth x columns elements of b into a panel, for columns <= panel_width. The rest of each row's last
/// vector becomes 0.
void pack_panel(const Matrix<float>& b, int64_t depth, int64_t columns, float* panel);

/// A product in bfloat16 runs on words of 32 bits, which hold 2 neighbouring terms of a sum if the processor can
/// multiply such pairs, and otherwise 1.
int64_t terms_per_word();

/// Rounds the first rows x depth elements of a to words. These take at most
/// (rows + rounding_margin) x (words + rounding_margin) floats.
Matrix<float> round_block(const Matrix<float>& a, int64_t rows, int64_t depth, float* words);
inline constexpr int64_t rounding_margin = 32;

/// Like pack_panel(), but gives a row for each word.
void round_panel(const Matrix<float>& b, int64_t depth, int64_t columns, float* panel);

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
