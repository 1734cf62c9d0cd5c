#include "core/compile/differentiate.hpp"

#include <unordered_set>
#include <utility>

#include "core/run/call.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

class Backward {
 public:
  Backward(Emitter& emitter, const Values& ys, const Values& xs) : emitter_(emitter), ys_(ys), xs_(xs) {
    while (expand_ruleless(find_active_nodes())) continue;
  }

  Values run(const Values& y_gradients) {
    const std::vector<Node*> nodes = find_active_nodes();
    for (size_t i = 0; i < ys_.size(); ++i) {
      if (y_gradients[i] != nullptr && active_.contains(ir::current(ys_[i]))) add(ir::current(ys_[i]), y_gradients[i]);
    }
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      within([&] { return "the gradient of " + describe(**node); }, [&] { propagate(**node); });
    }
    Values results;
    for (Value* x : xs_) results.push_back(std::exchange(gradients_[x], nullptr));
    return results;
  }

 private:
  bool needs(const Node& node, size_t i) const { return node.reads(i) && active_.contains(node.inputs[i]); }

  /// The nodes that lie between the xs and the ys, in order. A value is active if it is a float that depends on an x.
  std::vector<Node*> find_active_nodes() {
    std::vector<Node*> roots;
    for (Value* y : ys_) roots.push_back(y != nullptr ? ir::current(y)->producer : nullptr);
    active_.clear();
    const auto activate = [&](const Value* value) {
      return value != nullptr && floats.contains(value->type.dtype()) && active_.insert(value).second;
    };
    std::for_each(xs_.begin(), xs_.end(), activate);
    std::vector<Node*> nodes;
    for (Node* node : emitter_.graph().ancestors_in_order(roots)) {
      bool depends = false;
      for (size_t i = 0; i < node->inputs.size(); ++i) depends = depends || needs(*node, i);
      if (depends && std::count_if(node->outputs.begin(), node->outputs.end(), activate) > 0) nodes.push_back(node);
    }
    return nodes;
  }

  /// An op without a rule gets its gradient from its expansion.
  bool expand_ruleless(const std::vector<Node*>& nodes) {
    bool changed = false;
    for (Node* node : nodes) {
      if (node->op->rules[TENON_RULE_GRADIENT] || !node->op->rules[TENON_RULE_EXPANSION]) continue;
      within([&] { return describe(*node); },
             [&] {
               require(++expansions_[node->origin.get()] < max_expansions, "its expansion never ends");
               emitter_.expand_in_place(*node);
             });
      changed = true;
    }
    return changed;
  }

  void propagate(const Node& node) {
    std::vector<TenonValue*> output_gradients;
    for (const Value* output : node.outputs) output_gradients.push_back(std::exchange(gradients_[output], nullptr));
    if (std::none_of(output_gradients.begin(), output_gradients.end(), std::identity())) return;
    const Callback<TenonRule>& rule = node.op->rules[TENON_RULE_GRADIENT];
    require(static_cast<bool>(rule), "no pack has a gradient rule for this op");

    std::vector<uint8_t> needed;
    for (size_t i = 0; i < node.inputs.size(); ++i) needed.push_back(needs(node, i) ? 1 : 0);
    const Values results = emitter_.apply(rule, node, needed.size(), false, output_gradients.data(), needed.data());
    const Emitter::Agent outer = std::exchange(emitter_.agent, {node.origin, node.stream});
    for (size_t i = 0; i < needed.size(); ++i) {
      if (needed[i] == 0) continue;
      Value* input = node.inputs[i];
      const std::string name = i < node.input_count ? node.op->input(i).name : input->name;
      require(results[i] != nullptr, "the rule gives no gradient for its input ", name);
      Value* gradient = results[i];
      if (i < node.input_count && node.op->input(i).has(TENON_PARAM_BROADCAST) && !same_shape(*gradient, *input)) {
        gradient = emitter_.emit_role("sum_like", {gradient, input});
      }
      if (!gradient->type.is_sequence()) gradient = emitter_.cast(gradient, input->type.dtype());
      require(is_compatible(gradient->type, input->type), "the gradient of its input ", name, " is ", gradient->type,
              ", but ", input->type, " is expected");
      add(input, gradient);
    }
    emitter_.agent = outer;
  }

  static bool same_shape(const Value& a, const Value& b) {
    return a.type.rank() >= 0 && b.type.rank() >= 0 && a.type.dims() == b.type.dims();
  }

  void add(Value* value, Value* gradient) {
    gradient = emitter_.local(gradient);
    Value*& sum = gradients_[value];
    sum = sum == nullptr ? gradient
                         : emitter_.emit_role(value->type.is_sequence() ? "sequence_add" : "add", {sum, gradient});
    learn(*sum, value->type);
  }

  static constexpr int max_expansions = 10000;  // for one node of the model

  Emitter& emitter_;
  const Values& ys_;
  const Values& xs_;
  std::unordered_set<const Value*> active_;
  std::unordered_map<const Value*, Value*> gradients_;
  std::unordered_map<const ir::Origin*, int> expansions_;
};

}  // namespace

Values differentiate(Emitter& emitter, Values ys, const Values& y_gradients, Values xs) {
  for (Values* values : {&ys, &xs}) {
    for (Value*& value : *values) value = emitter.local(value);
  }
  return Backward(emitter, ys, xs).run(y_gradients);
}

Value* zeros_like(Emitter& emitter, Value* value) {
  return emitter.emit_role(value->type.is_sequence() ? "sequence_zeros_like" : "zeros_like", {value});
}

}  // namespace tenon
