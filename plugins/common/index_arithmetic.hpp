// Shorthand for rules that compute with sizes and positions.
#pragma once

#include "tenon/sdk/arithmetic.hpp"

namespace tenon {

inline constexpr TypeSet index_types = DType::int32 | DType::int64;

/// The size of one axis, as a vector of one element.
inline Value axis_size(Value x, int64_t axis) {
  return shape_of(x, axis, axis == -1 || axis >= max_rank ? max_rank : axis + 1);
}

inline Value as_scalar(Value x) { return reshape(x, ints({})); }
inline Value as_vector(Value x) { return reshape(x, ints({-1})); }

/// 0, 1, ..., count - 1, where `count` has one element.
inline Value iota(Value count) {
  return emit("Range", {scalar(DType::int64, 0), as_scalar(count), scalar(DType::int64, 1)});
}

/// A vector, followed by `trailing` axes of size 1.
inline Value along_axis(Value vector, int trailing) {
  Ints axes;
  for (int axis = 1; axis <= trailing; ++axis) axes.push_back(axis);
  return axes.empty() ? vector : unsqueeze(vector, axes);
}

inline Value gather(Value data, Value indices, int64_t axis = 0) {
  return emit("Gather", {data, indices}, {{"axis", axis}});
}

/// The inverse of gather: sums the slices of `updates` into zeros of the shape of `like`.
inline Value gather_grad(Value updates, Value indices, Value like, int64_t axis = 0) {
  return emit("ai.tenon.GatherGrad", {updates, indices, like}, {{"axis", axis}});
}

/// Gives quantized numbers that passed through a float type their own again, and keeps their gradient.
inline Value cast_codes(Value x, DType dtype) {
  return x.dtype() == dtype ? x : emit("ai.tenon.CastCodes", {x}, {{"to", dtype}});
}

/// The gradient of any op that only copies elements of x. `move` applies the op to the positions of those elements.
template <class F>
Value gradient_by_positions(Value x, Value y_gradient, F move) {
  const Value positions = move(reshape(iota(emit("Size", {x})), shape_of(x)));
  return reshape(gather_grad(as_vector(y_gradient), as_vector(positions), as_vector(x)), shape_of(x));
}

}  // namespace tenon
