// Calling the packs' rules, and putting their results in the place of a node's outputs.
#include <utility>

#include "core/compile/emitter.hpp"
#include "core/packs/host.hpp"
#include "core/packs/schema.hpp"
#include "core/run/call.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

constexpr int max_rule_depth = 100;

}  // namespace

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
  is_as_written_ = is_as_written_ && context_.holds_nodes && !context_.registry->is_newest(*node.op);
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
