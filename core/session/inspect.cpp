#include "tenon/inspect.hpp"

#include "core/packs/schema.hpp"
#include "core/session/compilation.hpp"

namespace tenon {

Inspection inspect(const Model& model, const SessionOptions& options) {
  const ir::Graph& source = *model.ir().graph;
  Compilation compilation(source, make_context(options));
  compilation.context.goal = Context::Goal::save;
  const Registry& registry = *compilation.context.registry;
  const auto is_lowered = [&](const ir::Value* value) {
    return value == nullptr || value->is_constant() || compilation.bindings.contains(value);
  };
  const auto report = [&](const std::string& name, const ir::Value* value) {
    if (value == nullptr || !is_lowered(value)) return ValueInfo{name};
    return describe_value(source, name, compilation.emitter.resolve(value, compilation.bindings)->type);
  };

  Inspection found{declared_inputs(source)};
  found.missing = describe_missing_ops(source, registry);
  for (const ir::Value* initializer : source.initializers)
    found.initializers.push_back(report(initializer->name, initializer));
  for (const ir::Node* node : source.nodes) {
    const OpEntry* op = registry.find(node->domain, node->op_type, node->opset);
    bool can_lower = op != nullptr && std::all_of(node->inputs.begin(), node->inputs.end(), is_lowered);
    for (const ir::Attribute& attribute : node->attributes) {
      if (attribute.body.graph && !describe_missing_ops(*attribute.body.graph, registry).empty()) can_lower = false;
    }
    const std::vector<ir::Node*>& emitted = compilation.graph->nodes;
    const size_t earlier = emitted.size();
    if (can_lower) compilation.emitter.lower(*node, compilation.bindings);

    NodeReport& line = found.nodes.emplace_back(NodeReport{node->name, qualified(node->domain, node->op_type)});
    for (const ir::Value* input : node->inputs) line.inputs.push_back(input != nullptr ? input->name : "");
    for (const ir::Value* output : node->outputs)
      line.outputs.push_back(report(output != nullptr ? output->name : "", output));
    if (op == nullptr) continue;
    const bool is_emitted = emitted.size() > earlier && emitted.back()->op == op;
    const auto kernel_on = [&](const std::string& device) -> const KernelEntry* {
      const auto first = std::ranges::find(op->kernels, device, &KernelEntry::device);
      if (first == op->kernels.end()) return nullptr;
      // A kernel that accepts only some nodes is asked; a type that runs between casts has no kernel of its own.
      const KernelEntry* chosen = is_emitted ? find_kernel(*emitted.back(), device) : nullptr;
      return chosen != nullptr ? chosen : &*first;
    };
    const KernelEntry* kernel = kernel_on(compilation.context.device);
    // An op with an expansion runs wherever the ops that it expands into do.
    line.device = kernel != nullptr || op->rules[TENON_RULE_EXPANSION] ? compilation.context.device : "cpu";
    if (kernel == nullptr) kernel = kernel_on("cpu");
    line.pack = kernel != nullptr ? kernel->pack->name : op->pack->name;
  }
  for (const ir::Output& output : source.outputs) found.outputs.push_back(report(output.name, output.value));
  return found;
}

std::vector<ValueInfo> inputs_of(const Model& model) { return declared_inputs(*model.ir().graph); }

}  // namespace tenon
