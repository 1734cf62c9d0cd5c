// What the gathers and scatters share.
#pragma once

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/common/rows.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// A node's `reduction`, in ONNX's or Graphcore's spelling.
Combine reduction_of(const AttributeReader& node);
/// ONNX's spelling.
const char* reduction_name(Combine combine);

/// Pairs each element of a list with the element of a table that has the same coordinates, but an index on one axis.
/// The indices broadcast to the list's shape and are never expanded: axes along which they stay the same become the
/// width of a row, or outer problems.
class ElementPairs {
 public:
  ElementPairs(const Prepare& p, const Shape& indices, const Shape& list, const Shape& table, int axis);

  int64_t rows() const { return pairs_.rows; }
  RowPairs operator()(const Call& call, TensorView indices, Negative negative = Negative::from_end) const;

 private:
  RowPairs pairs_{};
  int64_t axis_size_;
  int64_t axis_stride_ = 1;
  Scratch<int64_t> checked_;
  std::optional<Walk<2>> walk_;  // over the list's rows, for the index and the row at index 0; absent if they coincide
  Scratch<int64_t> positions_;
};

/// Refuses shapes that ElementPairs cannot pair.
void check_element_shapes(const Dims& indices, const Dims& list, const Dims& table, int axis);

/// GatherElements and ScatterElements, for indices that broadcast to the list's shape.
Value gather_broadcast(Value table, Value indices, Value list_shape, int64_t axis);
Value scatter_broadcast(Value table, Value indices, Value list, int64_t axis, Combine combine);

/// The indices as int64, after a check that they lie in [0, limit). `what` names them in the error.
inline Value check_range(Value indices, Value limit, const char* what) {
  return emit("ai.tenon.CheckRange", {indices, limit}, {{"what", what}});
}

/// A scatter node, for its gradient.
struct Scatter {
  int table_input;  // may be absent, where the table starts as the reduction's identity
  int list_input;
  bool splits_ties;  // whether equal maxima share the gradient, or each gets all of it
  std::function<Value(Value table)> gather;
  std::function<Value(Value table, Value list, Combine combine)> scatter;
};

void scatter_gradient(Gradient& g, const Scatter& node);

/// The simplification of a scatter whose inputs 0 and 2 hold values: a type that cannot be combined goes through one
/// that can.
Values widen_for_combining(Rule& r);

}  // namespace tenon
