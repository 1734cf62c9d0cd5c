// What the recurrent ops' gradient rule and their rewrites share.
#pragma once

#include "plugins/rnn/layer.hpp"

namespace tenon {

/// A node as the operands and attributes of ai.tenon.Recurrent.
struct Recurrent {
  explicit Recurrent(const Node& node) : inputs(node.inputs()), attributes(node.attributes()) {
    inputs.resize(p_input + 1);
    if (node.domain() == "ai.tenon") return;
    set({"cell", node.op_type()});
    if (node.allows_bf16()) set({"bf16", 1});
  }

  void set(const Attribute& attribute) {
    std::erase_if(attributes, [&](const Attribute& other) { return other.name() == attribute.name(); });
    attributes.push_back(attribute);
  }

  Values emit() const { return tenon::emit(tape_output + 1, "ai.tenon.Recurrent", inputs, attributes); }

  Values inputs;
  Attributes attributes;
};

/// Whether a backward node reads the tape, and so relies on the node's layouts.
inline bool has_backward(const Node& node) {
  return node.output(tape_output) && node.output(tape_output).use_count() > 0;
}

/// The outputs of a recurrent node from its inputs, as Scans of standard ops. X has a further first axis, with a part
/// for each direction, as its gradient does. Second derivatives are taken of this.
Values recurrent_formula(const AttributeReader& node, CellKind kind, const Values& inputs);

}  // namespace tenon
