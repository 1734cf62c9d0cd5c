// Emitting the nodes of another graph: a file's, or a body's.
#include <utility>

#include "core/compile/emitter.hpp"
#include "core/packs/schema.hpp"
#include "core/run/call.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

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

}  // namespace tenon
