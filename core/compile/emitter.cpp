#include "core/compile/emitter.hpp"

#include <utility>

#include "core/compile/fold.hpp"
#include "core/compile/precision.hpp"
#include "core/packs/schema.hpp"
#include "core/run/call.hpp"
#include "core/support/hash.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

uint64_t hash_of(const Node& node) {
  auto hash = reinterpret_cast<uint64_t>(node.op);
  for (const Value* input : node.inputs) hash = mix(hash, reinterpret_cast<uint64_t>(input));
  for (const ir::Attribute& attribute : node.attributes) {
    for (const int64_t number : attribute.ints) hash = mix(hash, number);
    for (const double number : attribute.floats) hash = mix(hash, bit_cast<uint64_t>(number));
    hash =
        mix(hash, std::hash<std::string>()(attribute.chars) + reinterpret_cast<uint64_t>(attribute.body.graph.get()));
  }
  return hash;
}

/// Such a node copies its table's rows as bytes, so the table can stay in its file, and mostly unread.
bool looks_up_rows(const Node& node, const Registry& registry) {
  const Value* table = node.inputs[0];
  if (table == nullptr || is_aligned(table->type) || node.op != registry.role("lookup") || node.op->is_overridden)
    return false;
  const ir::Attribute* axis = node.attribute("axis");
  return (axis == nullptr || axis->ints == Ints{0}) && table->type.bytes() / table->type.shape()[0] > sizeof(uint64_t);
}

/// Such a node is folded, now or later, or is shape arithmetic.
bool follows_from_constants(const Node& node) {
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!node.reads(i) || node.inputs[i]->type.raw() != nullptr) continue;
    if (node.inputs[i]->producer == nullptr || !node.inputs[i]->producer->waits) return false;
  }
  return true;
}

}  // namespace

Emitter::Emitter(Context& context, std::shared_ptr<ir::Graph> graph, Emitter* parent)
    : context_(context), graph_(std::move(graph)), parent_(parent) {
  if (parent == nullptr) return;
  agent = {parent->agent.origin, mix(parent->agent.random_id, 0), 0, parent->agent.pack};
  keeps_compact = parent->keeps_compact;
}

Values Emitter::emit(Node node) {
  for (size_t i = 0; i < node.input_count; ++i) {
    node.inputs[i] = local(node.inputs[i]);
    if (i > 0 || !looks_up_rows(node, *context_.registry)) node.inputs[i] = readable(node.inputs[i]);
  }
  skip_implicit_rounding(node, *context_.registry);
  while (node.input_count > node.op->inputs.size() && node.inputs[node.input_count - 1] == nullptr) --node.input_count;
  while (node.outputs.size() > node.op->outputs.size() && node.outputs.back() == nullptr) node.outputs.pop_back();
  for (ir::Attribute& attribute : node.attributes) {
    for (Value*& outer : attribute.body.captured) outer = local(outer);
  }
  node.gather_captures();
  node.traits = node.op->traits;
  node.position = agent.position;
  node.retired = false;
  node.waits = false;
  if (!node.region) node.infer_shapes = nullptr;

  std::vector<Tensor> types = check_against_schema(node);
  node.outputs.resize(types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    const Parameter& parameter = node.op->output(i);
    const bool is_wanted = node.outputs[i] != nullptr || !parameter.has(TENON_PARAM_OPTIONAL);
    node.outputs[i] = is_wanted ? graph_->add_value("", std::move(types[i])) : nullptr;
  }
  const OpEntry& op = *node.op;
  const Values inputs = node.inputs;
  Values results = settle(node);
  record_state(op, inputs, results);
  return results;
}

Values Emitter::emit(const OpEntry& op, Values inputs, std::vector<ir::Attribute> attributes, size_t output_count) {
  static Value wanted;
  Node node{{}, "", op.domain, op.op_type, op.since};
  node.input_count = inputs.size();
  node.inputs = std::move(inputs);
  node.outputs.assign(output_count, &wanted);
  node.attributes = std::move(attributes);
  node.op = &op;
  node.origin = agent.origin;
  node.random_id = agent.random_id = mix(agent.random_id, 1);
  return within([&] { return qualified(op.domain, op.op_type); }, [&] { return emit(std::move(node)); });
}

Values Emitter::settle(Node& node) {
  const OpEntry& op = *node.op;
  if (const auto& simplify = op.rules[TENON_RULE_SIMPLIFY]) {
    Values results = apply(simplify, node, node.outputs.size(), true);
    if (std::any_of(results.begin(), results.end(), std::identity())) return results;
  }
  if (const Node* twin = find_twin(node)) {
    Values results = twin->outputs;
    std::transform(results.begin(), results.end(), results.begin(), ir::current);
    return results;
  }
  node.is_held = should_hold(node);
  infer(node);
  if (node.is_held) return fold_or_add(node);

  const bool has_kernel = find_kernel(node, "cpu") != nullptr || has_device_kernel(node);
  if (const std::optional<DType> wide = wider_type(node, has_kernel, context_)) return widen(*this, node, *wide);
  const bool can_run = has_kernel || has_wider_kernel(node);
  if (context_.goal == Context::Goal::save_standard) return in_standard_form(node, can_run);
  return !can_run && op.rules[TENON_RULE_EXPANSION] ? expand(node) : fold_or_add(node);
}

bool Emitter::should_hold(const Node& node) const {
  if (!context_.holds_nodes || !is_as_written_ || context_.goal != Context::Goal::run) return false;
  const bool has_newer_form = node.op->rules[TENON_RULE_EXPANSION] && !context_.registry->is_newest(*node.op);
  return !has_newer_form && !node.has(ir::impure) && !node.has_bodies() && !follows_from_constants(node);
}

/// Only the host folds, so an op that it can expand is expanded for constants.
bool Emitter::has_device_kernel(const Node& node) const {
  return context_.stream && node.op->has_kernel(context_.device, kernel_type(node)) &&
         !(node.op->rules[TENON_RULE_EXPANSION] && follows_from_constants(node));
}

/// An op of another domain is expanded. A standard op whose expansion would need one stays itself.
Values Emitter::in_standard_form(Node& node, bool can_run) {
  const OpEntry& op = *node.op;
  const bool is_foreign = !is_standard(node.domain);
  if (is_foreign) context_.met_foreign_op = true;
  if (!op.rules[TENON_RULE_EXPANSION] || (can_run && !is_foreign)) return fold_or_add(node);

  const bool met_before = std::exchange(context_.met_foreign_op, false);
  Values results = expand(node);
  const bool stays = context_.met_foreign_op && !is_foreign && context_.registry->is_newest(op);
  context_.met_foreign_op = met_before || (context_.met_foreign_op && !stays);
  if (!stays) return results;
  for (size_t i = 0; i < results.size(); ++i) {
    if (node.outputs[i] != nullptr) node.outputs[i]->type = Tensor::of_type(*results[i]->type.abi());
  }
  return graph_->add_node(std::move(node))->outputs;
}

Values Emitter::fold_or_add(Node& node) {
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const bool is_typed = node.outputs[i] == nullptr || node.outputs[i]->type.dtype() != DType::undefined;
    require(is_typed, "the type of its output ", node.op->output(i).name, " cannot be inferred");
  }
  const bool is_eager = context_.optimize && context_.goal == Context::Goal::run;
  const Folding folding = !is_eager ? Folding::small : keeps_compact ? Folding::compact : Folding::all;
  // A device's kernels could not read the tape that the host makes.
  const bool makes_tape = context_.stream && node.op->has_opaque_output();
  if (!makes_tape && fold(node, folding)) {
    Values constants;
    for (Value* output : node.outputs) {
      constants.push_back(output != nullptr ? derived_constant(std::exchange(output->type, {})) : nullptr);
    }
    return constants;
  }
  const Node* added = graph_->add_node(std::move(node));
  if (!added->has(ir::impure)) nodes_by_hash_.emplace(hash_of(*added), added);
  return added->outputs;
}

bool Emitter::fold_now(Node& node) {
  if (!fold(node, Folding::all)) return false;
  for (Value* output : node.outputs) {
    if (output == nullptr) continue;
    Value* folded = derived_constant(output->type);
    output->drop_data();
    graph_->replace(output, folded);
  }
  return true;
}

const Node* Emitter::find_twin(const Node& node) const {
  const auto [first, last] = nodes_by_hash_.equal_range(hash_of(node));
  for (auto entry = first; entry != last; ++entry) {
    const Node& twin = *entry->second;
    const auto same_presence = [](const Value* a, const Value* b) { return (a == nullptr) == (b == nullptr); };
    if (!twin.retired && twin.op == node.op && twin.inputs == node.inputs && twin.attributes == node.attributes &&
        twin.origin->annotations == node.origin->annotations &&
        std::equal(twin.outputs.begin(), twin.outputs.end(), node.outputs.begin(), node.outputs.end(), same_presence) &&
        std::none_of(twin.outputs.begin(), twin.outputs.end(),
                     [](Value* v) { return v != nullptr && v->replacement != nullptr; })) {
      return &twin;
    }
  }
  return nullptr;
}

void Emitter::record_state(const OpEntry& op, const Values& inputs, const Values& results) {
  if (context_.goal != Context::Goal::run || !(context_.training || op.has(TENON_OP_SIDE_EFFECT))) return;
  for (size_t i = 0; i < std::min(inputs.size(), op.inputs.size()); ++i) {
    const int output = op.inputs[i].replaced_by;
    if (output < 0 || output >= std::ssize(results) || results[output] == nullptr || inputs[i] == nullptr) continue;
    Value* state = inputs[i];
    while (state->producer != nullptr && state->producer->has(TENON_OP_IDENTITY)) state = state->producer->inputs[0];
    if (state->is_variable) {
      require(parent_ == nullptr, "it updates '", state->name, "' inside a branch or a loop, which is not supported");
      graph_->set_update(state, results[output]);
    } else if (state->is_constant() && !state->name.empty()) {
      context_.unexpected_state.insert(state->name);
    } else {
      require(!op.has(TENON_OP_SIDE_EFFECT), "its input ", op.inputs[i].name, " must be an initializer");
    }
  }
}

Value* Emitter::emit_role(const std::string& role, Values inputs, std::vector<ir::Attribute> attributes) {
  const OpEntry& op = context_.registry->required_role(role);
  const Values results = emit(op, std::move(inputs), std::move(attributes), op.outputs.empty() ? 0 : 1);
  return results.empty() ? nullptr : results[0];
}

Value* Emitter::cast(Value* value, DType dtype) {
  if (value->type.dtype() == dtype) return value;
  return emit_role("cast", {value}, {ir::Attribute::integer("to", static_cast<int64_t>(dtype))});
}

}  // namespace tenon
