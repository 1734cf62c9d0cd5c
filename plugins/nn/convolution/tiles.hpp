// The inner product of convolution. Its left side is never copied: each row is a list of pointers into the image.
#pragma once

#include <functional>
#include <span>

#include "plugins/nn/convolution/methods.hpp"

namespace tenon {

/// y = activation(a filter + bias + residual). Row i of a consists of `segments` runs of `depth` floats, of which run s
/// starts at sources[s * rows + i] + offset.
struct IndirectProduct {
  int64_t rows;
  int64_t columns;
  int64_t segments;
  int64_t depth;
  const float* const* sources;
  int64_t offset;
  const float* filter;  // as pack_matrix() lays it out
  float* y;
  int64_t stride;                      // between the rows of y, and of the residual
  const float* next_filter = nullptr;  // is fetched ahead
  const float* bias = nullptr;
  const float* residual = nullptr;
  ConvActivation activation = {};
};

/// Row counts that are multiples of this run fastest.
inline constexpr int64_t conv_tile_rows = 6;

/// On the calling thread.
void multiply_indirect(const IndirectProduct& product);

/// sums += a' b, where row t of a starts at sources[t] + offset, and b is packed and has `terms` rows.
struct IndirectOuterProducts {
  int64_t rows;
  int64_t columns;
  int64_t terms;
  const float* const* sources;
  int64_t offset;
  const float* packed;
  float* sums;
  int64_t stride;  // between the rows of the sums
};

/// On the calling thread.
void add_indirect_outer_products(const IndirectOuterProducts& products);

/// In place, on some channels of the listed pixels of y, leaving out those that are negative.
void activate_pixels(const ConvActivation& activation, float* y, int64_t stride, std::span<const int64_t> pixels,
                     Span channels);

/// In place, on `rows` rows of `columns` floats that are `stride` apart.
void activate(const ConvActivation& activation, float* data, int64_t rows, int64_t columns, int64_t stride);

/// Calls part(rows, columns) in parallel, on a grid of blocks of a product that takes `work` multiplications.
/// Dividing the rows keeps an image in the same core's cache from layer to layer, but then all threads load all
/// filters.
void split_product(int64_t rows, int64_t columns, int64_t work, bool by_columns,
                   const std::function<void(Span, Span)>& part);

/// The end of the next of the equal blocks, of at most `limit` rows, into which `rows` is cut.
inline int64_t block_end(Span rows, int64_t limit) {
  const int64_t blocks = (rows.size() + limit - 1) / limit;
  const int64_t tiles = (rows.size() + conv_tile_rows - 1) / conv_tile_rows;
  return std::min(rows.begin + (tiles + blocks - 1) / blocks * conv_tile_rows, rows.end);
}

}  // namespace tenon
