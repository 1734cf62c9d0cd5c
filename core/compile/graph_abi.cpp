// The host's functions for reading a graph. An import rule reads a source graph, whose nodes have no `op`.
#include "core/compile/rewrite.hpp"
#include "core/graph/op.hpp"
#include "core/packs/host.hpp"

namespace tenon {
namespace {

const ir::Node& unwrap(const TenonNode* node) { return *static_cast<const ir::Node*>(node); }
const ir::Value& unwrap(const TenonValue* value) { return *static_cast<const ir::Value*>(value); }

void node_info(const TenonNode* handle, TenonNodeInfo* info) {
  const ir::Node& node = unwrap(handle);
  info->since = node.op != nullptr ? node.op->since : node.opset;
  info->domain = node.domain.c_str();
  info->op_type = node.op_type.c_str();
  info->inputs = static_cast<int32_t>(node.input_count);
  info->captures = static_cast<int32_t>(node.captures().size());
  info->outputs = static_cast<int32_t>(node.outputs.size());
  info->attributes = static_cast<int32_t>(node.attributes.size());
  info->traits = node.traits;
}

/// The node's own, an annotation of the model's node from which it descends, or the default.
const ir::Attribute* find_attribute(const ir::Node& node, std::string_view name) {
  if (const ir::Attribute* own = node.attribute(name)) return own;
  for (const ir::Attribute& annotation : node.origin->annotations) {
    if (annotation.name == name) return &annotation;
  }
  const AttributeSchema* schema = node.op != nullptr ? node.op->attribute(name) : nullptr;
  return schema != nullptr && schema->has_default ? &schema->value : nullptr;
}

/// Null for a node that the current rewrite must leave alone.
const ir::Node* visible(const ir::Node* node) {
  return node != nullptr && node->op != nullptr && is_off_limits(*node) ? nullptr : node;
}

int32_t consumers(const TenonValue* handle, const TenonNode** nodes, int32_t capacity) {
  if (handle == nullptr) return 0;
  const ir::Value& value = unwrap(handle);
  if (capacity == 0) return static_cast<int32_t>(value.reader_count) + (value.is_result ? 1 : 0);
  int32_t count = 0;
  const auto add = [&](const ir::Node* node) {
    if (count < capacity) nodes[count] = node;
    ++count;
  };
  for (const ir::Node* reader : value.readers()) add(visible(reader));
  if (value.is_result) add(nullptr);
  return count;
}

TenonValue* operand(const std::vector<ir::Value*>& operands, int32_t index) {
  return index >= 0 && index < std::ssize(operands) ? operands[index] : nullptr;
}

}  // namespace

const HostFunctions graph_functions([](TenonHost& table) {
  table.node_info = node_info;
  table.attribute = [](const TenonNode* node, const char* name, TenonAttribute* out) -> int32_t {
    const ir::Attribute* found = find_attribute(unwrap(node), name);
    if (found != nullptr) found->to_abi(*out);
    return found != nullptr ? 1 : 0;
  };
  table.attribute_at = [](const TenonNode* node, int32_t index, TenonAttribute* out) {
    unwrap(node).attributes[index].to_abi(*out);
  };
  table.body_arity = [](const TenonBody* body, int32_t* inputs, int32_t* outputs) {
    const ir::Graph& graph = *static_cast<const ir::Body*>(body)->graph;
    *inputs = static_cast<int32_t>(graph.inputs.size());
    *outputs = static_cast<int32_t>(graph.outputs.size());
  };
  table.node_input = [](const TenonNode* node, int32_t index) { return operand(unwrap(node).inputs, index); };
  table.node_output = [](const TenonNode* node, int32_t index) { return operand(unwrap(node).outputs, index); };
  table.value_type = [](const TenonValue* value) { return unwrap(value).type.abi(); };
  table.value_name = [](const TenonValue* value) { return unwrap(value).name.c_str(); };
  table.producer = [](const TenonValue* value) -> const TenonNode* { return visible(unwrap(value).producer); };
  table.consumers = consumers;
});

}  // namespace tenon
