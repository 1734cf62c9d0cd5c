#include "core/compile/claims.hpp"

#include <unordered_set>
#include <utility>

#include "core/compile/region.hpp"
#include "core/packs/host.hpp"
#include "core/packs/schema.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

/// Disjoint groups of a graph's nodes, with no cycle among them. At first each node is alone.
class Groups {
 public:
  explicit Groups(const ir::Graph& graph) {
    for (const Node* node : graph.nodes) {
      Group& group = groups_[node];
      group.leader = node;
      if (node->after != nullptr) group.sources.push_back(node->after);
      for (const Value* input : node->inputs) {
        if (input != nullptr && input->producer != nullptr) group.sources.push_back(input->producer);
      }
    }
  }

  const Node* leader(const Node* node) {
    while (groups_[node].leader != node) node = groups_[node].leader = groups_[groups_[node].leader].leader;
    return node;
  }

  /// Joins the groups at the ends of an edge, unless they are one, or another group lies between them.
  bool join(const Node* producer, const Node* consumer) {
    const Node* from = leader(producer);
    const Node* to = leader(consumer);
    if (from == to || has_detour(from, to)) return false;
    groups_[to].leader = from;
    std::vector<const Node*>& sources = groups_[from].sources;
    sources.insert(sources.end(), groups_[to].sources.begin(), groups_[to].sources.end());
    std::erase_if(sources, [&](const Node* source) { return leader(source) == from; });
    return true;
  }

 private:
  struct Group {
    const Node* leader = nullptr;
    std::vector<const Node*> sources;  // the nodes outside it from which edges come
  };

  bool has_detour(const Node* from, const Node* to) {
    std::unordered_set<const Node*> seen;
    std::vector<const Node*> pending = {to};
    while (!pending.empty()) {
      const Node* group = pending.back();
      pending.pop_back();
      for (const Node* source : groups_[group].sources) {
        const Node* earlier = leader(source);
        if (earlier == from && group != to) return true;
        if (earlier != from && seen.insert(earlier).second) pending.push_back(earlier);
      }
    }
    return false;
  }

  std::unordered_map<const Node*, Group> groups_;
};

/// A region gives no gradient, so in training it has no node that depends on a weight.
std::unordered_set<const Node*> nodes_after_variables(const ir::Graph& graph) {
  std::unordered_set<const Node*> found;
  const auto varies = [&](const Value* input) {
    return input != nullptr && (input->is_variable || found.contains(input->producer));
  };
  for (const Node* node : graph.nodes) {
    if (std::ranges::any_of(node->inputs, varies)) found.insert(node);
  }
  return found;
}

bool may_be_claimed(const Node& node) {
  const auto is_tensor = [](const Value* value) {
    return value == nullptr || !(value->type.is_sequence() || value->type.is_optional());
  };
  return (node.is_held || node.waits) && std::ranges::all_of(node.inputs, is_tensor) &&
         std::ranges::all_of(node.outputs, is_tensor);
}

const LoadedPack* claimant(Emitter& emitter, const Node& node, const std::vector<const LoadedPack*>& packs) {
  for (const LoadedPack* pack : packs) {
    if (unknown_to(*pack, node) != nullptr) continue;
    const TenonRegionCompiler& compiler = pack->region_compiler.value();
    int32_t claimed = 0;
    emitter.agent.pack = pack;
    within([&] { return text("the claim of pack ", pack->name, " on ", describe(node)); },
           [&] { return finished(compiler.claims(compiler.user, &emitter, &node, &claimed)); });
    if (claimed != 0) return pack;
  }
  return nullptr;
}

using Claims = std::unordered_map<const Node*, const LoadedPack*>;

/// The nodes of each region, in the graph's order.
std::vector<std::vector<Node*>> largest_regions(const ir::Graph& graph, const Claims& claims) {
  Groups groups(graph);
  for (bool has_joined = true; std::exchange(has_joined, false);) {
    for (const Node* node : graph.nodes) {
      if (!claims.contains(node)) continue;
      for (const Value* input : node->inputs) {
        const auto claim = claims.find(input != nullptr ? input->producer : nullptr);
        if (claim != claims.end() && claim->second == claims.at(node) && groups.join(claim->first, node))
          has_joined = true;
      }
    }
  }
  std::vector<std::vector<Node*>> regions;
  std::unordered_map<const Node*, size_t> numbers;
  for (Node* node : graph.nodes) {
    if (!claims.contains(node)) continue;
    const auto [slot, is_new] = numbers.emplace(groups.leader(node), regions.size());
    if (is_new) regions.emplace_back();
    regions[slot->second].push_back(node);
  }
  // What follows from constants alone is better folded.
  std::erase_if(regions, [](const auto& nodes) { return std::ranges::all_of(nodes, &Node::waits); });
  return regions;
}

void compile_or_fall_back(Emitter& emitter, const LoadedPack& pack, const std::vector<Node*>& nodes) {
  std::string label = "the region of " + nodes.front()->origin->label;
  if (nodes.size() > 1) label += text(" and ", nodes.size() - 1, " more");
  emitter.agent = {std::make_shared<ir::Origin>(ir::Origin{label})};
  emitter.agent.pack = &pack;
  try {
    replace_by_region(emitter, pack, nodes);
  } catch (const Error& error) {
    const std::string failure = text("pack ", pack.name, " cannot compile ", label, ": ", error.what());
    require(emitter.context().allow_fallback, failure, "; and `fallback` is error");
    log::warning(failure + "; other kernels run it");
  }
}

}  // namespace

std::vector<const LoadedPack*> region_packs(const Context& context) {
  std::vector<const LoadedPack*> packs = context.registry->used();
  std::erase_if(packs, [&](const LoadedPack* pack) {
    return !pack->region_compiler || pack->region_compiler->device != context.device;
  });
  return packs;
}

void form_regions(Emitter& emitter) {
  const std::vector<const LoadedPack*> packs = region_packs(emitter.context());
  // A body is not told which of its inputs depend on a weight.
  if (packs.empty() || (emitter.context().training && emitter.is_body())) return;
  ir::Graph& graph = emitter.graph();
  graph.prune();
  const Emitter::Agent outer = emitter.agent;
  const auto trained = emitter.context().training ? nodes_after_variables(graph) : std::unordered_set<const Node*>();
  Claims claims;
  for (const Node* node : graph.nodes) {
    if (!may_be_claimed(*node) || trained.contains(node)) continue;
    if (const LoadedPack* pack = claimant(emitter, *node, packs)) claims[node] = pack;
  }
  for (const std::vector<Node*>& nodes : largest_regions(graph, claims))
    compile_or_fall_back(emitter, *claims.at(nodes[0]), nodes);
  emitter.agent = outer;
}

}  // namespace tenon
