#include "plugins/quantized/integers/weights.hpp"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "plugins/common/product.hpp"
#include "plugins/common/simd.hpp"
#include "plugins/common/thread_work.hpp"
#include "plugins/quantized/machine.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

/// 255 times the sum of the weights of one sign must fit in 16 bits.
constexpr int32_t max_weight_sum = 128;

enum RowKind { small_row, safe_row, large_row };

int32_t byte_of(int32_t word, int byte) { return static_cast<int8_t>(word >> (8 * byte)); }

/// Whether the pairs of `Count` rows of words can be added in 16 bits.
template <int Count>
bool fits_16_bits(const int32_t* rows, int64_t width) {
  int32_t largest = 0;
  for (const int first : {0, 2}) {
    for (int64_t j = 0; j < width; ++j) {
      int32_t sum = 0;
      int32_t size = 0;
#pragma GCC unroll 4
      for (int term = 0; term < 2 * Count; ++term) {
        const int32_t weight = byte_of(rows[term / 2 * width + j], first + term % 2);
        sum += weight;
        size += std::abs(weight);
      }
      largest = std::max(largest, size + std::abs(sum));
    }
  }
  return largest / 2 <= max_weight_sum;
}

/// Sorts a panel's rows by their kind.
void sort_rows(const PanelLayout& layout, int64_t words, int64_t width, int32_t* panel) {
  const std::vector<int32_t> rows(panel + layout.rows, panel + layout.positions);
  const bool saturates = simd_target() != SimdTarget::baseline;
  std::vector<RowKind> kinds(words, safe_row);
  for (int64_t word = 0; saturates && word < words; ++word) {
    if (word + 1 < words && fits_16_bits<2>(&rows[word * width], width)) {
      kinds[word] = small_row;
      kinds[++word] = small_row;
    } else if (!fits_16_bits<1>(&rows[word * width], width)) {
      kinds[word] = large_row;
    }
  }
  int64_t next[] = {0, std::ranges::count(kinds, small_row), words - std::ranges::count(kinds, large_row)};
  std::copy_n(next + safe_row, 2, panel + layout.ends);
  for (int64_t word = 0; word < words; ++word) {
    const int64_t row = next[kinds[word]]++;
    panel[layout.positions + row] = static_cast<int32_t>(word);
    std::copy_n(&rows[word * width], width, panel + layout.rows + row * width);
  }
}

int32_t zero_point_of(const ByteWeights& weights, int64_t column) {
  if (!weights.zero_points) return 0;
  return Bytes(weights.zero_points)[weights.zero_points.count() == 1 ? 0 : column];
}

/// That of the weights once they are signed.
int32_t signed_zero_point(const ByteWeights& weights, int64_t column) {
  return zero_point_of(weights, column) + weights.codes.shift() - 128;
}

/// Writes the rows of words of some columns, as signed bytes, into zeros.
void copy_rows(const ByteWeights& weights, const ByteShape& shape, Span columns, int64_t width, int32_t* rows) {
  const uint8_t flip = weights.codes.flip() ^ 0x80;
  const int64_t count = columns.size();
  if (!weights.are_filters) {
    for (int64_t i = 0; i < shape.channels; ++i) {
      const uint8_t* __restrict from = weights.codes.data + i * shape.n + columns.begin;
      auto* __restrict to = reinterpret_cast<uint32_t*>(rows) + i / 4 * width;
      for (int64_t j = 0; j < count; ++j) to[j] |= static_cast<uint32_t>(from[j] ^ flip) << (i % 4 * 8);
    }
    return;
  }
  const int64_t own_channels = shape.channels / shape.merged;
  const int64_t filter_size = own_channels * shape.taps;
  for (int64_t tap = 0, i = 0; tap < shape.taps; ++tap) {
    for (int64_t channel = 0; channel < shape.channels; ++channel, ++i) {
      const uint8_t* from =
          weights.codes.data + columns.begin * filter_size + channel % own_channels * shape.taps + tap;
      auto* to = reinterpret_cast<uint32_t*>(rows) + i / 4 * width;
      const auto put = [&](int64_t j, int32_t byte) { to[j] |= static_cast<uint32_t>(byte & 0xFF) << (i % 4 * 8); };
      if (shape.merged == 1) {
        for (int64_t j = 0; j < count; ++j) put(j, from[j * filter_size] ^ flip);
        continue;
      }
      for (int64_t j = 0; j < count; ++j) {
        const int64_t column = columns.begin + j;
        const bool is_own = column % shape.n * shape.merged / shape.n == channel / own_channels;
        put(j, is_own ? from[j * filter_size] ^ flip : signed_zero_point(weights, column));
      }
    }
  }
}

void pack_dense_panel(const ByteWeights& weights, const ByteShape& shape, Span columns, int64_t width, int32_t* panel) {
  const PanelLayout layout(shape, width);
  copy_rows(weights, shape, columns, width, panel + layout.rows);
  auto* __restrict sums = reinterpret_cast<uint32_t*>(panel + layout.sums);
  for (int64_t j = 0; j < columns.size(); ++j) {
    panel[j] = signed_zero_point(weights, columns.begin + j);
    sums[j] = static_cast<uint32_t>(-shape.k() * panel[j]);
  }
  for (const int32_t* row = panel + layout.rows; row < panel + layout.positions; row += width) {
    for (int64_t j = 0; j < width; ++j)
      sums[j] += byte_of(row[j], 0) + byte_of(row[j], 1) + byte_of(row[j], 2) + byte_of(row[j], 3);
  }
  if (!has_vnni()) sort_rows(layout, shape.words(), width, panel);
}

void pack_depthwise_panel(const ByteWeights& weights, const ByteShape& shape, Span columns, int64_t width,
                          int32_t* panel) {
  const PanelLayout layout(shape, width);
  for (int64_t j = 0; j < columns.size(); ++j) {
    const int64_t channel = columns.begin + j;
    int64_t sum = 0;
    for (int64_t tap = 0; tap < shape.taps; ++tap) {
      const int32_t weight = weights.codes[channel * shape.taps + tap] - zero_point_of(weights, channel);
      panel[layout.rows + tap * width + j] = weight & 0xFFFF;
      sum += weight;
    }
    panel[layout.sums + j] = static_cast<int32_t>(sum);
  }
}

}  // namespace

ByteShape with_wide_groups(const ByteShape& shape) {
  constexpr int64_t widest_vector = 16;
  if (shape.is_depthwise() || shape.n == 0) return shape;
  int64_t merged = std::max<int64_t>(widest_vector / shape.n, 1);
  while (shape.groups % merged != 0) --merged;
  return {.channels = shape.channels * merged,
          .n = shape.n * merged,
          .taps = shape.taps,
          .groups = shape.groups / merged,
          .merged = merged};
}

int64_t panel_count(const ByteShape& shape) {
  const int64_t width = packed_panel_width();
  return shape.is_depthwise() ? ceil_div(shape.groups, width) : shape.groups * ceil_div(shape.n, width);
}

int64_t packed_size(const ByteShape& shape) {
  return (Dim(PanelLayout(shape, packed_panel_width()).size) * panel_count(shape)).raw();
}

void pack_bytes(const ByteWeights& weights, const ByteShape& shape, int32_t* packed) {
  const int64_t width = packed_panel_width();
  const PanelLayout layout(shape, width);
  bool has_zero_points = false;
  for (int64_t column = 0; column < shape.columns() && !has_zero_points; ++column)
    has_zero_points = signed_zero_point(weights, column) != 0;
  parallel_for(panel_count(shape), ceil_div(min_thread_elements, shape.k() * width + 1),
               [&](int64_t begin, int64_t end) {
                 for (int64_t index = begin; index < end; ++index) {
                   int32_t* panel = packed + index * layout.size;
                   std::fill_n(panel, layout.size, 0);
                   const auto pack_panel = shape.is_depthwise() ? pack_depthwise_panel : pack_dense_panel;
                   pack_panel(weights, shape, panel_columns(shape, index, width), width, panel);
                   panel[layout.has_zero_points] = has_zero_points ? 1 : 0;
                 }
               });
}

}  // namespace tenon
