// A matrix of k x n weights that are quantized in blocks along k, and the layout in which the kernels read it.
//
// The columns are cut into strips, two vectors wide. A strip is a series of blocks, and a block is rows of 32-bit
// words, with a word for each column:
//
//   codes    4 of 8 bits, or 8 of 4 bits of which the first four are the low halves of the bytes
//   scales   one row of floats
//   offsets  one row of floats, if the zero points vary
//
//   weight = scale * level(code) + offset, where level(code) is code - zero_point or comes from a table
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "plugins/common/product.hpp"
#include "tenon/sdk/shape.hpp"

namespace tenon {

/// Blocks are a multiple of this long, which is a whole vector of activations.
inline constexpr int64_t block_granule = 16;

/// The columns of a strip on this processor.
int64_t strip_columns();

struct BlockFormat {
  int64_t blocks() const { return ceil_div(k, block_size); }
  int64_t code_rows() const { return block_size * bits / 32; }
  int64_t block_rows() const { return code_rows() + (has_offsets ? 2 : 1); }
  /// The words of the whole matrix.
  int64_t size() const { return (Dim(blocks()) * block_rows() * round_up(n, strip_columns())).raw(); }

  int64_t k = 0;
  int64_t n = 0;
  int64_t block_size = block_granule;
  int bits = 4;  // or 8
  int32_t zero_point = 0;
  bool has_offsets = false;
  std::optional<std::array<float, 16>> levels;
};

/// Weights as a file has them.
struct BlockSource {
  /// Element (i, j) is in row i and column j. If several codes share a byte, the row stride is 1 and counts bytes.
  Matrix<uint8_t> codes;
  int bits = 8;
  int codes_per_byte = 1;
  bool high_first = false;  // of two codes in a byte
  /// Added to signed codes to make them unsigned.
  int32_t code_shift = 0;
  /// Element (i, j) belongs to block i of column j. The zero points refer to the codes before their shift.
  Matrix<float> scales;
  Matrix<float> zero_points;
};

void pack_blocks(const BlockSource& source, const BlockFormat& format, int32_t* packed);

}  // namespace tenon
