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

  /// Calls f(line, width) for groups of up to `max_width` lines that lie side by side, on the host's threads.
  template <class F>
  void for_groups(int64_t max_width, const F& f) const {
    parallel_for(count(), grain(1), [&](int64_t begin, int64_t end) {
      for (int64_t line = begin, width = 0; line < end; line += width) {
        width = std::min({max_width, end - line, stride - line % stride});
        f(line, width);
      }
    });
  }

  int64_t outer;
  int64_t length;
  int64_t stride;  // between the elements of a line
};

}  // namespace tenon
