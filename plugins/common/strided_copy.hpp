// The one copy behind transposes, slices, concatenation, padding and broadcasting.
#pragma once

#include <cstddef>

#include "tenon/sdk/tensor_view.hpp"
#include "tenon/sdk/walk.hpp"

namespace tenon {

/// Where the elements of a box lie in a tensor. Both members count elements, and a stride may be 0 or negative.
struct Placement {
  /// The box starts at the tensor's first element.
  static Placement dense(const Shape& tensor) { return {row_major(tensor)}; }

  /// The same box, `positions` further along an axis.
  Placement shifted(int axis, int64_t positions) const { return {strides, offset + positions * strides[axis]}; }

  Strides strides;
  int64_t offset = 0;
};

/// Copies a box of elements, block by block and on all threads. It is planned once and run many times.
class StridedCopy {
 public:
  StridedCopy(DType dtype, const Shape& box, const Placement& to, const Placement& from);

  /// Whether both sides are one run of adjacent elements, so that a view could stand for the copy.
  bool contiguous() const { return contiguous_; }

  void operator()(std::byte* to, const std::byte* from) const;

  struct Axis {
    friend std::string to_text(const Axis& axis) { return std::to_string(axis.size); }

    int64_t size = 1;
    int64_t to = 1;
    int64_t from = 1;
  };

 private:
  using Block = void (*)(std::byte* to, const std::byte* from, Axis rows, Axis columns);

  int64_t element_size_;
  int64_t to_offset_;
  int64_t from_offset_;
  bool contiguous_ = false;
  Axis rows_;  // with columns_, the plane that is cut into blocks
  Axis columns_;
  int64_t block_rows_ = 1;
  int64_t block_columns_ = 1;
  Block copy_block_ = nullptr;
  Walk<4> blocks_{{0}, {{{0}, {0}, {0}, {0}}}};  // offsets in `to` and `from`, first row, first column
};

/// Copies all of `from` into `to`, unless they are the same memory.
void copy_tensor(TensorView to, TensorView from);

/// Sets every element to the bytes at `element`, or to zero.
void fill_tensor(TensorView to, const void* element = nullptr);

}  // namespace tenon
