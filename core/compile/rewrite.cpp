#include "core/compile/rewrite.hpp"

#include <utility>

#include "core/device/device.hpp"
#include "core/support/log.hpp"
#include "core/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

constexpr int max_sweeps = 1000;  // of one stage; more means that two rewrites undo each other

bool is_read(const Value* value) {
  if (value == nullptr) return false;
  const auto reads = [&](const Node* user) {
    for (size_t i = 0; i < user->inputs.size() && !user->retired; ++i) {
      if (user->inputs[i] == value && user->reads(i)) return true;
    }
    return false;
  };
  return value->is_result || std::any_of(value->uses.begin(), value->uses.end(), reads);
}

/// Retires those of the nodes whose outputs' elements nothing reads, and then their producers, so that rules count
/// only the readers that will run.
void retire_unread(std::vector<Node*> nodes) {
  while (!nodes.empty()) {
    Node* node = nodes.back();
    nodes.pop_back();
    if (node == nullptr || node->retired || node->has(TENON_OP_SIDE_EFFECT)) continue;
    if (std::any_of(node->outputs.begin(), node->outputs.end(), is_read)) continue;
    node->retired = true;
    for (const Value* input : node->inputs) nodes.push_back(input != nullptr ? input->producer : nullptr);
  }
}

bool try_rewrite(Emitter& emitter, const RewriteEntry& entry, Node& node) {
  std::vector<Node*>& nodes = emitter.graph().nodes;
  const size_t old_count = nodes.size();
  emitter.replaced.clear();
  const Values results = emitter.apply(entry.rule, node, node.outputs.size(), true);
  if (std::any_of(results.begin(), results.end(), std::identity())) {
    for (size_t i = 0; i < results.size(); ++i) {
      if (node.outputs[i] != nullptr && results[i] != nullptr) emitter.replace(node.outputs[i], results[i]);
    }
  }
  const bool changed = !emitter.replaced.empty();
  if (changed && node.has(TENON_OP_SIDE_EFFECT))
    node.retired = std::none_of(node.outputs.begin(), node.outputs.end(), is_read);
  if (changed) log::debug(text("rewrite ", entry.name, " at ", describe(node)));
  std::vector<Node*> suspects = std::exchange(emitter.replaced, {});
  suspects.insert(suspects.end(), nodes.begin() + static_cast<ptrdiff_t>(old_count), nodes.end());
  retire_unread(std::move(suspects));
  return changed;
}

/// Offers each node to the rewrites, and what they make at once too, so that a chain fuses in one sweep.
bool sweep(Emitter& emitter, std::span<const RewriteEntry* const> entries) {
  constexpr size_t most_growth = 100;
  ir::Graph& graph = emitter.graph();
  graph.prune();
  retire_unread(graph.nodes);
  std::vector<Node*> pending(graph.nodes.rbegin(), graph.nodes.rend());
  const size_t limit = (graph.nodes.size() + 10) * most_growth;
  bool changed = false;
  for (size_t applied = 0; !pending.empty();) {
    Node& node = *pending.back();
    pending.pop_back();
    const std::string op = qualified(node.domain, node.op_type);
    for (const RewriteEntry* entry : entries) {
      if (node.retired) break;
      if (!entry->op.empty() && entry->op != op) continue;
      const size_t old_count = graph.nodes.size();
      const auto place = [&] {
        return text("the rewrite '", entry->name, "' of pack ", entry->rule.pack->name, " at ", describe(node));
      };
      if (!within(place, [&] { return try_rewrite(emitter, *entry, node); })) continue;
      if (++applied > limit) fail(place(), ": rewriting does not end");
      pending.insert(pending.end(), graph.nodes.rbegin(), graph.nodes.rend() - static_cast<ptrdiff_t>(old_count));
      changed = true;
      break;
    }
  }
  return changed;
}

}  // namespace

void rewrite(Emitter& emitter, int last_stage) {
  Context& context = emitter.context();
  std::vector<const RewriteEntry*> all = context.registry->rewrites();
  std::erase_if(all, [&](const RewriteEntry* entry) {
    const LoadedPack* pack = entry->rule.pack;
    return entry->stage >= TENON_STAGE_FUSE &&
           (context.stream ? pack != context.stream->pack() : !pack->devices.empty());
  });
  const bool was_in_place = std::exchange(emitter.in_place, true);
  for (auto first = all.begin(); context.optimize && first != all.end() && (*first)->stage <= last_stage;) {
    const auto last = std::find_if(first, all.end(), [&](auto* entry) { return entry->stage != (*first)->stage; });
    for (int sweeps = 0; sweep(emitter, {first, last}); ++sweeps) {
      require(sweeps < max_sweeps, "the rewrites of stage ", (*first)->stage, " do not end");
    }
    first = last;
  }
  emitter.in_place = was_in_place;
  emitter.graph().prune();
  for (const Node* node : emitter.graph().nodes) {
    for (const ir::Attribute& attribute : node->attributes) {
      if (!attribute.body.graph) continue;
      Emitter inner(context, attribute.body.graph, &emitter);
      rewrite(inner, last_stage);
    }
  }
}

}  // namespace tenon
