// The vector kernel of attention with one query for each head: a few heads over one piece of the keys that they share.
#pragma once

#include <span>

#include "plugins/common/product.hpp"

namespace tenon::fused {

struct QueryPiece {
  /// A piece's keys and values fit the second cache, with the next piece's keys.
  static constexpr int64_t max_keys = 256;
  static constexpr int64_t max_heads = 8;

  struct Head {
    const float* query;
    const float* mask;  ///< or null
    /// Gets the values weighed by exp(score - top), then the sum of those weights, and then top, the largest score.
    float* sums;
  };

  std::span<const Head> heads;
  int64_t count, width, value_width;
  Matrix<float> keys, values;
  Matrix<float> next_keys;  ///< as many are fetched into the cache, unless its data is null
  float scale;
  bool mask_varies;  ///< from key to key
};

void attend_to_piece(const QueryPiece& piece);

}  // namespace tenon::fused
