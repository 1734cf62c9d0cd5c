// Small things that this pack's rules share.
#pragma once

#include <string>

#include "plugins/common/op_name.hpp"
#include "plugins/common/patterns.hpp"

namespace tenon {

/// The type in which an expansion keeps its inner values, so that they neither overflow nor round early.
inline DType working_type(DType dtype) {
  return halves.contains(dtype) || dtype == DType::float32 ? DType::float32 : DType::float64;
}

/// A copy of a node with another input i.
inline Value emit_with_input(const Node& node, int i, Value input) {
  Values inputs = node.inputs();
  inputs.resize(std::max(node.input_count(), i + 1));
  inputs[i] = input;
  return emit(qualified_name(node), inputs, node.attributes());
}

}  // namespace tenon
