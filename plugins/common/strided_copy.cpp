#include "plugins/common/strided_copy.hpp"

#include <algorithm>
#include <cstring>

#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

using Axis = StridedCopy::Axis;

/// Both sides of a block stay in the L1 cache.
constexpr int64_t block_bytes = 8192;
/// A transposed block takes at least a whole cache line from each source row.
constexpr int64_t transposed_bytes = 128;
/// Less than this is copied faster than another thread starts.
constexpr int64_t thread_bytes = 65536;
/// Shorter rows do not repay a call to memcpy.
constexpr int64_t short_row = 8;

template <class T>
void copy_rows(std::byte* to_bytes, const std::byte* from_bytes, Axis rows, Axis columns) {
  const bool long_rows = columns.to == 1 && columns.size >= short_row;
  for (int64_t r = 0; r < rows.size; ++r) {
    T* to = reinterpret_cast<T*>(to_bytes) + r * rows.to;
    const T* from = reinterpret_cast<const T*>(from_bytes) + r * rows.from;
    if (long_rows && columns.from == 1) {
      std::memcpy(to, from, columns.size * sizeof(T));
    } else if (long_rows && columns.from == 0) {
      std::fill_n(to, columns.size, T{*from});
    } else {
      for (int64_t c = 0; c < columns.size; ++c) to[c * columns.to] = from[c * columns.from];
    }
  }
}

using Quad [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = uint32_t;

void transpose_4x4(uint32_t* to, int64_t to_stride, const uint32_t* from, int64_t from_stride) {
  const Quad a = *reinterpret_cast<const Quad*>(from);
  const Quad b = *reinterpret_cast<const Quad*>(from + from_stride);
  const Quad c = *reinterpret_cast<const Quad*>(from + 2 * from_stride);
  const Quad d = *reinterpret_cast<const Quad*>(from + 3 * from_stride);
  const Quad ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
  const Quad ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
  const Quad cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5);
  const Quad cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
  *reinterpret_cast<Quad*>(to) = __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5);
  *reinterpret_cast<Quad*>(to + to_stride) = __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7);
  *reinterpret_cast<Quad*>(to + 2 * to_stride) = __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5);
  *reinterpret_cast<Quad*>(to + 3 * to_stride) = __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7);
}

/// For 4-byte elements, with rows.from and columns.to both 1. The last squares of a ragged block overlap
/// their neighbours.
void transpose_words(std::byte* to_bytes, const std::byte* from_bytes, Axis rows, Axis columns) {
  if (rows.size < 4 || columns.size < 4) return copy_rows<uint32_t>(to_bytes, from_bytes, rows, columns);
  auto* to = reinterpret_cast<uint32_t*>(to_bytes);
  const auto* from = reinterpret_cast<const uint32_t*>(from_bytes);
  for (int64_t row = 0; row < rows.size; row += 4) {
    const int64_t r = std::min(row, rows.size - 4);
    for (int64_t column = 0; column < columns.size; column += 4) {
      const int64_t c = std::min(column, columns.size - 4);
      transpose_4x4(to + r * rows.to + c, rows.to, from + c * columns.from + r, columns.from);
    }
  }
}

/// The axes of over one element, with neighbours merged where both sides step through them evenly.
PerAxis<Axis> merged_axes(const Shape& box, const Strides& to, const Strides& from) {
  PerAxis<Axis> axes;
  for (int axis = 0; axis < box.size(); ++axis) {
    const Axis next{box[axis], to[axis], from[axis]};
    if (next.size == 1) continue;
    if (!axes.empty() && axes[-1].to == next.to * next.size && axes[-1].from == next.from * next.size) {
      axes[-1] = {axes[-1].size * next.size, next.to, next.from};
    } else {
      axes.push_back(next);
    }
  }
  return axes;
}

Axis take(PerAxis<Axis>& axes, int axis) {
  if (axes.empty()) return {};
  const Axis taken = axes[axis];
  axes.erase(axis);
  return taken;
}

}  // namespace

StridedCopy::StridedCopy(DType dtype, const Shape& box, const Placement& to, const Placement& from)
    : element_size_(size_of(dtype)), to_offset_(to.offset), from_offset_(from.offset) {
  if (box.product() == 0) return;
  PerAxis<Axis> axes = merged_axes(box, to.strides, from.strides);
  columns_ = take(axes, -1);
  contiguous_ = axes.empty() && columns_.to == 1 && columns_.from == 1;

  // A transposition pairs the axis that is written in order with the one that is read in order.
  const Axis* read_in_order = std::find_if(axes.begin(), axes.end(), [](Axis axis) { return axis.from == 1; });
  const bool transposes = columns_.from > 1 && read_in_order != axes.end();
  rows_ = take(axes, transposes ? static_cast<int>(read_in_order - axes.begin()) : -1);

  const int64_t least_rows = transposes ? std::min(rows_.size, transposed_bytes / element_size_) : 1;
  block_columns_ = std::min(columns_.size, block_bytes / element_size_ / least_rows);
  block_rows_ = std::min(rows_.size, block_bytes / element_size_ / block_columns_);
  dispatch_size(dtype, [&](auto zero) { copy_block_ = copy_rows<decltype(zero)>; });
  if (transposes && columns_.to == 1 && element_size_ == 4) copy_block_ = transpose_words;

  Shape counts;
  std::array<Strides, 4> steps;
  const auto add_axis = [&](int64_t count, const Walk<4>::Offsets& step) {
    counts.push_back(count);
    for (size_t k = 0; k < step.size(); ++k) steps[k].push_back(step[k]);
  };
  for (const Axis& axis : axes) add_axis(axis.size, {axis.to, axis.from, 0, 0});
  add_axis(ceil_div(rows_.size, block_rows_), {rows_.to * block_rows_, rows_.from * block_rows_, block_rows_, 0});
  add_axis(ceil_div(columns_.size, block_columns_),
           {columns_.to * block_columns_, columns_.from * block_columns_, 0, block_columns_});
  blocks_ = Walk<4>(counts, steps);
}

void StridedCopy::operator()(std::byte* to, const std::byte* from) const {
  const auto copy_blocks = [&](int64_t begin, int64_t end) {
    blocks_.runs(begin, end, [&](Walk<4>::Offsets at, int64_t length) {
      for (int64_t i = 0; i < length; ++i) {
        const Axis rows{std::min(block_rows_, rows_.size - at[2]), rows_.to, rows_.from};
        const Axis columns{std::min(block_columns_, columns_.size - at[3]), columns_.to, columns_.from};
        copy_block_(to + (to_offset_ + at[0]) * element_size_, from + (from_offset_ + at[1]) * element_size_, rows,
                    columns);
        for (size_t k = 0; k < at.size(); ++k) at[k] += blocks_.inner_stride(k);
      }
    });
  };
  const int64_t grain = thread_bytes / (block_rows_ * block_columns_ * element_size_);
  if (blocks_.count() <= grain) return copy_blocks(0, blocks_.count());
  parallel_for(blocks_.count(), grain, copy_blocks);
}

void copy_tensor(TensorView to, TensorView from) {
  if (to.raw() == from.raw() || to.count() == 0) return;
  parallel_for(static_cast<int64_t>(to.bytes()), thread_bytes,
               [&](int64_t begin, int64_t end) { std::memcpy(to.raw() + begin, from.raw() + begin, end - begin); });
}

void fill_tensor(TensorView to, const void* element) {
  if (to.count() == 0) return;
  if (element != nullptr) {
    return StridedCopy(to.dtype(), {to.count()}, {{1}}, {{0}})(to.raw(), static_cast<const std::byte*>(element));
  }
  parallel_for(static_cast<int64_t>(to.bytes()), thread_bytes,
               [&](int64_t begin, int64_t end) { std::memset(to.raw() + begin, 0, end - begin); });
}

}  // namespace tenon
