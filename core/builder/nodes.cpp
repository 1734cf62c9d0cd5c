// Adding nodes to a builder, and changing their attributes.
#include "core/builder/attributes.hpp"

namespace tenon {
namespace building {
namespace {

/// An op of that full name; otherwise the only one with that name in any domain.
const OpEntry& find_op(const Draft& draft, const std::string& type) {
  std::vector<std::string> known;
  std::vector<std::string> matches;
  for (const auto& [name, versions] : draft.registry().ops()) {
    const std::string& op_type = versions.begin()->second.op_type;
    known.push_back(type.find('.') == std::string::npos ? op_type : name);
    if (op_type == type || name == type) matches.push_back(name);
  }
  // A name alone means the standard op, unless another domain had it first and the model's opset lacks it.
  if (draft.registry().ops().contains(type)) {
    const int opset = std::max(draft.opset(""), default_standard_opset);
    const bool is_too_new = matches.size() > 1 && draft.registry().find("", type, opset) == nullptr;
    std::erase_if(matches, [&](const std::string& name) { return (name == type) == is_too_new; });
  }
  if (matches.size() > 1)
    std::erase_if(matches, [](const std::string& name) { return name.starts_with("ai.onnx.preview"); });
  if (matches.empty()) fail("no pack offers the op '", type, "'", suggest(type, known));
  require(matches.size() == 1, "several domains have an op '", type, "'; write one of ", join(matches));

  const OpEntry& oldest = draft.registry().ops().at(matches[0]).begin()->second;
  const int opset = draft.opset(oldest.domain);
  const OpEntry* op = draft.registry().find(oldest.domain, oldest.op_type, opset);
  require(op != nullptr, matches[0], " needs opset ", oldest.since, ", but the model has opset ", opset);
  return *op;
}

/// The op "domain.type" at that opset, or one that takes anything if no pack offers it.
OpEntry custom_op(const Draft& draft, const std::string& name, int opset) {
  const size_t dot = name.rfind('.');
  OpEntry op;
  op.domain = dot == std::string::npos ? "" : name.substr(0, dot);
  op.op_type = name.substr(dot + 1);
  require(opset > 0 && !op.op_type.empty(), "there can be no op '", name, "' at opset ", opset);
  const auto used = draft.model.opsets.find(op.domain);
  if (used != draft.model.opsets.end())
    require(used->second == opset, name, " is asked for at opset ", opset, ", but the model has opset ", used->second);
  if (const OpEntry* offered = draft.registry().find(op.domain, op.op_type, opset)) return *offered;
  op.inputs = {{.name = "inputs", .types = any_type, .flags = TENON_PARAM_VARIADIC}};
  op.outputs = {{.name = "outputs", .types = any_type, .flags = TENON_PARAM_VARIADIC}};
  return op;
}

size_t default_output_count(const ir::Node& node) {
  const std::vector<Parameter>& outputs = node.op->outputs;
  if (!outputs.empty() && outputs.back().has(TENON_PARAM_VARIADIC)) {
    if (const ir::Attribute* count = node.attribute("num_outputs"); count != nullptr && count->ints.size() == 1) {
      return static_cast<size_t>(count->ints[0]);
    }
    for (const ir::Attribute& attribute : node.attributes) {
      if (attribute.body.graph) return attribute.body.graph->outputs.size();
    }
  }
  size_t count = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (i == 0 || !outputs[i].has(TENON_PARAM_OPTIONAL)) count = i + 1;
  }
  return count;
}

ir::Node node_of(const OpEntry& op, const Draft& draft) {
  return {.domain = op.domain, .op_type = op.op_type, .opset = draft.opset(op.domain)};
}

/// A node on its way into a draft, which changes only in commit().
class NewNode {
 public:
  NewNode(Draft& draft, Block& block, const OpEntry& op, const SourceLine& at)
      : draft_(draft), block_(block), at_(at), node_(node_of(op, draft)) {
    node_.op = &op;
    node_.attributes = draft.scoped_annotations();
  }

  void set_opset(int version) { node_.opset = version; }

  void set_inputs(const std::vector<Operand>& operands) {
    require(operands.empty() || !node_.op->inputs.empty(), "it has ", operands.size(), " inputs, but takes none");
    node_.input_count = operands.size();
    node_.inputs.resize(operands.size());
    const auto in_input = [&](size_t i, auto f) {
      node_.inputs[i] = within([&] { return text("input ", i, " (", node_.op->input(i).name, ")"); }, f);
    };
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!operands[i].name.empty()) in_input(i, [&] { return &draft_.find(block_, operands[i].name); });
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].constant) in_input(i, [&] { return add_literal(operands[i], node_.op->input(i)); });
    }
    for (size_t i = 0; i < std::min(operands.size(), node_.op->inputs.size()); ++i) check_state(i);
  }

  void set_attributes(const NodeAttributes& attributes) {
    std::set<std::string> seen;
    for (const NodeAttribute& given : attributes) {
      require(seen.insert(given.name).second, "the attribute '", given.name, "' is given twice");
      put(node_.attributes, convert_attribute(given, node_.op, draft_, block_));
    }
  }

  void set_outputs(const NodeOptions& options) {
    node_.name = options.name.empty() ? "" : draft_.scoped(options.name);
    if (const auto* names = std::get_if<Builder::Names>(&options.outputs)) {
      for (const std::string& name : *names) {
        const bool is_new = !draft_.is_taken(name) && std::count(names->begin(), names->end(), name) == 1;
        require(name.empty() || is_new, "the name '", name, "' of an output is taken");
        add_output(name);
      }
      return;
    }
    constexpr int64_t most_outputs = 1 << 20;
    const int* given = std::get_if<int>(&options.outputs);
    const auto count = given != nullptr ? *given : static_cast<int64_t>(default_output_count(node_));
    require(count >= 0 && count <= most_outputs, "it cannot have ", count, " outputs");
    for (int64_t k = 0; k < count; ++k) add_output(draft_.unused_name(draft_.scoped(text(node_.op_type, ":", k))));
  }

  /// Adds the node after a constant node for each of its literals, which nothing can refuse.
  Outputs commit() {
    const std::string made = outputs_.empty() ? "an unnamed node" : "the node that makes '" + outputs_[0] + "'";
    const std::string label =
        text(at_.file, ":", at_.line, ": ", node_.name.empty() ? made : "node '" + node_.name + "'");
    node_.origin = origin_of(node_, label);
    node_.op = nullptr;  // a session looks it up among its own packs
    draft_.check(node_);
    for (ir::Value* literal : literals_) add_constant_node(literal, label);
    draft_.add_node(block_, std::move(node_));
    return outputs_;
  }

 private:
  void add_output(const std::string& name) {
    outputs_.push_back(name);
    node_.outputs.push_back(name.empty() ? nullptr : block_.graph->add_value(name, {}));
  }

  /// That of another input with the same type variable, or the nearest that the parameter allows.
  DType type_for(const Parameter& parameter, DType own) const {
    for (size_t i = 0; i < node_.inputs.size() && !parameter.type_variable.empty(); ++i) {
      if (node_.inputs[i] == nullptr || node_.op->input(i).type_variable != parameter.type_variable) continue;
      if (const DType dtype = draft_.info(*node_.inputs[i]).type.dtype(); dtype != DType::undefined) return dtype;
    }
    for (const DType dtype : {own == DType::float64 ? DType::float32 : own, DType::int32, DType::float32}) {
      if (parameter.types.contains(dtype) && (floats.contains(dtype) || !floats.contains(own))) return dtype;
    }
    return own;
  }

  ir::Value* add_literal(const Operand& operand, const Parameter& parameter) {
    constant_op_ = &draft_.registry().required_role("constant");
    Tensor data = owned_copy(*operand.constant);
    if (!operand.has_exact_type) data = data.converted(type_for(parameter, data.dtype()));
    return literals_.emplace_back(block_.graph->add_value("", std::move(data)));
  }

  void add_constant_node(ir::Value* literal, const std::string& label) {
    ir::Node node = node_of(*constant_op_, draft_);
    const std::string wanted = draft_.scoped(node.op_type + ":0");
    literal->name = draft_.unused_name(wanted);
    while (std::count(outputs_.begin(), outputs_.end(), literal->name) > 0)
      literal->name = draft_.unused_name(literal->name + "/1");
    node.outputs = {literal};
    node.attributes = {
        {.name = "value", .type = TENON_ATTRIBUTE_TENSOR, .tensor = std::make_shared<Tensor>(literal->type)}};
    node.origin = origin_of(node, label);
    draft_.check(node);
    draft_.add_node(block_, std::move(node));
  }

  /// An op that exists to update an initializer needs one. A subgraph's input may yet be given one.
  void check_state(size_t i) const {
    const ir::Value* state = node_.inputs[i];
    if (state == nullptr || node_.op->inputs[i].replaced_by < 0 || !node_.op->has(TENON_OP_SIDE_EFFECT)) return;
    const auto& weights = draft_.model.graph->initializers;
    const bool is_parameter = state->producer == nullptr && state->graph != draft_.model.graph.get();
    require(is_parameter || std::count(weights.begin(), weights.end(), state) > 0, "its input ",
            node_.op->inputs[i].name, " is '", state->name, "', but must be a weight");
  }

  Draft& draft_;
  Block& block_;
  const SourceLine& at_;
  ir::Node node_;
  std::vector<ir::Value*> literals_;
  const OpEntry* constant_op_ = nullptr;  ///< makes the literals
  Outputs outputs_;
};

std::string type_in_role(const Draft& draft, std::string_view role, const SourceLine& at) {
  const OpEntry& op = blame(at, [&]() -> const OpEntry& { return draft.registry().required_role(role); });
  return qualified(op.domain, op.op_type);
}

ir::Node& producer_of(const Draft& draft, const Block& block, const std::string& tensor) {
  ir::Node* node = draft.find(block, tensor).producer;
  require(node != nullptr, "no node makes '", tensor, "': it is an input or a weight");
  return *node;
}

Builder::Names names_of(const std::vector<ir::Attribute>& attributes) {
  Builder::Names names;
  for (const ir::Attribute& attribute : attributes) names.push_back(attribute.name);
  return names;
}

const ir::Attribute& attribute_of(const ir::Node& node, const std::string& name) {
  const ir::Attribute* found = node.attribute(name);
  if (found == nullptr)
    fail(describe(node), " has no attribute '", name, "'", suggest(name, names_of(node.attributes)));
  return *found;
}

}  // namespace

Tensor owned_copy(const Tensor& data) {
  require(data.has_shape() && (data.has_value() || data.count() == 0), "expected a tensor with data, but found ", data);
  return data.clone();
}

}  // namespace building

using namespace building;

Outputs Builder::op(const std::string& type, const std::vector<Operand>& inputs, const NodeAttributes& attributes,
                    const NodeOptions& options, const SourceLine& at) {
  const bool is_custom = options.opset != 0;
  const OpEntry op =
      blame(at, [&] { return is_custom ? custom_op(*draft_, type, options.opset) : find_op(*draft_, type); });
  NewNode node(*draft_, *block_, op, at);
  if (is_custom) node.set_opset(options.opset);
  within([&] { return text(at.file, ":", at.line, ": ", type); },
         [&] {
           node.set_inputs(inputs);
           node.set_attributes(attributes);
           node.set_outputs(options);
         });
  return node.commit();
}

std::string Builder::constant(const Tensor& data, const SourceLine& at) {
  return op(type_in_role(*draft_, "constant", at), {}, {{"value", data}}, {}, at);
}

std::string Builder::checkpoint(const std::string& tensor, const SourceLine& at) {
  const Scope kept = annotations({{"recompute", "checkpoint"}}, at);
  return op(type_in_role(*draft_, "identity", at), {tensor}, {}, {}, at);
}

void Builder::annotate(const std::string& tensor, const NodeAttributes& annotations, const SourceLine& at) {
  blame(at, [&] {
    ir::Node& node = producer_of(*draft_, *block_, tensor);
    std::vector<ir::Attribute> all = node.attributes;
    const Registry& registry = draft_->registry();
    const OpEntry* op = registry.find(node.domain, node.op_type, node.opset);
    for (const NodeAttribute& given : annotations) put(all, convert_annotation(given, op, registry));
    draft_->edit(node, std::move(all));
  });
}

void Builder::add_attribute(const std::string& tensor, const NodeAttribute& attribute, const SourceLine& at) {
  blame(at, [&] {
    const ir::Node& node = producer_of(*draft_, *block_, tensor);
    require(node.attribute(attribute.name) == nullptr, describe(node), " already has the attribute '", attribute.name,
            "'");
  });
  set_attribute(tensor, attribute, at);
}

void Builder::set_attribute(const std::string& tensor, const NodeAttribute& attribute, const SourceLine& at) {
  blame(at, [&] {
    ir::Node& node = producer_of(*draft_, *block_, tensor);
    // A new graph could read what is computed from the node itself.
    require(!std::holds_alternative<Builder>(attribute.value), "the attribute '", attribute.name,
            "' is a graph, which only a new node can be given");
    const OpEntry* op = draft_->registry().find(node.domain, node.op_type, node.opset);
    std::vector<ir::Attribute> all = node.attributes;
    put(all, convert_attribute(attribute, op, *draft_, *block_));
    draft_->edit(node, std::move(all));
  });
}

void Builder::remove_attribute(const std::string& tensor, const std::string& name, const SourceLine& at) {
  blame(at, [&] {
    ir::Node& node = producer_of(*draft_, *block_, tensor);
    std::vector<ir::Attribute> all = node.attributes;
    all.erase(all.begin() + (&attribute_of(node, name) - node.attributes.data()));
    draft_->edit(node, std::move(all));
  });
}

Builder::Names Builder::attribute_names(const std::string& tensor, const SourceLine& at) const {
  return blame(at, [&] { return names_of(producer_of(*draft_, *block_, tensor).attributes); });
}

NodeAttribute Builder::attribute(const std::string& tensor, const std::string& name, const SourceLine& at) const {
  return blame(at, [&] { return to_node_attribute(attribute_of(producer_of(*draft_, *block_, tensor), name)); });
}

}  // namespace tenon
