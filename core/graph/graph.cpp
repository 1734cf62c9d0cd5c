#include "core/graph/graph.hpp"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "core/graph/op.hpp"

namespace tenon::ir {
namespace {

void link_inputs(Node& node) {
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i] == nullptr) continue;
    node.inputs[i]->uses.push_back({&node, i});
    if (!node.retired && node.reads(i)) ++node.inputs[i]->reader_count;
  }
}

}  // namespace

Value* current(Value* value) {
  while (value != nullptr && value->replacement != nullptr) value = value->replacement;
  return value;
}

std::vector<const Tensor*> types_of(const std::vector<Value*>& values) {
  std::vector<const Tensor*> types;
  for (const Value* value : values) types.push_back(value != nullptr ? &value->type : nullptr);
  return types;
}

std::vector<Node*> Value::readers() const {
  std::vector<Node*> found;
  for (const auto& [user, index] : uses) {
    if (!user->retired && user->reads(index)) found.push_back(user);
  }
  return found;
}

const Attribute* Node::attribute(std::string_view name) const {
  const auto found = std::find_if(attributes.begin(), attributes.end(), [&](auto& a) { return a.name == name; });
  return found == attributes.end() ? nullptr : &*found;
}

const Attribute* Origin::annotation(std::string_view name) const {
  const auto found = std::ranges::find(annotations, name, &Attribute::name);
  return found == annotations.end() ? nullptr : &*found;
}

bool Node::reads(size_t i) const {
  if (inputs[i] == nullptr || only_checks) return false;
  return i >= input_count || op == nullptr || !op->input(i).has(TENON_PARAM_SHAPE_ONLY);
}

bool Node::has_bodies() const {
  return std::any_of(attributes.begin(), attributes.end(), [](auto& a) { return a.body.graph != nullptr; });
}

void Node::gather_captures() {
  inputs.resize(input_count);
  std::unordered_set<const Value*> listed;
  for (Attribute& attribute : attributes) {
    for (Value*& outer : attribute.body.captured) {
      outer = current(outer);
      if (listed.insert(outer).second) inputs.push_back(outer);
    }
  }
}

void Node::set_retired(bool now) {
  if (std::exchange(retired, now) == now) return;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (reads(i)) inputs[i]->reader_count += now ? -1 : 1;
  }
}

std::string describe(const Node& node) {
  const std::string op = qualified(node.domain, node.op_type);
  const std::string steps = node.origin->op.empty() || node.origin->op == op ? op : node.origin->op + " as " + op;
  return text(node.origin->label, " (", steps, node.op != nullptr ? ", pack " + node.op->pack_name : "", ")");
}

Value* Graph::add_value(std::string value_name, Tensor type) {
  return &values_.emplace_back(Value{{}, std::move(value_name), std::move(type), this});
}

Value* Graph::add_input(std::string value_name, Tensor type) {
  return inputs.emplace_back(add_value(std::move(value_name), std::move(type)));
}

Node* Graph::add_node(Node node) {
  Node* added = nodes.emplace_back(&node_storage_.emplace_back(std::move(node)));
  added->number = node_storage_.size() - 1;
  if (added->position == 0) added->position = ++last_position;
  added->after = nullptr;
  if (added->has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) join_effects(*added);
  added->gather_captures();
  for (Value*& input : added->inputs) input = current(input);
  link_inputs(*added);
  for (Value* output : added->outputs) {
    if (output != nullptr) output->producer = added;
  }
  return added;
}

void Graph::join_effects(Node& node) {
  Node** edge = &last_effect_;
  while (*edge != nullptr && (*edge)->position > node.position) edge = &(*edge)->after;
  node.after = std::exchange(*edge, &node);
}

void Graph::add_output(std::string output_name, Value* value) {
  outputs.push_back({std::move(output_name), current(value)});
  outputs.back().value->is_result = true;
}

void Graph::set_update(Value* variable, Value* value) {
  const auto [slot, is_new] = update_of_.emplace(variable, updates.size());
  if (is_new) updates.push_back({variable, value});
  updates[slot->second].value = value;
  value->is_result = true;
}

Value* Graph::capture(Value* outer) {
  Value*& inner = capture_of_[outer];
  if (inner == nullptr) {
    inner = captures.emplace_back(add_value(outer->name, Tensor::of_type(*outer->type.abi())));
    inner->is_variable = outer->is_variable;
    captured.push_back(outer);
  }
  return inner;
}

void Graph::replace(Value* old_value, Value* new_value) {
  old_value = current(old_value);
  new_value = current(new_value);
  if (old_value == new_value) return;
  old_value->replacement = new_value;
  for (const Use& use : std::exchange(old_value->uses, {})) {
    use.node->inputs[use.index] = new_value;
    new_value->uses.push_back(use);
  }
  new_value->reader_count += std::exchange(old_value->reader_count, 0);
  if (std::exchange(old_value->is_result, false)) new_value->is_result = true;
}

void Graph::relink() {
  for (Value& value : values_) {
    value.uses.clear();
    value.reader_count = 0;
    value.is_result = false;
  }
  for (Node* node : nodes) link_inputs(*node);
  for (Output& output : outputs) (output.value = current(output.value))->is_result = true;
  for (Update& update : updates) (update.value = current(update.value))->is_result = true;
}

std::vector<Node*> Graph::ancestors_in_order(const std::vector<Node*>& roots) const {
  enum class Mark : uint8_t { unseen, found, open, done };
  std::vector<Mark> marks(node_storage_.size());
  const auto mark = [&](const Node* node) -> Mark& { return marks[node->number]; };
  std::vector<std::pair<int64_t, Node*>> found;  // with their positions, so that sorting need not fetch the nodes
  const auto reach = [&](Node* node) {
    if (node != nullptr && std::exchange(mark(node), Mark::found) == Mark::unseen)
      found.emplace_back(node->position, node);
  };
  std::for_each(roots.begin(), roots.end(), reach);
  for (size_t i = 0; i < found.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows
    for (const Value* input : found[i].second->inputs) reach(input != nullptr ? input->producer : nullptr);
  }
  std::stable_sort(found.begin(), found.end(), [](auto& a, auto& b) { return a.first < b.first; });

  const auto effect_before = [&](const Node& node) {
    Node* before = node.after;
    while (before != nullptr && mark(before) == Mark::unseen) before = before->after;
    return before;
  };
  std::vector<Node*> ordered;
  std::vector<std::pair<Node*, size_t>> path;  // each node with the next edge to follow: `after`, and then its inputs
  for (const auto& [position, start] : found) {
    if (mark(start) == Mark::found) path.emplace_back(start, 0);
    while (!path.empty()) {
      auto& [node, next] = path.back();
      mark(node) = Mark::open;
      if (next > node->inputs.size()) {
        mark(node) = Mark::done;
        ordered.push_back(node);
        path.pop_back();
        continue;
      }
      const size_t edge = next++;
      const Value* input = edge > 0 ? node->inputs[edge - 1] : nullptr;
      Node* before = edge == 0 ? effect_before(*node) : input != nullptr ? input->producer : nullptr;
      if (before == nullptr || mark(before) == Mark::done) continue;
      if (mark(before) == Mark::open) {
        fail(describe(*node), " is part of a cycle: ",
             input != nullptr ? "its input '" + input->name + "'" : "the side effect before it",
             " depends on its own output");
      }
      path.emplace_back(before, 0);
    }
  }
  return ordered;
}

void Graph::sort() { nodes = ancestors_in_order(nodes); }

void Graph::prune() {
  std::vector<Node*> roots;
  std::copy_if(nodes.begin(), nodes.end(), std::back_inserter(roots),
               [](const Node* node) { return node->only_checks; });
  for (const Output& output : outputs) roots.push_back(current(output.value)->producer);
  for (const Update& update : updates) roots.push_back(current(update.value)->producer);
  std::copy_if(nodes.begin(), nodes.end(), std::back_inserter(roots),
               [](const Node* node) { return node->has(TENON_OP_SIDE_EFFECT) && !node->retired; });
  for (Node* node : nodes) node->retired = true;
  nodes = ancestors_in_order(roots);

  last_position = 0;
  last_effect_ = nullptr;
  for (Node* node : nodes) {
    node->retired = false;
    node->position = ++last_position;
    if (node->has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) join_effects(*node);
  }
  relink();
  for (Node& node : node_storage_) {
    if (node.retired) node.attributes.clear();
  }
  for (Value& value : values_) {
    if (value.is_constant() && value.uses.empty() && !value.is_result) value.drop_data();
  }
}

void Graph::visit(const std::function<void(const Node&)>& f) const {
  for (const Node* node : nodes) {
    f(*node);
    for (const Attribute& attribute : node->attributes) {
      if (attribute.body.graph) attribute.body.graph->visit(f);
    }
  }
}

const Declaration* Graph::declaration(const std::string& value_name) const {
  const auto found = declarations.find(value_name);
  return found == declarations.end() ? nullptr : &found->second;
}

std::shared_ptr<Graph> clone(const Graph& graph) {
  auto copy = std::make_shared<Graph>();
  std::unordered_map<const Value*, Value*> copies = {{nullptr, nullptr}};
  const auto copied = [&](std::vector<Value*> values) {
    for (Value*& value : values) {
      value = current(value);
      const auto [slot, is_new] = copies.emplace(value, nullptr);
      if (is_new) slot->second = copy->add_value(value->name, value->type);
      value = slot->second;
    }
    return values;
  };
  copy->name = graph.name;
  copy->declarations = graph.declarations;
  copy->metadata = graph.metadata;
  copy->aliases = graph.aliases;
  copy->other_fields = graph.other_fields;
  copy->last_position = graph.last_position;
  copy->inputs = copied(graph.inputs);
  copy->initializers = copied(graph.initializers);
  copy->captures = copied(graph.captures);
  for (const Node* original : graph.nodes) {
    Node node = *original;
    node.inputs = copied(node.inputs);
    node.outputs = copied(node.outputs);
    for (Attribute& attribute : node.attributes) {
      if (attribute.body.graph) attribute.body = {{}, clone(*attribute.body.graph), copied(attribute.body.captured)};
    }
    copy->add_node(std::move(node));
  }
  for (const Output& output : graph.outputs) copy->add_output(output.name, copied({output.value})[0]);
  return copy;
}

}  // namespace tenon::ir
