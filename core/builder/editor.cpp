#include <set>
#include <utility>

#include "core/graph/graph.hpp"
#include "tenon/outline.hpp"

namespace tenon {

using ir::Node;
using ir::Value;

class ModelEditor::State {
 public:
  explicit State(const Model& source) : model(std::make_shared<ir::Model>(source.ir())) {
    model->graph = ir::clone(*model->graph);
    std::vector<Value*> all = graph().inputs;
    all.insert(all.end(), graph().initializers.begin(), graph().initializers.end());
    for (const Node* node : graph().nodes) all.insert(all.end(), node->outputs.begin(), node->outputs.end());
    for (Value* value : all) {
      if (value == nullptr) continue;
      by_name[value->name] = value;
      if (value->is_result || !value->uses.empty()) was_read.insert(value);
    }
    graph().visit([&](const Node& node) { last_random_id = std::max(last_random_id, node.random_id); });
  }

  ir::Graph& graph() const { return *model->graph; }

  Value* find(const std::string& name) const {
    require(by_name.contains(name), "'", name, "' is not a value of the model");
    return by_name.at(name);
  }

  /// A value for a node to make.
  Value* vacated(const std::string& name) {
    Value*& value = by_name[name];
    if (value == nullptr) value = graph().add_value(name, {});
    if (value->producer != nullptr) std::erase(graph().nodes, std::exchange(value->producer, nullptr));
    return value;
  }

  void forget(const Value* value) {
    if (value == nullptr) return;
    by_name.erase(value->name);
    graph().declarations.erase(value->name);
  }

  std::shared_ptr<ir::Model> model;
  std::map<std::string, Value*> by_name;
  std::set<const Value*> was_read;
  uint64_t last_random_id = 0;
};

ModelEditor::ModelEditor(const Model& model) : state_(std::make_unique<State>(model)) {}
ModelEditor::~ModelEditor() = default;

int ModelEditor::opset() const {
  constexpr int if_unused = 13;
  return state_->model->opsets.emplace("", if_unused).first->second;
}

bool ModelEditor::has(const std::string& value) const { return state_->by_name.contains(value); }

std::string ModelEditor::set_initializer(const std::string& name, Tensor elements) {
  if (!has(name)) {
    state_->graph().initializers.push_back(state_->vacated(name));
    // Before IR 4, every initializer had to be an input too.
    state_->model->ir_version = std::max<int64_t>(state_->model->ir_version, 4);
  }
  Value* value = state_->find(name);
  require(value->producer == nullptr, "'", name, "' is the output of a node, and cannot be an initializer");
  value->type = std::move(elements);
  return name;
}

std::string ModelEditor::add_node(const NodeOutline& outline) {
  Node node{.name = outline.name, .op_type = outline.op, .opset = opset(), .input_count = outline.inputs.size()};
  for (const std::string& input : outline.inputs) node.inputs.push_back(input.empty() ? nullptr : state_->find(input));
  for (const std::string& output : outline.outputs) node.outputs.push_back(state_->vacated(output));
  for (const auto& [name, number] : outline.integers) node.attributes.push_back(ir::Attribute::integer(name, number));
  for (const auto& [name, number] : outline.reals)
    node.attributes.push_back({name, TENON_ATTRIBUTE_FLOAT, {}, {number}});
  node.origin =
      std::make_shared<ir::Origin>(ir::Origin{"the node that makes '" + outline.outputs.at(0) + "'", outline.op});
  node.random_id = ++state_->last_random_id;
  state_->graph().add_node(std::move(node));
  return outline.outputs[0];
}

void ModelEditor::redirect(const std::string& from, const std::string& to) {
  Value* old_value = state_->find(from);
  Node* node = std::exchange(old_value->producer, nullptr);
  require(node != nullptr, "no node makes '", from, "'");
  Value* new_value = state_->vacated(to);
  std::ranges::replace(node->outputs, old_value, new_value);
  new_value->producer = node;
}

void ModelEditor::rename(const std::string& from, const std::string& to) {
  require(!has(to), "the model already has a value '", to, "'");
  Value* value = state_->find(from);
  state_->forget(value);
  value->name = to;
  state_->by_name[to] = value;
}

void ModelEditor::remove_output(const std::string& name) {
  std::erase_if(state_->graph().outputs, [&](const ir::Output& output) { return output.name == name; });
}

void ModelEditor::resize(const std::string& value, int64_t from, int64_t to) {
  ir::Graph& graph = state_->graph();
  graph.sort();
  std::set<const Value*> affected = {state_->find(value)};
  for (const Node* node : graph.nodes) {
    if (std::ranges::any_of(node->inputs,
                            [&](const Value* input) { return input != nullptr && affected.contains(input); }))
      affected.insert(node->outputs.begin(), node->outputs.end());
  }
  affected.erase(nullptr);
  for (const Value* each : affected) {
    const auto declared = graph.declarations.find(each->name);
    if (declared == graph.declarations.end()) continue;
    ir::Declaration& declaration = declared->second;
    Dims dims = declaration.type.dims();
    int axis = dims.size() - 1;
    while (axis >= 0 && dims[axis].raw() != from) --axis;
    if (axis < 0) continue;
    dims[axis] = to;
    declaration = {Tensor::of_type(declaration.type.dtype(), dims), declaration.symbols};
  }
}

void ModelEditor::prune() {
  ir::Graph& graph = state_->graph();
  graph.sort();
  std::set<const Value*> read;
  for (const ir::Output& output : graph.outputs) read.insert(output.value);
  const auto is_read = [&](const Value* value) { return value != nullptr && read.contains(value); };
  const auto was_read = [&](const Value* value) { return state_->was_read.contains(value); };
  std::vector<Node*> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const std::vector<Value*>& outputs = (*node)->outputs;
    if (std::ranges::any_of(outputs, was_read) && std::ranges::none_of(outputs, is_read)) {
      for (const Value* output : outputs) state_->forget(output);
    } else {
      read.insert((*node)->inputs.begin(), (*node)->inputs.end());
      kept.push_back(*node);
    }
  }
  graph.nodes.assign(kept.rbegin(), kept.rend());
  for (std::vector<Value*>* values : {&graph.inputs, &graph.initializers}) {
    std::erase_if(*values, [&](const Value* value) {
      const bool is_lost = was_read(value) && !is_read(value);
      if (is_lost) state_->forget(value);
      return is_lost;
    });
  }
  graph.relink();
}

Model ModelEditor::finish() {
  prune();
  // The copy holds nothing of what was dropped.
  state_->model->graph = ir::clone(state_->graph());
  return Model(std::exchange(state_, nullptr)->model);
}

}  // namespace tenon
