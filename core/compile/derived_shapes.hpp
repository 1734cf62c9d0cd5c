// The shapes of a node that has no shape rule, from the nodes that it stands for.
#pragma once

#include "core/compile/emitter.hpp"
#include "core/run/call.hpp"

namespace tenon {

/// Lowers those nodes in a graph of their own, for each call's types. Their shape rules then also check the operands.
class DerivedShapes {
 public:
  /// Emits what the node stands for, and returns its outputs.
  using Lowering = std::function<Values(Emitter&, const ir::Node&, const Values& inputs)>;

  DerivedShapes(const Context& context, const ir::Node& node, Lowering lowering);
  void operator()(TenonCall& handle) const;

 private:
  bool infer(Call& call, const std::vector<Tensor>& known) const;

  std::shared_ptr<const Context> context_;
  std::vector<Tensor> constants_;  // the node's small ones, by input
  Lowering lowering_;
};

/// The Lowering of an op's expansion.
Values lower_expansion(Emitter& emitter, const ir::Node& node, const Values& inputs);

}  // namespace tenon
