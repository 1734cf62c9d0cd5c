// Types and arithmetic for values that may be tensors or sequences.
#pragma once

#include "plugins/common/index_arithmetic.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// What is known of a value that has one of two types. `what` names it if they have nothing in common.
Type either(const Type& a, const Type& b, const std::string& what);

/// The type with its rank, but no sizes.
Type without_sizes(Type type);

/// The type of the slices along a tensor's first axis.
Type slice_type(TypeView tensor);

Value zeros_of(Value like);

/// a + b for floats of the same shapes.
Handle add_values(TensorView a, TensorView b);

/// Joins tensors along one of their axes, or along a new one. `allocate` makes the result from its shape.
void join_tensors(const std::vector<TensorView>& parts, int64_t axis, bool new_axis,
                  const std::function<TensorView(const Shape&)>& allocate);

/// A Loop of a fixed number of trips. `trip` maps the trip's number and the states to the states and slices.
Values counted_loop(Value trips, const Values& states, const std::function<Values(Value, Values)>& trip);

/// A gradient runs a body again, and would draw other numbers than the forward pass did.
inline void refuse_random_body(const Node& node) {
  require((node.traits() & trait::random) == 0, "a body that draws random numbers cannot be differentiated");
}

}  // namespace tenon
