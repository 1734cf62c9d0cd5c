#include "core/compile/emitter.hpp"

#include <atomic>
#include <utility>

#include "core/compile/derived_shapes.hpp"
#include "core/compile/fold.hpp"
#include "core/compile/precision.hpp"
#include "core/packs/host.hpp"
#include "core/packs/schema.hpp"
#include "core/run/call.hpp"
#include "core/support/hash.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

constexpr int max_rule_depth = 100;

/// Gives each anonymous unknown size an identity.
Tensor with_symbols(const Tensor& type) {
  static std::atomic<int64_t> last_symbol = TENON_UNKNOWN;
  if (type.rank() < 0 || type.count() >= 0 || type.is_sequence() || type.is_optional()) return type;
  Dims dims = type.dims();
  for (Dim& dim : dims) {
    if (dim.raw() == TENON_UNKNOWN) dim = --last_symbol;
  }
  return Tensor::of_type(type.dtype(), dims);
}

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

/// The inputs of a body that is being lowered. A scalar becomes a vector where the file declares one of one element,
/// as some producers do for a trip's number.
Values inputs_as_declared(Emitter& body, const ir::Graph& source) {
  Values inputs = body.graph().inputs;
  for (size_t i = 0; i < std::min(inputs.size(), source.inputs.size()); ++i) {
    const Tensor& given = inputs[i]->type;
    const Tensor& declared = source.inputs[i]->type;
    if (given.rank() != 0 || given.is_sequence() || given.is_optional()) continue;
    if (declared.rank() != 1 || declared.count() != 1) continue;
    inputs[i] = body.emit_role("reshape", {inputs[i], body.constant(Tensor::filled(DType::int64, {1}, 1))});
  }
  return inputs;
}

/// Such a node copies its table's rows as bytes, so the table can stay in its file, and mostly unread.
bool looks_up_rows(const Node& node, const Registry& registry) {
  const Value* table = node.inputs[0];
  if (table == nullptr || is_aligned(table->type) || node.op != registry.role("lookup") || node.op->is_overridden)
    return false;
  const ir::Attribute* axis = node.attribute("axis");
  return (axis == nullptr || axis->ints == Ints{0}) && table->type.bytes() / table->type.shape()[0] > sizeof(uint64_t);
}

bool is_newest(const OpEntry& op, const Registry& registry) { return &op == registry.find(op.domain, op.op_type, 0); }

/// Such a node is folded, now or later, or is shape arithmetic.
bool follows_from_constants(const Node& node) {
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!node.reads(i) || node.inputs[i]->type.raw() != nullptr) continue;
    if (node.inputs[i]->producer == nullptr || !node.inputs[i]->producer->waits) return false;
  }
  return true;
}

/// What a pack makes of a model's node that a producer means differently, or that the schema would refuse.
Values imported(Emitter& emitter, const Node& node) {
  const OpEntry* reader = emitter.context().registry->role("import:" + node.op->name());
  if (reader == nullptr || !reader->rules[TENON_RULE_SIMPLIFY]) return {};
  return emitter.apply(reader->rules[TENON_RULE_SIMPLIFY], node, node.outputs.size(), true);
}

void allow_bf16(Node& node) {
  ir::Origin origin = *node.origin;
  origin.annotations.push_back(ir::Attribute::integer(TENON_BF16_ANNOTATION, 1));
  node.origin = std::make_shared<const ir::Origin>(std::move(origin));
}

}  // namespace

void learn(Value& value, const Tensor& other) {
  const Tensor& type = value.type;
  if (value.producer == nullptr || other.rank() < 0 || type.count() >= 0 || type.is_sequence() || type.is_optional())
    return;
  Dims dims = other.dims();
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (Dim(type.shape()[axis]).known()) dims[axis] = type.shape()[axis];
  }
  value.type = Tensor::of_type(type.dtype(), dims);
}

Emitter::Emitter(Context& context, std::shared_ptr<ir::Graph> graph, Emitter* parent)
    : context_(context), graph_(std::move(graph)), parent_(parent) {
  if (parent == nullptr) return;
  agent = {parent->agent.origin, mix(parent->agent.random_id, 0), 0, parent->agent.pack};
  keeps_compact = parent->keeps_compact;
}

Value* Emitter::input(std::string name, const Tensor& type) {
  Tensor described = Tensor::of_type(*type.abi());
  described.set_device(nullptr);  // placement comes later
  return graph_->add_input(std::move(name), with_symbols(described));
}

Value* Emitter::constant(Tensor tensor, std::string name) {
  // A graph that is saved must keep each initializer in one piece, so it cannot have a copy for some of the readers.
  if (context_.goal != Context::Goal::run && !is_aligned(tensor)) tensor = aligned(tensor);
  if (!name.empty() || tensor.bytes() > small_constant_bytes)
    return graph_->add_value(std::move(name), std::move(tensor));
  std::string key = {static_cast<char>(tensor.dtype()), static_cast<char>(tensor.rank())};
  key.append(reinterpret_cast<const char*>(tensor.shape().begin()), tensor.rank() * sizeof(int64_t));
  key.append(reinterpret_cast<const char*>(tensor.raw()), tensor.bytes());
  Value*& value = small_constants_[key];
  if (value == nullptr || !value->is_constant()) value = graph_->add_value("", std::move(tensor));
  return value;
}

Value* Emitter::derived_constant(const Tensor& tensor, std::string name) {
  Value* value = constant(context_.constants->share(tensor), std::move(name));
  if (tensor.has_shape() && tensor.bytes() >= large_constant_bytes) fresh_constants_.push_back(value);
  return value;
}

void Emitter::drop_unused_constants(const Values& kept) {
  for (Value* value : std::exchange(fresh_constants_, {})) {
    if (value->uses.empty() && !value->is_result && std::ranges::count(kept, value) == 0) value->drop_data();
  }
}

/// A weight lies where its file has it, which need not suit its element type.
Value* Emitter::readable(Value* value) {
  if (value == nullptr || is_aligned(value->type)) return value;
  Value*& copy = aligned_copies_[value];
  if (copy == nullptr || !copy->is_constant()) copy = derived_constant(aligned(value->type), value->name);
  return copy;
}

Value* Emitter::local(Value* value) {
  value = ir::current(value);
  if (value == nullptr || value->graph == graph_.get()) return value;
  const Node* waiting = value->producer != nullptr && value->producer->waits ? value->producer : nullptr;
  if (!value->is_constant() && waiting == nullptr) {
    require(parent_ != nullptr, "a value was used outside the graph that has it");
    return graph_->capture(parent_->local(value));
  }
  // A body has constants of its own, so that its rewrites see them.
  Value* copy = ir::current(outer_constants_[value]);
  if (copy != nullptr && (copy->is_constant() || copy->producer != nullptr)) return copy;
  if (waiting == nullptr) return outer_constants_[value] = constant(value->type, value->name);
  const Values copies = emit(*waiting);
  return outer_constants_[value] = copies[std::ranges::find(waiting->outputs, value) - waiting->outputs.begin()];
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
  const bool has_newer_form = node.op->rules[TENON_RULE_EXPANSION] && !is_newest(*node.op, *context_.registry);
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
  const bool stays = context_.met_foreign_op && !is_foreign && is_newest(op, *context_.registry);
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

void Emitter::infer(Node& node) {
  const OpEntry& op = *node.op;
  const auto may_run = [&](const KernelEntry& kernel) {
    return kernel.device == "cpu" || kernel.device == context_.device;
  };
  const bool may_stay = node.is_held || std::ranges::any_of(op.kernels, may_run);
  if (may_stay && !op.shape_rule && op.rules[TENON_RULE_EXPANSION] && !node.region && !node.has_bodies())
    node.infer_shapes = DerivedShapes(context_, node, lower_expansion);
  std::vector<Tensor*> results;
  for (Value* output : node.outputs) results.push_back(output != nullptr ? &output->type : nullptr);
  Call call(node, ir::types_of(node.inputs), results);
  // Each trial starts from the body as it was given.
  const std::vector<ir::Attribute> given = node.has_bodies() ? node.attributes : std::vector<ir::Attribute>();
  call.lower_body = [&](const char* name, std::span<const Tensor> input_types) {
    const size_t index = node.attribute(name) - node.attributes.data();
    Emitter& inner = begin_body(input_types);
    inner.graph().name = given[index].body.graph->name;
    const auto lower = [&] {
      return inner.inline_body(given[index].body, inputs_as_declared(inner, *given[index].body.graph));
    };
    node.attributes[index].body = inner.end_body(within([&] { return text("in ", name); }, lower));
  };
  if (node.op->shape_rule) require_known(*node.op->shape_rule.pack, node);
  call.infer();
  for (Tensor* type : results) {
    if (type != nullptr) *type = with_symbols(*type);
  }
  if (given.empty()) return;
  node.gather_captures();
  for (const ir::Attribute& attribute : node.attributes) {
    if (!attribute.body.graph) continue;
    for (const Node* inner : attribute.body.graph->nodes) node.traits |= inner->traits & ir::impure;
  }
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

Value* Emitter::emit_role(const std::string& role, Values inputs, std::vector<ir::Attribute> attributes) {
  const OpEntry& op = context_.registry->required_role(role);
  const Values results = emit(op, std::move(inputs), std::move(attributes), op.outputs.empty() ? 0 : 1);
  return results.empty() ? nullptr : results[0];
}

Value* Emitter::cast(Value* value, DType dtype) {
  if (value->type.dtype() == dtype) return value;
  return emit_role("cast", {value}, {ir::Attribute::integer("to", static_cast<int64_t>(dtype))});
}

Value* Emitter::resolve(const Value* value, Bindings& bindings) {
  value = ir::current(const_cast<Value*>(value));
  if (value == nullptr) return nullptr;
  Value*& bound = bindings[value];
  if (bound == nullptr) {
    require(value->is_constant(), "the value '", value->name, "' is needed but not computed");
    bound = constant(value->type, value->name);
  }
  return ir::current(bound);
}

void Emitter::lower(const Node& node, Bindings& bindings) {
  Node draft = node;
  for (Value*& input : draft.inputs) input = resolve(input, bindings);
  for (ir::Attribute& attribute : draft.attributes) {
    for (Value*& outer : attribute.body.captured) outer = resolve(outer, bindings);
  }
  if (draft.op == nullptr) draft.op = context_.registry->find(node.domain, node.op_type, node.opset);
  const Values inputs = draft.inputs;
  const auto place = [&, op = draft.op] {
    Node described = node;
    described.op = op;
    return describe(described) + describe_inputs(node, ir::types_of(inputs));
  };
  within(place, [&] {
    require(draft.op != nullptr, "no pack offers this op");
    if (context_.mixed_precision && node.op == nullptr && draft.op->has(TENON_OP_SAFE_IN_BF16)) allow_bf16(draft);
    const Agent outer = std::exchange(agent, {draft.origin, node.random_id, agent.position});
    // A rule that inlines a body may still hold constants that nothing reads yet.
    const bool is_outermost = context_.depth == 0;
    if (is_outermost) fresh_constants_.clear();
    const bool was_as_written = std::exchange(is_as_written_, node.op == nullptr);
    Values results = node.op == nullptr ? imported(*this, draft) : Values();
    if (std::ranges::none_of(results, std::identity())) results = emit(std::move(draft));
    is_as_written_ = was_as_written;
    if (is_outermost) drop_unused_constants(results);
    agent = outer;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] == nullptr) continue;
      require(results[i] != nullptr, "nothing is computed for its output '", node.outputs[i]->name, "'");
      bindings[node.outputs[i]] = results[i];
      if (results[i]->name.empty() && results[i]->producer != nullptr) results[i]->name = node.outputs[i]->name;
    }
  });
}

Values Emitter::inline_body(const ir::Body& body, const Values& inputs) {
  const ir::Graph& source = *body.graph;
  require(inputs.size() == source.inputs.size(), "the graph '", source.name, "' has ", source.inputs.size(),
          " inputs, but is given ", inputs.size());
  Bindings bindings;
  for (size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i] != nullptr, "input ", i, " of the graph '", source.name, "' is absent");
    bindings[source.inputs[i]] = inputs[i];
  }
  for (size_t i = 0; i < source.captures.size(); ++i) bindings[source.captures[i]] = body.captured[i];
  for (const Node* node : source.nodes) lower(*node, bindings);
  Values outputs;
  for (const ir::Output& output : source.outputs) outputs.push_back(local(resolve(output.value, bindings)));
  return outputs;
}

Emitter& Emitter::begin_body(std::span<const Tensor> input_types) {
  Emitter& inner = children_.emplace_back(context_, std::make_shared<ir::Graph>(), this);
  for (const Tensor& type : input_types) inner.input("", type);
  return inner;
}

const ir::Body& Emitter::end_body(const Values& outputs) {
  for (Value* output : outputs) {
    require(output != nullptr, "an output of a body is absent");
    graph_->add_output("", readable(local(output)));
  }
  graph_->prune();
  return finished_ = {{}, graph_, graph_->captured};
}

Values Emitter::apply(const Callback<TenonRule>& rule, const Node& node, size_t result_count, bool is_optional,
                      TenonValue* const* output_gradients, uint8_t* needed) {
  require(context_.depth < max_rule_depth, "expansions are nested more than ", max_rule_depth, " levels deep");
  if (is_optional && unknown_to(*rule.pack, node) != nullptr) return Values(result_count);
  require_known(*rule.pack, node);
  std::vector<TenonValue*> handles(result_count);
  TenonRuleCall call = {
      sizeof call, context_.training ? 1 : 0, context_.device.c_str(), this, &node, handles.data(), output_gradients,
      needed};
  Agent outer = std::exchange(agent, {node.origin, node.random_id, in_place ? node.position : 0, rule.pack});
  ++context_.depth;
  const TenonStatus status = rule.function(rule.user, &call);
  --context_.depth;
  const Agent done = std::exchange(agent, std::move(outer));
  if (is_optional && status == TENON_NOT_YET) return Values(result_count);
  check(status);
  for (const auto& [old_value, new_value] : done.replacements) replace(old_value, new_value);
  Values results;
  for (TenonValue* handle : handles) results.push_back(local(static_cast<Value*>(handle)));
  const bool has_acted = !is_optional || !done.replacements.empty() || std::ranges::any_of(results, std::identity());
  if (context_.observer && has_acted) context_.observer(node, rule);
  return results;
}

Values Emitter::expand(const Node& node) {
  const bool was_as_written = is_as_written_;
  is_as_written_ = is_as_written_ && context_.holds_nodes && !is_newest(*node.op, *context_.registry);
  Values results = apply(node.op->rules[TENON_RULE_EXPANSION], node, node.outputs.size());
  is_as_written_ = was_as_written;
  for (size_t i = 0; i < results.size(); ++i) {
    if (node.outputs[i] == nullptr || results[i] == nullptr) continue;
    const Tensor& inferred = node.outputs[i]->type;
    require(!node.op->shape_rule || is_compatible(results[i]->type, inferred), "its expansion makes output ", i, " ",
            results[i]->type, ", but ", inferred, " is expected");
    // The shape rule may know more than the expansion's nodes do.
    if (node.op->shape_rule) learn(*results[i], inferred);
  }
  return results;
}

void Emitter::expand_in_place(Node& node) {
  node.set_retired(true);
  const bool was_in_place = std::exchange(in_place, true);
  const Values results = expand(node);
  in_place = was_in_place;
  replace_outputs(node, results);
}

void Emitter::release_held_nodes() {
  graph_->prune();
  const Agent outer = agent;
  const bool was_in_place = std::exchange(in_place, true);
  for (Node* node : std::vector(graph_->nodes)) {
    if (!node->is_held) continue;
    node->set_retired(true);
    agent = {node->origin, node->random_id, node->position};
    within([&] { return describe(*node) + describe_inputs(*node, ir::types_of(node->inputs)); },
           [&] { replace_outputs(*node, emit(*node)); });
  }
  in_place = was_in_place;
  agent = outer;
  graph_->prune();
}

void Emitter::replace_outputs(const Node& node, const Values& results) {
  for (size_t i = 0; i < results.size(); ++i) {
    Value* output = node.outputs[i];
    const bool is_used = output != nullptr && (!output->uses.empty() || output->is_result);
    if (output != nullptr && (is_used || results[i] != nullptr)) replace(output, results[i]);
  }
}

void Emitter::replace(Value* old_value, Value* new_value) {
  old_value = ir::current(old_value);
  new_value = local(new_value);
  if (old_value == new_value) return;
  require(new_value != nullptr && old_value->producer != nullptr,
          "only a node's output can be replaced, and only by a value");
  require(is_compatible(new_value->type, old_value->type), "a value of ", old_value->type,
          " cannot be replaced by one of ", new_value->type);
  learn(*new_value, old_value->type);
  if (new_value->name.empty() && new_value->producer != nullptr) new_value->name = old_value->name;
  // A rule may replace a later node than its own, such as an update that must wait for the weight's other readers.
  if (in_place && new_value->producer != nullptr && new_value->uses.empty()) {
    new_value->producer->position = std::max(new_value->producer->position, old_value->producer->position);
  }
  replaced.push_back(old_value->producer);
  graph_->replace(old_value, new_value);
}

}  // namespace tenon
