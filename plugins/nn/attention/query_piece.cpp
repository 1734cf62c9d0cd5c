// Memory is kept busy throughout: the values are fetched while the keys are scored, and the next keys while the values
// are mixed. Rows go by in blocks, one for each lane, which stay in the first cache for all the heads.
#include "plugins/nn/attention/query_piece.hpp"

#include <algorithm>

#define HWY_TARGET_INCLUDE "plugins/nn/attention/query_piece.cpp"
#include "plugins/common/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

using fused::QueryPiece;

constexpr float hidden_score = -__builtin_inff();

/// A block that reaches past the end repeats the last row.
struct RowBlock {
  HWY_INLINE RowBlock(const Matrix<float>& matrix, int64_t first, int64_t count) {
    for (int64_t j = 0; j < lanes; ++j) rows[j] = matrix.data + std::min(first + j, count - 1) * matrix.row_stride;
  }

  const float* rows[lanes];
};

/// One head's share of a block's rows.
HWY_INLINE void fetch_rows(const QueryPiece& p, const Matrix<float>& matrix, int64_t width, int64_t first,
                           int64_t head) {
  if (matrix.data == nullptr) return;
  for (int64_t j = first + head; j < std::min(first + lanes, p.count); j += std::ssize(p.heads)) {
    for (int64_t i = 0; i < width; i += 16) __builtin_prefetch(matrix.data + j * matrix.row_stride + i, 0, 2);
  }
}

/// Lane j is the sum of vector j.
HWY_INLINE Vec sums_of(Vec (&vectors)[lanes]) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t count = lanes / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (int64_t j = 0; j < count; ++j) {
      const Vec low = vectors[2 * j];
      const Vec high = vectors[2 * j + 1];
      vectors[j] = hn::ConcatEven(df, high, low) + hn::ConcatOdd(df, high, low);
    }
  }
#endif
  return vectors[0];
}

HWY_INLINE Vec dot_products(const RowBlock& keys, const float* query, int64_t width) {
  Vec products[lanes];
#pragma GCC unroll 16
  for (Vec& product : products) product = zeros();
  for_vectors(width, [&](int64_t i, auto part) HWY_ATTR {
    const Vec terms = part.load(query + i);
#pragma GCC unroll 16
    for (int64_t j = 0; j < lanes; ++j) products[j] = hn::MulAdd(part.load(keys.rows[j] + i), terms, products[j]);
  });
  return sums_of(products);
}

/// Turns scores, which are padded to whole vectors, into weights. Writes their sum and the top score.
HWY_INLINE void weigh_scores(float* scores, int64_t count, float* sum_and_top) {
  Vec tops = splat(hidden_score);
  for (int64_t j = 0; j < count; j += lanes) tops = hn::Max(tops, load(scores + j));
  const float top = max_of(tops);
  const Vec shift = splat(top == hidden_score ? 0 : top);
  Vec sum = zeros();
  for (int64_t j = 0; j < count; j += lanes) {
    const Vec weights = exp_bounded(load(scores + j) - shift);
    store(weights, scores + j);
    sum += weights;
  }
  sum_and_top[0] = sum_of(sum);
  sum_and_top[1] = top;
}

HWY_INLINE void add_weighed(const RowBlock& values, const float* weights, int64_t width, float* sums) {
  for_vectors(width, [&](int64_t i, auto part) HWY_ATTR {
    Vec chains[] = {part.load(sums + i), zeros()};
#pragma GCC unroll 16
    for (int64_t j = 0; j < lanes; ++j) {
      chains[j % 2] = hn::MulAdd(part.load(values.rows[j] + i), splat(weights[j]), chains[j % 2]);
    }
    part.store(chains[0] + chains[1], sums + i);
  });
}

void attend(const QueryPiece& given) {
  const QueryPiece p = given;
  const int64_t heads = std::ssize(p.heads);
  HWY_ALIGN float weights[QueryPiece::max_heads][QueryPiece::max_keys];
  for_vectors(p.count, [&](int64_t first, auto part) HWY_ATTR {
    const RowBlock keys(p.keys, first, p.count);
    for (int64_t h = 0; h < heads; ++h) {
      fetch_rows(p, p.values, p.value_width, first, h);
      const float* mask = p.heads[h].mask;
      const Vec bias = mask == nullptr ? zeros() : p.mask_varies ? part.load(mask + first) : splat(*mask);
      const Vec scores = hn::MulAdd(dot_products(keys, p.heads[h].query, p.width), splat(p.scale), bias);
      store(part.pad(scores, hidden_score), weights[h] + first);
    }
  });
  for (int64_t h = 0; h < heads; ++h) {
    std::fill_n(p.heads[h].sums, p.value_width, 0.0F);
    weigh_scores(weights[h], p.count, p.heads[h].sums + p.value_width);
  }
  for (int64_t first = 0; first < p.count; first += lanes) {
    const RowBlock values(p.values, first, p.count);
    for (int64_t h = 0; h < heads; ++h) {
      fetch_rows(p, p.next_keys, p.width, first, h);
      add_weighed(values, weights[h] + first, p.value_width, p.heads[h].sums);
    }
  }
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::fused {

void attend_to_piece(const QueryPiece& piece) { TENON_DISPATCH(attend)(piece); }

}  // namespace tenon::fused
#endif
