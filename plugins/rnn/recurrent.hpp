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

}  // namespace tenon
