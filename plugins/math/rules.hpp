// Small things that this pack's rules share.
#pragma once

#include <string>

#include "plugins/common/patterns.hpp"

namespace tenon {

/// The type in which an expansion keeps its inner values, so that they neither overflow nor round early.
inline DType working_type(DType dtype) {
  return halves.contains(dtype) || dtype == DType::float32 ? DType::float32 : DType::float64;
}

/// The node's op, as emit() spells it.
inline std::string qualified_name(const Node& node) {
  return std::string(node.domain()).append(node.domain().empty() ? "" : ".").append(node.op_type());
}

/// A copy of a node with another input i.
inline Value emit_with_input(const Node& node, int i, Value input) {
  Values inputs = node.inputs();
  inputs.resize(std::max(node.input_count(), i + 1));
  inputs[i] = input;
  return emit(qualified_name(node), inputs, node.attributes());
}

}  // namespace tenon
