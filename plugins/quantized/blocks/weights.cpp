#include "plugins/quantized/blocks/weights.hpp"

#include <algorithm>
#include <cstring>

#include "plugins/common/thread_work.hpp"
#include "tenon/sdk/half.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

/// Exchanges the bits under `mask` with those `distance` above them.
constexpr uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t different = (word ^ (word >> distance)) & mask;
  return word ^ different ^ (different << distance);
}

/// A row of words from 4-bit codes that lie two to a byte.
void pack_nibble_pairs(const BlockSource& source, int64_t first, int64_t column, int64_t columns,
                       uint32_t* __restrict words) {
  for (int64_t j = 0; j < columns; ++j) std::memcpy(words + j, source.codes.at(first / 2, column + j), sizeof *words);
  const uint32_t reversed = source.high_first ? 0x0F0F0F0F : 0;
  for (int64_t j = 0; j < columns; ++j)
    words[j] = swap_bits(swap_bits(swap_bits(words[j], reversed, 4), 0x0000FF00, 8), 0x00F000F0, 4);
}

/// Adds row i of the codes to a row of words, from bit `position` on.
void pack_code_row(const BlockSource& source, int64_t i, int64_t column, int64_t columns, int position,
                   uint32_t* __restrict words) {
  const auto place = static_cast<int>(i % source.codes_per_byte);
  const int from = source.bits * (source.high_first ? source.codes_per_byte - 1 - place : place);
  const uint32_t mask = (1U << source.bits) - 1;
  const uint8_t* codes = source.codes.at(i / source.codes_per_byte, column);
  const int64_t stride = source.codes.column_stride;
  const uint32_t shift = source.code_shift;
  if (stride == 1) {
    for (int64_t j = 0; j < columns; ++j) words[j] |= (((codes[j] >> from) + shift) & mask) << position;
  } else {
    for (int64_t j = 0; j < columns; ++j) words[j] |= (((codes[j * stride] >> from) + shift) & mask) << position;
  }
}

void pack_block(const BlockSource& source, const BlockFormat& format, int64_t block, int64_t column, int64_t width,
                uint32_t* words) {
  const int64_t columns = std::min(width, format.n - column);
  const int per_word = 32 / format.bits;
  std::fill_n(words, format.block_rows() * width, 0);
  for (int64_t row = 0; row < format.code_rows(); ++row, words += width) {
    const int64_t first = block * format.block_size + row * per_word;
    if (source.codes_per_byte == 2 && first + per_word <= format.k) {
      pack_nibble_pairs(source, first, column, columns, words);
      continue;
    }
    for (int i = 0; i < per_word && first + i < format.k; ++i)
      pack_code_row(source, first + i, column, columns, i % 4 * 8 + i / 4 * 4, words);
  }
  const auto shared_zero = static_cast<float>(format.zero_point - source.code_shift);
  for (int64_t j = 0; j < columns; ++j) {
    const float scale = *source.scales.at(block, column + j);
    words[j] = bit_cast<uint32_t>(scale);
    if (format.has_offsets)
      words[width + j] = bit_cast<uint32_t>(scale * (shared_zero - *source.zero_points.at(block, column + j)));
  }
}

}  // namespace

void pack_blocks(const BlockSource& source, const BlockFormat& format, int32_t* packed) {
  const int64_t width = strip_columns();
  const int64_t block_words = format.block_rows() * width;
  const int64_t grain = ceil_div(min_thread_elements, format.k * width + 1);
  parallel_for(ceil_div(format.n, width), grain, [&](int64_t begin, int64_t end) {
    auto* words = reinterpret_cast<uint32_t*>(packed) + begin * format.blocks() * block_words;
    for (int64_t strip = begin; strip < end; ++strip) {
      for (int64_t block = 0; block < format.blocks(); ++block, words += block_words)
        pack_block(source, format, block, strip * width, width, words);
    }
  });
}

}  // namespace tenon
