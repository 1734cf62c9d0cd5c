#include "core/compile/differentiate.hpp"

#include <unordered_set>
#include <utility>

#include "core/run/call.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

/// Gradients belong to floats, and to *codes*: the integers that an op with a surrogate gradient makes of floats, as a
/// quantizer does, and those computed from them. The gradient of a code is float32.
constexpr DType code_gradient_type = DType::float32;

bool is_float(const Value& value) { return floats.contains(value.type.dtype()); }

/// Whether an operand may be a code. An index, say, is none even if a quantizer made it.
bool admits_codes(const Node& node, const Parameter& parameter) {
  return node.op->has(TENON_OP_SURROGATE_GRADIENT) || parameter.types.contains(code_gradient_type);
}

/// Whether input i gives its type to an output, so that the op would compute the same on floats.
bool sets_output_type(const Node& node, size_t i) {
  const std::string& variable = node.op->input(i).type_variable;
  const auto has_variable = [&](const Parameter& output) { return output.type_variable == variable; };
  return !variable.empty() && std::ranges::any_of(node.op->outputs, has_variable);
}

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
  bool needs(const Node& node, size_t i) const {
    if (!node.reads(i) || !active_.contains(node.inputs[i])) return false;
    return is_float(*node.inputs[i]) || i >= node.input_count || admits_codes(node, node.op->input(i));
  }

  bool needs_code(const Node& node, size_t i) const { return needs(node, i) && !is_float(*node.inputs[i]); }

  /// The nodes that lie between the xs and the ys, in order. A value is active if it is a float or a code that depends
  /// on an x.
  std::vector<Node*> find_active_nodes() {
    std::vector<Node*> roots;
    for (Value* y : ys_) roots.push_back(y != nullptr ? ir::current(y)->producer : nullptr);
    active_.clear();
    for (const Value* x : xs_) {
      if (x != nullptr && is_float(*x)) active_.insert(x);
    }
    std::vector<Node*> nodes;
    for (Node* node : emitter_.graph().ancestors_in_order(roots)) {
      if (activate_outputs(*node)) nodes.push_back(node);
    }
    return nodes;
  }

  /// Returns whether any output is active because of an input.
  bool activate_outputs(const Node& node) {
    bool depends = false;
    bool makes_codes = node.op->has(TENON_OP_SURROGATE_GRADIENT);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      depends = depends || needs(node, i);
      makes_codes = makes_codes || needs_code(node, i);
    }
    bool is_active = false;
    for (size_t i = 0; depends && i < node.outputs.size(); ++i) {
      const Value* output = node.outputs[i];
      if (output == nullptr || output->type.dtype() == DType::boolean) continue;
      if (!is_float(*output) && !(makes_codes && admits_codes(node, node.op->output(i)))) continue;
      active_.insert(output);
      is_active = true;
    }
    return is_active;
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
    Values output_gradients;
    for (const Value* output : node.outputs) output_gradients.push_back(take_gradient(output));
    if (std::none_of(output_gradients.begin(), output_gradients.end(), std::identity())) return;
    const Emitter::Agent outer = std::exchange(emitter_.agent, {node.origin, node.random_id});
    if (computes_on_codes(node)) {
      propagate_on_floats(node, output_gradients);
    } else {
      propagate_by_rule(node, output_gradients);
    }
    emitter_.agent = outer;
  }

  /// That of an x stays, to be a result.
  Value* take_gradient(const Value* value) {
    const bool is_result = value != nullptr && wanted_.contains(value);
    return is_result ? gradients_[value] : std::exchange(gradients_[value], nullptr);
  }

  bool computes_on_codes(const Node& node) const {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!needs_code(node, i)) continue;
      require(!node.has_bodies(), "a gradient cannot pass through the quantized value '", node.inputs[i]->name,
              "' into a branch or a loop; dequantize it outside");
      if (sets_output_type(node, i)) return true;
    }
    return false;
  }

  /// Rules are written for floats, so the node is differentiated as its twin on floats.
  void propagate_on_floats(const Node& node, const Values& output_gradients) {
    Node twin = node;
    for (size_t i = 0; i < node.input_count; ++i) {
      if (node.inputs[i] == nullptr || !sets_output_type(node, i)) continue;
      twin.inputs[i] = emitter_.cast(node.inputs[i], code_gradient_type);
    }
    Values xs;
    for (size_t i = 0; i < node.input_count; ++i) xs.push_back(needs(node, i) ? twin.inputs[i] : nullptr);
    const Values found = differentiate(emitter_, emitter_.emit(std::move(twin)), output_gradients, xs);
    for (size_t i = 0; i < found.size(); ++i) {
      if (found[i] != nullptr) add(node.inputs[i], found[i]);
    }
  }

  void propagate_by_rule(const Node& node, const Values& output_gradients) {
    const Callback<TenonRule>& rule = node.op->rules[TENON_RULE_GRADIENT];
    require(static_cast<bool>(rule), "no pack has a gradient rule for this op");
    const std::vector<TenonValue*> handles(output_gradients.begin(), output_gradients.end());
    std::vector<uint8_t> needed;
    for (size_t i = 0; i < node.inputs.size(); ++i) needed.push_back(needs(node, i) ? 1 : 0);
    const Values results = emitter_.apply(rule, node, needed.size(), false, handles.data(), needed.data());
    for (size_t i = 0; i < needed.size(); ++i) {
      if (needed[i] != 0) add(node.inputs[i], fitted(node, i, results[i]));
    }
  }

  /// What a rule gave for input i, in that input's shape and type.
  Value* fitted(const Node& node, size_t i, Value* gradient) {
    Value* input = node.inputs[i];
    const std::string name = i < node.input_count ? node.op->input(i).name : input->name;
    require(gradient != nullptr, "the rule gives no gradient for its input ", name);
    if (i < node.input_count && node.op->input(i).has(TENON_PARAM_BROADCAST) && !same_shape(*gradient, *input)) {
      gradient = emitter_.emit_role("sum_like", {gradient, input});
    }
    if (!is_float(*input)) return emitter_.cast(gradient, code_gradient_type);
    if (!gradient->type.is_sequence()) gradient = emitter_.cast(gradient, input->type.dtype());
    require(is_compatible(gradient->type, input->type), "the gradient of its input ", name, " is ", gradient->type,
            ", but ", input->type, " is expected");
    return gradient;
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
  const std::unordered_set<const Value*> wanted_{xs_.begin(), xs_.end()};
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
