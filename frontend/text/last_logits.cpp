#include "frontend/text/last_logits.hpp"

#include <algorithm>
#include <set>

#include "tenon/outline.hpp"

namespace tenon::language {
namespace {

using Nodes = std::vector<NodeOutline>;
using NameSet = std::set<std::string, std::less<>>;

bool is_elementwise(const NodeOutline& node) {
  return NameSet{"Add", "Cast", "Div", "Identity", "Mul", "Tanh"}.contains(node.op);
}

/// Each row of its first input gives a row of its result.
bool is_product(const NodeOutline& node) {
  const NameSet ops = {"MatMul",        "MatMulNBits",           "MatMulBnb4",
                       "MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"};
  return ops.contains(node.op) && !node.inputs.empty();
}

bool has_any(const NameSet& names, const std::vector<std::string>& values) {
  return std::ranges::any_of(values, [&](const std::string& name) { return !name.empty() && names.contains(name); });
}

/// The last product from which elementwise ops lead to the logits.
Nodes::const_iterator find_head(const Nodes& nodes) {
  NameSet wanted = {"logits"};
  for (auto node = nodes.end(); node != nodes.begin();) {
    if (!has_any(wanted, (--node)->outputs)) continue;
    if (is_product(*node)) return node;
    if (is_elementwise(*node)) wanted.insert(node->inputs.begin(), node->inputs.end());
  }
  return nodes.end();
}

/// Whether all that follows from `first` is the head or elementwise, and no part of the cache.
bool only_leads_to_logits(const Nodes& nodes, Nodes::const_iterator first, Nodes::const_iterator head) {
  NameSet following(first->outputs.begin(), first->outputs.end());
  for (auto node = first + 1; node != nodes.end(); ++node) {
    if (!has_any(following, node->inputs)) continue;
    if (node != head && !is_elementwise(*node)) return false;
    following.insert(node->outputs.begin(), node->outputs.end());
  }
  return std::ranges::none_of(following, [](const std::string& name) { return name.starts_with("present"); });
}

}  // namespace

Model with_last_logits(const Model& decoder) {
  const Nodes nodes = nodes_of(decoder);
  const auto head = find_head(nodes);
  if (head == nodes.end()) return decoder;
  const auto quantizer = std::ranges::find_if(nodes, [&](const NodeOutline& node) {
    return node.op == "DynamicQuantizeLinear" && has_any({head->inputs[0]}, node.outputs);
  });
  const auto first = std::min(quantizer, head);
  if (!only_leads_to_logits(nodes, first, head)) return decoder;
  return with_part_before(decoder, first - nodes.begin(), Model::from_text(R"(
    <ir_version: 8, opset_import: ["" : 13]>
    last_row (float[] tenon_rows) => (float[] tenon_last_row) {
      tenon_last = Constant <value = int64[1] {-1}> ()
      tenon_last_row = Gather <axis = -2> (tenon_rows, tenon_last)
    })"));
}

}  // namespace tenon::language
