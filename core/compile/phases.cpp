#include "core/compile/phases.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <unordered_set>

#include "core/run/memory_limit.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

// So that a long stretch without weights does not hold all its values at once.
constexpr int most_nodes_in_phase = 8;
// The first number of `__output_tensor_location`.
enum Location { on_chip = 0, off_chip = 1 };

std::optional<int64_t> annotated_number(const Node& node, std::string_view name) {
  const ir::Attribute* found = node.origin->annotation(name);
  return found != nullptr && !found->ints.empty() ? std::optional(found->ints[0]) : std::nullopt;
}

bool is_large_weight(const Value& value) { return (value.is_variable || value.is_constant()) && may_be_large(value); }

/// A gradient's sum or norm is taken as soon as it is made, so that it need not come back for that.
void reduce_early(ir::Graph& graph) {
  for (Node* node : graph.nodes) {
    if (node->has(ir::impure) || node->outputs.size() != 1 || node->inputs.empty() || !node->reads(0)) continue;
    const Value& reduced = *node->inputs[0];
    const auto is_fixed = [](const Value* other) { return other == nullptr || other->is_constant(); };
    if (node->outputs[0] == nullptr || node->outputs[0]->type.rank() != 0 || reduced.producer == nullptr) continue;
    if (std::all_of(node->inputs.begin() + 1, node->inputs.end(), is_fixed))
      node->position = reduced.producer->position;
  }
  graph.prune();
}

void number_phases(const ir::Graph& graph) {
  int64_t phase = 0;
  int node_count = 0;
  std::optional<int64_t> last_asked;
  std::unordered_set<const Value*> weights;  // of this phase
  for (Node* node : graph.nodes) {
    std::vector<const Value*> own;
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      if (node->reads(i) && is_large_weight(*node->inputs[i])) own.push_back(node->inputs[i]);
    }
    const bool brings_weight = std::ranges::any_of(own, [&](const Value* weight) { return !weights.contains(weight); });
    const bool is_full = node_count >= most_nodes_in_phase || (brings_weight && !weights.empty());
    const std::optional<int64_t> asked = annotated_number(*node, "__execution_phase");
    if (asked ? asked != last_asked : is_full) {
      ++phase;
      node_count = 0;
      weights.clear();
      last_asked = asked;
    }
    node->phase = phase;
    ++node_count;
    weights.insert(own.begin(), own.end());
  }
}

}  // namespace

bool may_be_large(const Value& value) {
  const Tensor& type = value.type;
  if (type.is_sequence() || type.is_optional() || type.dtype() == DType::string) return false;
  return !type.has_shape() || type.bytes() >= least_outside_bytes;
}

void follow_priorities(ir::Graph& graph) {
  const auto priority = [](const Node* node) {
    const ir::Attribute* found = node->origin->annotation("__schedule_priority");
    return found != nullptr && !found->floats.empty() && !std::isnan(found->floats[0]) ? found->floats[0] : 0;
  };
  if (std::ranges::all_of(graph.nodes, [&](const Node* node) { return priority(node) == 0; })) return;
  const auto renumber = [&] {
    for (size_t i = 0; i < graph.nodes.size(); ++i) graph.nodes[i]->position = static_cast<int64_t>(i) + 1;
  };
  std::ranges::stable_sort(graph.nodes, std::greater(), priority);
  renumber();
  graph.sort();
  renumber();
}

void divide_into_phases(ir::Graph& graph, Thrift thrift) {
  reduce_early(graph);
  number_phases(graph);
  int64_t last_check = 0;
  for (const Node* node : graph.nodes) {
    if (node->has(TENON_OP_SIDE_EFFECT) && !graph.updates.empty()) last_check = node->position;
  }
  for (const Node* node : graph.nodes) {
    const std::optional<int64_t> location = annotated_number(*node, "__output_tensor_location");
    for (Value* output : node->outputs) {
      if (output == nullptr || !may_be_large(*output)) continue;
      const std::vector<Node*> readers = output->readers();
      const auto is_late = [&](const Node* reader) { return reader->phase > node->phase + 1; };
      const auto is_update = [&](const Node* reader) { return reader->position > last_check; };
      const bool awaits_check =
          node->position < last_check && (output->is_result || std::ranges::any_of(readers, is_update));
      const bool idles = std::ranges::any_of(readers, is_late);
      output->is_parked =
          awaits_check || location == off_chip || (idles && thrift == Thrift::idle && location != on_chip);
    }
  }
}

}  // namespace tenon
