// The arguments of rules that emit nodes.
#pragma once

#include "tenon/sdk/arithmetic.hpp"

namespace tenon {

/// The node that an expansion, a simplification or a rewrite is asked to replace. The rule returns the values that
/// stand for its outputs; the latter two return {} to decline.
class Rule : public Node {
 public:
  explicit Rule(TenonRuleCall* call) : Node(call->node), call_(call) {}

  /// Whether the graph is a training step.
  bool training() const { return call_->training != 0; }
  std::string_view device() const { return call_->device; }

  /// One of this pack's options.
  template <class T>
  T option(const char* name) const {
    auto found = detail::sized<TenonAttribute>();
    require(detail::host->option(call_->editor, name, &found) != 0, "the pack has no option '", name, "'");
    return detail::decode<T>(found);
  }

  /// Null if no pack offers it.
  template <class T>
  const T* service(const char* name) const {
    return static_cast<const T*>(detail::host->service(call_->editor, name));
  }

 protected:
  TenonRuleCall* call_;
};

/// The argument of a gradient rule, which calls set() or zero() for each input that needs a gradient. The host sums
/// the gradients of a value that is read several times, and undoes the broadcasting of `broadcasts` inputs.
///
/// A rule that needs saved values emits a forward op with more outputs, and replace()s the node's outputs by them.
class Gradient : public Rule {
 public:
  using Rule::Rule;

  /// False if no gradient flows into that output. At least one output has one.
  Value output_grad(int i) const { return i < output_count() ? Value(call_->output_gradients[i]) : Value(); }

  bool needs(int i) const { return i < operand_count() && call_->needed[i] != 0; }

  /// Ignored unless needs(i).
  void set(int i, Value gradient) const {
    if (needs(i)) call_->results[i] = gradient.handle();
  }

  /// The outputs do not change with input i, almost everywhere.
  void zero(int i) const {
    if (needs(i)) call_->needed[i] = 0;
  }

  /// Inputs and captures.
  int operand_count() const { return operand_count_; }

 private:
  int operand_count_ = input_count() + static_cast<int>(captures().size());
};

/// The rule of a step function, such as Floor.
inline void zero_gradient(Gradient& g) {
  for (int i = 0; i < g.operand_count(); ++i) g.zero(i);
}

}  // namespace tenon
