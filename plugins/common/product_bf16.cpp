// Rounds the operands of a product to bfloat16. The words that result move through the float32 product's tiles as
// floats do. Every processor rounds alike, to the nearest even; only the order of the additions differs.
#include <algorithm>

#include "tenon/sdk/shape.hpp"

#define HWY_TARGET_INCLUDE "plugins/common/product_bf16.cpp"
#include "plugins/common/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

constexpr int64_t line_floats = 16;

/// An odd number of cache lines, so that rows fall into different sets.
int64_t padded_stride(int64_t words) { return (ceil_div(words, line_floats) | 1) * line_floats; }

/// The `count` floats at `from`, of which there may be none or more than a vector's, and then zeros.
HWY_INLINE Vec load_some(const float* from, int64_t count) {
  return count >= lanes ? load(from) : count > 0 ? Tail{count}.load(from) : zeros();
}

/// One term in each word: a float whose lower half is 0.
struct Singles {
  static constexpr int64_t terms = 1;

  static HWY_INLINE Vec round(Vec x) {
    const IntVec bits = hn::BitCast(di, x);
    const IntVec half = hn::Set(di, 0x7FFF) + hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 1));
    return hn::IfThenElse(x == x, hn::BitCast(df, hn::And(bits + half, hn::Set(di, ~0xFFFF))), x);
  }
  /// A vector of words, from the terms that follow each other in two vectors.
  static HWY_INLINE Vec along(Vec first, Vec /*next*/) { return round(first); }
  /// The same, from the terms in the same lane of two vectors.
  static HWY_INLINE Vec across(Vec first, Vec /*next*/) { return round(first); }
};

#if HWY_TARGET == HWY_AVX3
// Highway 1.0 only truncates.
struct Pairs {
  static constexpr int64_t terms = 2;

  static HWY_INLINE Vec along(Vec first, Vec next) {
    decltype(first.raw) words;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(first.raw), "v"(next.raw));
    return Vec{words};
  }
  static HWY_INLINE Vec across(Vec first, Vec next) {
    const IntVec halves = hn::Iota(di, 0) * hn::Set(di, 0x10001) + hn::Set(di, lanes << 16);
    return hn::BitCast(df, IntVec{_mm512_permutexvar_epi16(halves.raw, hn::BitCast(di, along(first, next)).raw)});
  }
};
#else
struct Pairs : Singles {};
#endif

/// For `lines` sums whose terms are contiguous. Each becomes a row of `to`.
template <class Words>
void round_along(const float* from, int64_t from_stride, int64_t lines, int64_t depth, float* to, int64_t to_stride) {
  constexpr int64_t step = Words::terms * lanes;
  for (int64_t line = 0; line < lines; ++line, from += from_stride, to += to_stride) {
    int64_t i = 0;
    for (; i + step <= depth; i += step) {
      store(Words::along(load(from + i), load(from + i + step - lanes)), to + i / Words::terms);
    }
    if (i == depth) continue;
    const Vec next = load_some(from + i + lanes, depth - i - lanes);
    store(Words::along(load_some(from + i, depth - i), next), to + i / Words::terms);
  }
}

/// For sums that lie side by side. Each becomes a column of `to`, whose last vector is filled with zeros.
template <class Words>
void round_across(const float* from, int64_t from_stride, int64_t lines, int64_t depth, float* to, int64_t to_stride) {
  for (int64_t i = 0; i < depth; i += Words::terms, from += Words::terms * from_stride, to += to_stride) {
    const bool has_next = Words::terms == 2 && i + 1 < depth;
    for_vectors(lines, [=](int64_t j, auto part) HWY_ATTR {
      store(Words::across(part.load(from + j), has_next ? part.load(from + from_stride + j) : zeros()), to + j);
    });
  }
}

}  // namespace

int64_t terms_per_word() {
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512bf16")) return Pairs::terms;
#endif
  return Singles::terms;
}

Matrix<float> round_block(const Matrix<float>& a, int64_t rows, int64_t depth, float* words) {
  const int64_t terms = terms_per_word();
  if (a.column_stride == 1) {
    const int64_t stride = padded_stride(ceil_div(depth, terms));
    (terms == 2 ? round_along<Pairs> : round_along<Singles>)(a.data, a.row_stride, rows, depth, words, stride);
    return {words, stride};
  }
  const int64_t stride = padded_stride(rows);
  (terms == 2 ? round_across<Pairs> : round_across<Singles>)(a.data, a.column_stride, rows, depth, words, stride);
  return {words, 1, stride};
}

void round_panel(const Matrix<float>& b, int64_t depth, int64_t columns, float* panel) {
  const int64_t terms = terms_per_word();
  if (b.column_stride == 1) {
    const auto round = terms == 2 ? round_across<Pairs> : round_across<Singles>;
    return round(b.data, b.row_stride, columns, depth, panel, panel_width);
  }
  // Rounding first leaves half as much to transpose.
  constexpr int64_t piece = 128;
  HWY_ALIGN float words[lanes * (piece + rounding_margin)];
  for (int64_t j = 0; j < columns; j += lanes) {
    const int64_t count = std::min(lanes, columns - j);
    for (int64_t i = 0; i < depth; i += piece * terms) {
      const int64_t length = std::min(piece * terms, depth - i);
      const Matrix<float> rounded = round_block(b.from(i, j).transposed(), count, length, words);
      pack_panel(rounded.transposed(), ceil_div(length, terms), count, panel + i / terms * panel_width + j);
    }
  }
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
