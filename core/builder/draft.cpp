#include "core/builder/draft.hpp"

#include <utility>

#include "core/builder/attributes.hpp"
#include "core/packs/schema.hpp"
#include "core/run/call.hpp"
#include "core/session/compilation.hpp"

namespace tenon::building {
namespace {

/// Numbers the nodes as reading a file does, so that saving does not change a model's random numbers.
void number_streams(const ir::Graph& graph, uint64_t& count) {
  for (ir::Node* node : graph.nodes) {
    for (const ir::Attribute& attribute : node->attributes) {
      if (attribute.body.graph) number_streams(*attribute.body.graph, count);
    }
    node->random_id = ++count;
  }
}

}  // namespace

std::shared_ptr<const ir::Origin> origin_of(const ir::Node& node, std::string label) {
  auto origin = std::make_shared<ir::Origin>(ir::Origin{std::move(label), qualified(node.domain, node.op_type)});
  for (const ir::Attribute& attribute : node.attributes) {
    if (attribute.is_annotation()) origin->annotations.push_back(attribute);
  }
  return origin;
}

Draft::Draft(const ir::Model& start, const BuilderOptions& options)
    : model(start), context_(make_context({.plugins = options.plugins})) {
  context_.goal = Context::Goal::save;
  for (const auto& [domain, version] : options.opsets) choose_opset(domain, version);

  model.graph = ir::clone(*start.graph);
  blocks_.push_back({.graph = model.graph});
  const ir::Graph& graph = *model.graph;
  for (ir::Value* input : graph.inputs) values_[input->name] = input;
  for (ir::Value* initializer : graph.initializers) values_[initializer->name] = initializer;
  nodes_.assign(graph.nodes.begin(), graph.nodes.end());
  for (const ir::Node* node : nodes_) {
    for (ir::Value* output : node->outputs) {
      if (output != nullptr) values_[output->name] = output;
    }
  }
  for (const ir::Output& output : graph.outputs) values_[output.name] = output.value;
  types_ = infer_all();
}

int Draft::opset(const std::string& domain) const {
  for (const auto* versions : {&model.opsets, &chosen_opsets_}) {
    if (versions->contains(domain)) return versions->at(domain);
  }
  return domain.empty() ? std::min(newest_opset(domain), default_standard_opset) : newest_opset(domain);
}

void Draft::choose_opset(const std::string& domain, int version) {
  const std::string key = domain == "ai.onnx" ? "" : domain;
  const int newest = model.opsets.contains(key) ? model.opsets.at(key) : newest_opset(key);
  require(newest > 0, "opsets lists the domain '", domain, "', which no pack offers");
  require(!model.opsets.contains(key) || version == newest, "opsets gives the domain '", domain, "' version ", version,
          ", but the model has version ", newest);
  require(version >= 1 && version <= newest, "opsets gives the domain '", domain, "' version ", version,
          ", but it must be from 1 to ", newest);
  chosen_opsets_[key] = version;
}

int Draft::newest_opset(const std::string& domain) const {
  int newest = registry().newest_opset(domain);
  for (const auto& [name, versions] : registry().ops()) {
    const OpEntry& op = versions.rbegin()->second;
    if (op.domain == domain) newest = std::max(newest, op.since);
  }
  return newest;
}

std::string Draft::scoped(const std::string& name) const {
  std::vector<std::string> parts;
  for (const auto& [key, scope] : scopes) parts.push_back(scope.name);
  parts.push_back(name);
  std::erase(parts, "");
  return join(parts, "/");
}

std::vector<ir::Attribute> Draft::scoped_annotations() const {
  std::vector<ir::Attribute> merged;
  for (const auto& [key, scope] : scopes) {
    for (const ir::Attribute& annotation : scope.annotations) put(merged, annotation);
  }
  return merged;
}

std::string Draft::unused_name(const std::string& wanted) const {
  if (!is_taken(wanted)) return wanted;
  int& suffix = last_suffix_.try_emplace(wanted, 1).first->second;
  while (is_taken(text(wanted, "/", suffix))) ++suffix;
  return text(wanted, "/", suffix);
}

ir::Value& Draft::find(const Block& block, const std::string& name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) {
    std::vector<std::string> visible;
    for (const auto& [other, value] : values_) {
      if (block.sees(*value)) visible.push_back(other);
    }
    fail("there is no tensor '", name, "'", suggest(name, visible));
  }
  require(block.sees(*found->second), "the tensor '", name, "' belongs to the subgraph '", found->second->graph->name,
          "', and cannot be read outside it");
  return *found->second;
}

ir::Value& Draft::find_weight(const std::string& name) const {
  ir::Value& value = find(blocks_.front(), name);
  require(value.is_constant() && value.producer == nullptr, "'", name, "' is not a weight");
  return value;
}

ValueInfo Draft::info(const ir::Value& value) const {
  const auto bound = types_->bindings.find(&value);
  const Tensor& type = bound != types_->bindings.end() ? ir::current(bound->second)->type : value.type;
  ValueInfo made{value.name, Tensor::of_type(*type.abi())};
  if (type.rank() < 0 || type.is_sequence() || type.is_optional()) return made;
  Dims dims = type.dims();
  for (Dim& dim : dims) {
    std::string& symbol = made.symbols.emplace_back();
    for (const auto& [name, identity] : types_->sizes) {
      if (identity == dim.raw()) symbol = name;
    }
    if (!dim.known()) dim = Dim();
  }
  made.type = Tensor::of_type(type.dtype(), dims);
  return made;
}

void Draft::bind_input(const ir::Value& input, Types& types) const {
  if (input.is_constant() || input.type.dtype() == DType::undefined) return;
  ir::Value* bound = types.emitter.input(input.name, input.type);
  types.bindings[&input] = bound;
  const ir::Declaration* declared = input.graph->declaration(input.name);
  if (declared == nullptr || input.type.rank() <= 0 || input.type.is_sequence() || input.type.is_optional()) return;
  Dims dims = bound->type.dims();
  for (int axis = 0; axis < std::ssize(declared->symbols); ++axis) {
    const std::string& symbol = declared->symbols[axis];
    if (!symbol.empty()) dims[axis] = types.sizes.try_emplace(symbol, dims[axis].raw()).first->second;
  }
  bound->type = Tensor::of_type(input.type.dtype(), dims);
}

void Draft::add_input(Block& block, const std::string& name, const ir::Declaration& declared) {
  if (declared.type.dtype() != DType::undefined) block.graph->declarations[name] = declared;
  values_[name] = block.graph->add_input(name, declared.type);
  bind_input(*values_[name], *types_);
}

void Draft::add_weight(const std::string& name, const Tensor& data, bool feedable) {
  ir::Value* weight = model.graph->add_value(name, data);
  values_[name] = weight;
  model.graph->initializers.push_back(weight);
  if (feedable) model.graph->inputs.push_back(weight);
}

void Draft::set_weights(const Tensors& weights) {
  std::vector<std::pair<ir::Value*, Tensor>> others;
  for (const auto& [name, data] : weights) {
    ir::Value& weight = find_weight(name);
    require(is_compatible(data, weight.type), "'", name, "' is given ", Tensor::of_type(*data.abi()), ", but is ",
            Tensor::of_type(*weight.type.abi()));
    others.emplace_back(&weight, owned_copy(data));
  }
  const auto exchange = [&] {
    for (auto& [weight, data] : others) std::swap(weight->type, data);
  };
  exchange();
  try {
    types_ = infer_all();  // a weight may be a shape
  } catch (const Error&) {
    exchange();
    throw;
  }
}

void Draft::check(const ir::Node& node, Types& types) const {
  ir::Node resolved = node;
  resolved.op = registry().find(node.domain, node.op_type, node.opset);
  if (resolved.op == nullptr) return;
  resolved.gather_captures();
  const auto is_typed = [&](const ir::Value* value) {
    return value == nullptr || value->is_constant() || types.bindings.contains(value);
  };
  const auto is_complete = [&](const ir::Attribute& attribute) {
    return !attribute.body.graph || describe_missing_ops(*attribute.body.graph, registry()).empty();
  };
  if (std::all_of(resolved.inputs.begin(), resolved.inputs.end(), is_typed) &&
      std::all_of(node.attributes.begin(), node.attributes.end(), is_complete)) {
    resolved.op = nullptr;  // as in a file
    types.emitter.lower(resolved, types.bindings);
  } else {
    within([&] { return describe(resolved); }, [&] { check_signature(resolved); });
  }
}

void Draft::add_node(Block& block, ir::Node node) {
  model.opsets.emplace(node.domain, node.opset);
  for (ir::Value* output : node.outputs) {
    if (output != nullptr) values_[output->name] = output;
  }
  nodes_.push_back(block.graph->add_node(std::move(node)));
}

std::unique_ptr<Draft::Types> Draft::infer_all() {
  auto types = std::make_unique<Types>(context_);
  for (const Block& block : blocks_) {
    for (const ir::Value* input : block.graph->inputs) bind_input(*input, *types);
  }
  for (const ir::Node* node : nodes_) check(*node, *types);
  return types;
}

void Draft::edit(ir::Node& node, std::vector<ir::Attribute> attributes) {
  const OpEntry* op = registry().find(node.domain, node.op_type, node.opset);
  const auto read_by_op = [&](std::vector<ir::Attribute> all) {
    std::erase_if(all, [&](const ir::Attribute& each) {
      const AttributeSchema* schema = op != nullptr ? op->attribute(each.name) : nullptr;
      return each.is_annotation() && (schema == nullptr || schema->is_hint());
    });
    return all;
  };
  const ir::Node before = node;
  node.attributes = std::move(attributes);
  node.origin = origin_of(node, node.origin->label);
  node.gather_captures();
  try {
    if (read_by_op(node.attributes) != read_by_op(before.attributes)) types_ = infer_all();
  } catch (const Error&) {
    node = before;
    throw;
  }
}

ir::Body Draft::close(const Block& block) const {
  ir::Graph& graph = *block.graph;
  std::vector<ir::Value*> read;
  for (const ir::Node* node : graph.nodes) read.insert(read.end(), node->inputs.begin(), node->inputs.end());
  for (const ir::Output& output : graph.outputs) read.push_back(output.value);
  std::set<const ir::Value*> listed;
  for (ir::Value* value : read) {
    if (value != nullptr && value->graph != &graph && listed.insert(value).second) graph.captures.push_back(value);
  }
  ir::Body closed{{}, ir::clone(graph), std::exchange(graph.captures, {})};
  for (ir::Value* capture : closed.graph->captures) capture->type = Tensor::of_type(*capture->type.abi());

  // A loaded model's declaration stays unless it is wrong.
  const auto declare = [&](const std::string& name, const ir::Value& value) {
    const ValueInfo inferred = info(value);
    const ir::Declaration* declared = graph.declaration(name);
    if (inferred.type.dtype() == DType::undefined || (declared && is_compatible(declared->type, inferred.type))) return;
    closed.graph->declarations[name] = {inferred.type, inferred.symbols};
  };
  for (const ir::Output& output : graph.outputs) declare(output.name, *output.value);
  for (const auto& [name, declared] : graph.declarations) {
    if (is_taken(name) && values_.at(name)->producer != nullptr) declare(name, *values_.at(name));
  }
  return closed;
}

ir::Body Draft::body(const Builder& subgraph, const Block& user) const {
  require(subgraph.draft_.get() == this && subgraph.block_->parent != nullptr,
          "the builder is no subgraph of this model; make one with subgraph()");
  ir::Body closed = close(*subgraph.block_);
  for (const ir::Value* outer : closed.captured) {
    require(user.sees(*outer), "the subgraph reads '", outer->name, "', which this graph cannot");
  }
  return closed;
}

ir::Model Draft::snapshot() const {
  ir::Model made = model;
  made.graph = close(blocks_.front()).graph;
  // The writer's aliases are standard ops, and other runtimes want the domain in any case.
  made.opsets.emplace("", std::max(opset(""), 1));
  if (made.ir_version == 0) made.ir_version = ir_version_for(made.opsets.at(""));
  // Before version 4, every initializer had to be an input.
  made.ir_version = std::max<int64_t>(made.ir_version, 4);
  uint64_t count = 0;
  number_streams(*made.graph, count);
  return made;
}

}  // namespace tenon::building
