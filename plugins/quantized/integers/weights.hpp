// The right side of a product of bytes, and the layouts in which the kernels read it.
//
// Each 32-bit word holds four neighbouring terms of a sum, as signed bytes. Without VNNI, x86 adds the products of
// bytes in pairs, which saturate at 16 bits, and a second multiplication widens them. So there, packing sorts the rows
// of words by their weights:
//
//   small    two neighbouring rows, whose pairs can also be added in 16 bits, and so are widened together
//   safe     no pair can saturate
//   large    the rest, which are multiplied twice, with half of their bytes each time
#pragma once

#include "plugins/common/window.hpp"
#include "plugins/quantized/integers/bytes.hpp"

namespace tenon {

/// Each of the groups has n columns, whose sums run over the taps and within these over the channels.
struct ByteShape {
  int64_t k() const { return taps * channels; }
  int64_t words() const { return ceil_div(k(), 4); }
  int64_t columns() const { return groups * n; }
  bool is_depthwise() const { return groups > 1 && channels == 1 && n == 1; }

  int64_t channels = 0;
  int64_t n = 0;
  int64_t taps = 1;
  int64_t groups = 1;
  /// Each group stands for so many of the convolution's, whose filters are 0 on each other's channels.
  int64_t merged = 1;
};

/// Merges groups that would leave most of a vector empty.
ByteShape with_wide_groups(const ByteShape& shape);

/// Where the parts of a panel start. It begins with a row of the zero points zb.
///
/// A depthwise panel has the same two first rows, and then for each tap a row of b - zb in the low 16 bits.
struct PanelLayout {
  PanelLayout(const ByteShape& shape, int64_t width)
      : sums(width),
        rows(2 * width),
        positions(rows + (shape.is_depthwise() ? shape.taps : shape.words()) * width),
        ends(positions + shape.words()),
        has_zero_points(ends + 2),
        size(round_up(has_zero_points + 1, width)) {}

  int64_t sums;             // a row of sum (b - zb)
  int64_t rows;             // the rows of words, the small ones first and the large ones last
  int64_t positions;        // for each of these, the word of a that it meets
  int64_t ends;             // of the small rows, and of the safe ones
  int64_t has_zero_points;  // whether any panel has a zb but 0
  int64_t size;
};

int64_t panel_count(const ByteShape& shape);

/// The columns that a panel holds. Each group starts a new one, unless the shape is depthwise.
inline Span panel_columns(const ByteShape& shape, int64_t panel, int64_t width) {
  const int64_t run = shape.is_depthwise() ? shape.groups : shape.n;
  const int64_t panels = ceil_div(run, width);
  const int64_t start = panel / panels * run;
  const int64_t first = start + panel % panels * width;
  return {first, std::min(first + width, start + run)};
}

/// The words that pack_bytes() writes.
int64_t packed_size(const ByteShape& shape);

struct ByteWeights {
  Bytes codes;
  /// [columns, channels, taps], as Conv has them; otherwise [channels, n].
  bool are_filters = false;
  /// None, one, or one for each column.
  TensorView zero_points;
};

void pack_bytes(const ByteWeights& weights, const ByteShape& shape, int32_t* packed);

}  // namespace tenon
