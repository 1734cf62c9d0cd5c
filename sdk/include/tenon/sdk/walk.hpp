// One loop for broadcasting, transposes, slices and reductions.
#pragma once

#include <array>
#include <cstddef>

#include "tenon/sdk/shape.hpp"

namespace tenon {

/// Visits the positions of a shape in row-major order, with each position's offset in N strided operands. Axes that
/// all operands step through evenly are merged, so that the innermost runs are as long as they can be.
template <size_t N>
class Walk {
 public:
  using Offsets = std::array<int64_t, N>;

  Walk(const Shape& shape, const std::array<Strides, N>& strides) : count_(shape.product()) {
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      bool merges = rank_ > 0;
      for (size_t k = 0; merges && k < N; ++k) merges = strides[k][axis] == steps_[rank_ - 1][k] * sizes_[rank_ - 1];
      if (merges) {
        sizes_[rank_ - 1] *= shape[axis];
        continue;
      }
      for (size_t k = 0; k < N; ++k) steps_[rank_][k] = strides[k][axis];
      sizes_[rank_++] = shape[axis];
    }
  }

  int64_t count() const { return count_; }
  /// Operand k's stride within a run.
  int64_t inner_stride(size_t k) const { return steps_[0][k]; }

  /// Calls f(offsets, length) for each run within positions [begin, end).
  template <class F>
  void runs(int64_t begin, int64_t end, F&& f) const {
    if (begin >= end) return;
    int64_t index[max_rank] = {};
    Offsets at = {};
    int64_t rest = begin;
    for (int axis = 0; rest > 0; rest /= sizes_[axis++]) {
      index[axis] = rest % sizes_[axis];
      advance(at, axis, index[axis]);
    }
    while (true) {
      const int64_t length = std::min(sizes_[0] - index[0], end - begin);
      f(static_cast<const Offsets&>(at), length);
      if ((begin += length) == end) return;
      advance(at, 0, -index[0]);
      index[0] = 0;
      int axis = 1;
      for (; ++index[axis] == sizes_[axis]; index[axis++] = 0) advance(at, axis, 1 - sizes_[axis]);
      advance(at, axis, 1);
    }
  }

 private:
  void advance(Offsets& at, int axis, int64_t positions) const {
    for (size_t k = 0; k < N; ++k) at[k] += steps_[axis][k] * positions;
  }

  int64_t count_;
  int rank_ = 0;
  int64_t sizes_[max_rank] = {1};  // innermost first
  Offsets steps_[max_rank] = {};
};

}  // namespace tenon
