// A tensor seen as the lines that run along one of its axes.
#pragma once

#include "tenon/pack.hpp"

namespace tenon {

struct Lines {
  Lines(const Shape& shape, int64_t signed_axis) {
    const int axis = normalize_axis(signed_axis, shape.size());
    outer = shape.product(0, axis);
    length = shape[axis];
    stride = shape.product(axis + 1);
  }

  int64_t count() const { return outer * stride; }
  /// Where a line starts, in this tensor or in one whose axis has another size.
  int64_t start(int64_t line) const { return start(line, length); }
  int64_t start(int64_t line, int64_t size) const { return line / stride * size * stride + line % stride; }
  /// How many lines pay for a thread, if an element takes `cycles`.
  int64_t grain(int64_t cycles) const { return ceil_div(16384, length * cycles + 1); }

  int64_t outer;
  int64_t length;
  int64_t stride;  // between the elements of a line
};

}  // namespace tenon
