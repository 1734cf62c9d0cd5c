#include "core/train/inference_form.hpp"

namespace tenon {
namespace {

void drop_outputs(ir::Graph& source, ir::Node& node, const OpEntry& op) {
  for (size_t i = 0; i < std::min(node.input_count, op.inputs.size()); ++i) {
    const int output = op.inputs[i].replaced_by;
    if (output < 0 || output >= std::ssize(node.outputs) || node.outputs[output] == nullptr) continue;
    if (node.inputs[i] != nullptr && op.output(output).has(TENON_PARAM_TRAINING_ONLY))
      source.replace(node.outputs[output], node.inputs[i]);
  }
  for (size_t i = 0; i < std::min(node.outputs.size(), op.outputs.size()); ++i) {
    ir::Value*& output = node.outputs[i];
    if (output == nullptr || !op.outputs[i].has(TENON_PARAM_TRAINING_ONLY)) continue;
    require(output->uses.empty(), describe(node), ": its output '", output->name,
            "' exists only in training, but other nodes read it");
    if (output->is_result) {
      std::erase_if(source.outputs, [&](const ir::Output& listed) { return ir::current(listed.value) == output; });
    }
    output = nullptr;
  }
  while (!node.outputs.empty() && node.outputs.back() == nullptr) node.outputs.pop_back();
}

}  // namespace

void switch_to_inference(ir::Graph& source, const Registry& registry) {
  for (ir::Node* node : source.nodes) {
    const OpEntry& op = *registry.find(node->domain, node->op_type, node->opset);
    drop_outputs(source, *node, op);
    for (size_t i = 0; i < std::min(node->input_count, op.inputs.size()); ++i) {
      if (op.inputs[i].has(TENON_PARAM_TRAINING_ONLY)) node->inputs[i] = nullptr;
    }
    while (node->input_count > 0 && node->inputs[node->input_count - 1] == nullptr) --node->input_count;
    node->gather_captures();
    std::erase_if(node->attributes, [&](const ir::Attribute& attribute) {
      const AttributeSchema* schema = op.attribute(attribute.name);
      return schema != nullptr && (schema->flags & TENON_PARAM_TRAINING_ONLY) != 0;
    });
    for (ir::Attribute& attribute : node->attributes) {
      if (attribute.body.graph) switch_to_inference(*attribute.body.graph, registry);
    }
  }
  source.relink();
}

}  // namespace tenon
