#include "tenon/outline.hpp"

#include <onnx/onnx_pb.h>

#include <set>

#include "core/onnx/importers.hpp"
#include "core/onnx/write.hpp"
#include "tenon/schema.hpp"

namespace tenon {
namespace {

std::vector<std::string> value_names(const std::vector<ir::Value*>& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const ir::Value* value : values) names.push_back(value != nullptr ? value->name : "");
  return names;
}

/// What the file says of the values that follow from this one may no longer hold.
void forget_declarations_after(const ir::Value* changed, ir::Graph& graph) {
  std::set<const ir::Value*> affected = {changed};
  for (const ir::Node* node : graph.nodes) {
    if (std::ranges::none_of(node->inputs, [&](const ir::Value* input) { return affected.contains(input); })) continue;
    for (const ir::Value* output : node->outputs) {
      if (output == nullptr) continue;
      affected.insert(output);
      graph.declarations.erase(output->name);
    }
  }
}

}  // namespace

ModelOutline outline_of(const Model& model) {
  const ir::Model& source = model.ir();
  onnx::ModelProto header;
  header.ParseFromString(source.other_fields);
  onnx::GraphProto graph;
  graph.ParseFromString(source.graph->other_fields);
  ModelOutline outline{.producer_name = header.producer_name(),
                       .domain = header.domain(),
                       .description = header.doc_string(),
                       .version = header.model_version(),
                       .graph_name = source.graph->name,
                       .graph_description = graph.doc_string(),
                       .metadata = read_metadata(source)};
  source.graph->visit([&](const ir::Node& node) { outline.ops.insert(qualified(node.domain, node.op_type)); });
  return outline;
}

std::vector<NodeOutline> nodes_of(const Model& model) {
  std::vector<NodeOutline> nodes;
  for (const ir::Node* node : model.ir().graph->nodes) {
    NodeOutline outline{node->op_type, value_names(node->inputs), value_names(node->outputs), node->name};
    for (const ir::Attribute& attribute : node->attributes) {
      if (attribute.type == TENON_ATTRIBUTE_INT) outline.integers[attribute.name] = attribute.ints[0];
      if (attribute.type == TENON_ATTRIBUTE_FLOAT) outline.reals[attribute.name] = attribute.floats[0];
    }
    nodes.push_back(std::move(outline));
  }
  return nodes;
}

Tensors initializer_data(const Model& model) {
  Tensors data;
  for (const ir::Value* initializer : model.ir().graph->initializers) data[initializer->name] = initializer->type;
  return data;
}

std::vector<std::string> output_names(const Model& model) {
  std::vector<std::string> names;
  for (const ir::Output& output : model.ir().graph->outputs) names.push_back(output.name);
  return names;
}

std::map<std::string, std::vector<std::string>> aliases_of(const Model& model, const SessionOptions& options) {
  const std::shared_ptr<ir::Graph> graph = ir::clone(*model.ir().graph);
  apply_import_rules(*graph, *Registry::discover(options.plugins, options.packs));
  return std::move(graph->aliases);
}

Model with_part_before(const Model& model, size_t reader, const Model& part) {
  const ir::Graph& inserted = *part.ir().graph;
  require(inserted.inputs.size() == 1 && inserted.outputs.size() == 1 && inserted.initializers.empty(),
          "a part must have one input, one output and no weights");
  const auto edited = std::make_shared<ir::Model>(model.ir());
  edited->graph = ir::clone(*edited->graph);
  ir::Graph& graph = *edited->graph;
  require(reader < graph.nodes.size() && graph.nodes[reader]->input_count > 0, "the model has no node number ", reader,
          " with an input");
  ir::Node& target = *graph.nodes[reader];

  std::map<const ir::Value*, ir::Value*> copies = {{nullptr, nullptr}, {inserted.inputs[0], target.inputs[0]}};
  for (const ir::Node* original : inserted.nodes) {
    require(!original->has_bodies(), "a part cannot hold subgraphs");
    ir::Node node = *original;
    node.opset = edited->opsets.emplace(node.domain, node.opset).first->second;
    node.position = target.position;
    for (ir::Value*& input : node.inputs) input = copies.at(input);
    for (ir::Value*& output : node.outputs) {
      if (output != nullptr) output = copies.emplace(output, graph.add_value(output->name, output->type)).first->second;
    }
    graph.add_node(std::move(node));
  }
  target.inputs[0] = copies.at(inserted.outputs[0].value);
  graph.relink();
  graph.sort();
  forget_declarations_after(target.inputs[0], graph);
  return Model(edited);
}

}  // namespace tenon
