// What the losses' expansions share.
#pragma once

#include "tenon/pack.hpp"

namespace tenon {

/// What ai.tenon.Labels turns an ignored label into.
inline constexpr int64_t ignored_label = -1;

inline constexpr int64_t torch_ignore_index = -100;

/// x in a type that can hold the sum of a batch, which the 16-bit floats cannot.
inline Value widen(Value x) { return halves.contains(x.dtype()) ? cast(x, DType::float32) : x; }

inline Value sum(Value x) { return reduce("ReduceSum", x); }

/// The number of x's elements, in its own type.
inline Value count_of(Value x) { return cast(emit("Size", {x}), x.dtype()); }

/// A target of any number type, in the type and shape of `output`.
inline Value fit_target(Value target, Value output) {
  return cast(emit("ai.tenon.FitTarget", {target, output}), output.dtype());
}

/// Starts the schema of what a session file names as a loss or a metric; `role` is "loss:mse", say.
Op session_op(const Pack& pack, const char* op_type, const char* role);

/// The outputs of such an op. The host divides the sum by the weight, except for `reduction: sum`.
Values session_outputs(const Rule& node, Value total, Value weight);

/// Starts the schema of the op that makes a metric's result of its outputs for all batches.
Op result_op(const Pack& pack, const char* op_type, const char* role);

/// miss^gamma, for a node with the attribute `gamma`.
Value focal_factor(const Rule& node, Value miss);

/// Whether any of the values is computed from an output of that node.
bool depends_on(Values values, const Node& source);

/// A list attribute as a vector of that type; absent if the node does not give it.
Value vector_attribute(const Rule& node, const char* name, DType dtype);

/// Starts the schema of an ai.graphcore loss, with its `reduction`.
Op graphcore_loss(const Pack& pack, const char* op_type, TypeSet types = floats);

/// Applies that reduction. "Mean" divides by `count`.
Value graphcore_reduce(const Rule& node, Value losses, Value count);

}  // namespace tenon
