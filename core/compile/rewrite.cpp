#include "core/compile/rewrite.hpp"

#include <utility>

#include "core/compile/claims.hpp"
#include "core/packs/schema.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

// More rewrites than this for each node, in one stage, means that some undo each other.
constexpr int64_t most_rewrites_per_node = 100;

thread_local const RewriteEntry* current_rewrite = nullptr;

bool is_read(const Value* value) { return value != nullptr && (value->is_result || value->reader_count > 0); }

/// Whether no node that will stay has a use for the value, not even for its shape. It looks only a few nodes ahead.
bool is_dead(const Value* value, int reach = 4) {
  const auto is_dead_end = [&](const ir::Use& use) {
    const auto leads_nowhere = [&](const Value* output) { return is_dead(output, reach - 1); };
    return reach > 0 && use.node->retired && std::ranges::all_of(use.node->outputs, leads_nowhere);
  };
  return value == nullptr || (!is_read(value) && std::ranges::all_of(value->uses, is_dead_end));
}

/// Retires those of the nodes whose outputs' elements nothing reads, and then their producers, so that rules count
/// only the readers that will run. A weight is freed at once, so that it is never held beside all the packed ones.
void retire_unread(std::vector<Node*> nodes) {
  while (!nodes.empty()) {
    Node* node = nodes.back();
    nodes.pop_back();
    if (node == nullptr || node->retired || node->only_checks || node->has(TENON_OP_SIDE_EFFECT)) continue;
    if (std::any_of(node->outputs.begin(), node->outputs.end(), is_read)) continue;
    node->set_retired(true);
    for (Value* input : node->inputs) {
      if (input == nullptr) continue;
      nodes.push_back(input->producer);
      if (input->is_constant() && input->type.bytes() >= large_constant_bytes && is_dead(input)) input->drop_data();
    }
  }
}

bool try_rewrite(Emitter& emitter, const RewriteEntry& entry, Node& node) {
  std::vector<Node*>& nodes = emitter.graph().nodes;
  const size_t old_count = nodes.size();
  emitter.replaced.clear();
  const std::unique_ptr<const RewriteEntry, void (*)(const RewriteEntry*)> scope(
      current_rewrite = &entry, [](const RewriteEntry*) { current_rewrite = nullptr; });
  if (is_off_limits(node)) return false;
  const Values results = emitter.apply(entry.rule, node, node.outputs.size(), true);
  if (std::any_of(results.begin(), results.end(), std::identity())) {
    for (size_t i = 0; i < results.size(); ++i) {
      if (node.outputs[i] != nullptr && results[i] != nullptr) emitter.replace(node.outputs[i], results[i]);
    }
  }
  const bool changed = !emitter.replaced.empty();
  if (changed && node.has(TENON_OP_SIDE_EFFECT))
    node.set_retired(std::none_of(node.outputs.begin(), node.outputs.end(), is_read));
  if (changed && log::shows_debug()) log::debug(text("rewrite ", entry.name, " at ", describe(node)));
  std::vector<Node*> suspects = std::exchange(emitter.replaced, {});
  suspects.insert(suspects.end(), nodes.begin() + static_cast<ptrdiff_t>(old_count), nodes.end());
  retire_unread(std::move(suspects));
  emitter.drop_unused_constants();
  return changed;
}

/// The rewrites of one stage, by the op that they start from.
class StageRewrites {
 public:
  explicit StageRewrites(std::span<const RewriteEntry* const> entries) : entries_(entries) {}

  const std::vector<const RewriteEntry*>& of(const Node& node) {
    const auto [slot, is_new] = by_op_.try_emplace(node.op);
    if (!is_new) return slot->second;
    const std::string op = qualified(node.domain, node.op_type);
    std::copy_if(entries_.begin(), entries_.end(), std::back_inserter(slot->second),
                 [&](const RewriteEntry* entry) { return entry->op.empty() || entry->op == op; });
    return slot->second;
  }

 private:
  std::span<const RewriteEntry* const> entries_;
  std::unordered_map<const OpEntry*, std::vector<const RewriteEntry*>> by_op_;
};

void tidy(ir::Graph& graph) {
  graph.prune();
  retire_unread(graph.nodes);
}

/// Offers each node of a tidy graph to the rewrites, and what they make at once too, so that a chain fuses in one
/// sweep. Leaves the graph tidy, and returns whether another sweep may find more. Each rewrite spends from `budget`.
bool sweep(Emitter& emitter, StageRewrites& rewrites, int64_t& budget) {
  ir::Graph& graph = emitter.graph();
  const size_t first_count = graph.nodes.size();
  std::vector<Node*> pending(graph.nodes.rbegin(), graph.nodes.rend());
  bool changed = false;
  while (!pending.empty() && budget >= 0) {
    Node& node = *pending.back();
    pending.pop_back();
    for (const RewriteEntry* entry : rewrites.of(node)) {
      if (node.retired || node.only_checks) break;
      const size_t old_count = graph.nodes.size();
      const auto place = [&] {
        return text("the rewrite '", entry->name, "' of pack ", entry->rule.pack->name, " at ", describe(node));
      };
      if (!within(place, [&] { return try_rewrite(emitter, *entry, node); })) continue;
      // The graph is right after every rewrite, so it can run as it is.
      if (--budget < 0) log::warning(place() + ": rewriting does not end, and is stopped here");
      pending.insert(pending.end(), graph.nodes.rbegin(), graph.nodes.rend() - static_cast<ptrdiff_t>(old_count));
      changed = true;
      break;
    }
  }
  // A rule that declines may have emitted nodes first.
  if (changed || graph.nodes.size() != first_count) tidy(graph);
  return changed && budget >= 0;
}

/// Runs the stages from `first_stage` to `last_stage`. The entries are in their order.
void run_stages(Emitter& emitter, std::span<const RewriteEntry* const> entries, int first_stage, int last_stage) {
  auto first = std::ranges::lower_bound(entries, first_stage, {}, &RewriteEntry::stage);
  while (first != entries.end() && (*first)->stage <= last_stage) {
    const auto last = std::ranges::upper_bound(entries, (*first)->stage, {}, &RewriteEntry::stage);
    int64_t budget = (std::ssize(emitter.graph().nodes) + 10) * most_rewrites_per_node;
    StageRewrites rewrites({first, last});
    while (sweep(emitter, rewrites, budget)) continue;
    first = last;
  }
}

/// Returns whether there were any.
bool fold_waiting_nodes(Emitter& emitter) {
  bool folded = false;
  for (Node* node : emitter.graph().nodes) {
    if (!std::exchange(node->waits, false) || node->retired || !emitter.fold_now(*node)) continue;
    retire_unread({node});
    folded = true;
  }
  if (folded) tidy(emitter.graph());
  return folded;
}

/// The weights keep their compact forms up to the fusions, and whatever is folded then is simplified in its turn.
void optimize(Emitter& emitter, std::span<const RewriteEntry* const> entries, int last_stage) {
  const bool was_in_place = std::exchange(emitter.in_place, true);
  tidy(emitter.graph());
  emitter.keeps_compact = true;
  run_stages(emitter, entries, INT32_MIN, std::min<int>(last_stage, TENON_STAGE_FUSE - 1));
  if (last_stage >= TENON_STAGE_FUSE) {
    emitter.keeps_compact = false;
    run_stages(emitter, entries, fold_waiting_nodes(emitter) ? INT32_MIN : TENON_STAGE_FUSE, last_stage);
  }
  emitter.in_place = was_in_place;
}

using Rewrites = std::vector<const RewriteEntry*>;

Rewrites rewrites_for(const Context& context) {
  Rewrites all = context.optimize ? context.registry->rewrites() : Rewrites();
  std::erase_if(all, [&](const RewriteEntry* entry) {
    const LoadedPack* pack = entry->rule.pack;
    return entry->stage >= TENON_STAGE_FUSE &&
           (context.stream ? pack != context.registry->device(context.device)->pack : !pack->devices.empty());
  });
  return all;
}

/// All those of the packs that have one for an op which only has an expansion, and which they would else never meet.
Rewrites rewrites_of_held_nodes(const Context& context, Rewrites all) {
  std::set<const LoadedPack*> packs;
  for (const RewriteEntry* entry : all) {
    const auto versions = context.registry->ops().find(entry->op);
    if (versions == context.registry->ops().end()) continue;
    const OpEntry& op = versions->second.rbegin()->second;
    if (op.rules[TENON_RULE_EXPANSION] && !op.has_kernel("cpu", DType::undefined)) packs.insert(entry->rule.pack);
  }
  std::erase_if(all, [&](const RewriteEntry* entry) { return !packs.contains(entry->rule.pack); });
  return all;
}

/// A rewrite may look at any node, so one value that its pack does not know rules it out.
void drop_unfit_rewrites(const ir::Graph& graph, Rewrites& all) {
  std::map<const LoadedPack*, bool> is_ruled_out;
  std::erase_if(all, [&](const RewriteEntry* entry) {
    const auto [slot, is_new] = is_ruled_out.try_emplace(entry->rule.pack, false);
    if (is_new && slot->first->needed_minor < TENON_ABI_MINOR) {
      graph.visit([&, slot = slot](const Node& node) { slot->second |= unknown_to(*slot->first, node) != nullptr; });
    }
    return slot->second;
  });
}

void offer_held_nodes(Emitter& emitter, const Rewrites& all, int last_stage) {
  log::debug("the file's nodes are held for packs that claim or rewrite them");
  form_regions(emitter);
  const bool was_in_place = std::exchange(emitter.in_place, true);
  tidy(emitter.graph());
  run_stages(emitter, rewrites_of_held_nodes(emitter.context(), all), INT32_MIN, last_stage);
  emitter.in_place = was_in_place;
  emitter.release_held_nodes();
}

void rewrite_with_bodies(Emitter& emitter, int last_stage) {
  Context& context = emitter.context();
  Rewrites all = rewrites_for(context);
  drop_unfit_rewrites(emitter.graph(), all);
  if (context.holds_nodes && context.goal == Context::Goal::run) offer_held_nodes(emitter, all, last_stage);
  if (context.optimize) optimize(emitter, all, last_stage);
  emitter.graph().prune();
  for (const Node* node : emitter.graph().nodes) {
    for (const ir::Attribute& attribute : node->attributes) {
      if (!attribute.body.graph) continue;
      Emitter inner(context, attribute.body.graph, &emitter);
      rewrite_with_bodies(inner, last_stage);
    }
  }
}

}  // namespace

bool is_off_limits(const Node& node) {
  if (!node.op->is_overridden || current_rewrite == nullptr || current_rewrite->stage < TENON_STAGE_SIMPLIFY)
    return false;
  const KernelEntry* kernel = find_kernel(node, "cpu");
  return kernel != nullptr && kernel->pack != node.op->pack && kernel->pack != current_rewrite->rule.pack;
}

bool needs_held_nodes(const Context& context) {
  return !region_packs(context).empty() || !rewrites_of_held_nodes(context, rewrites_for(context)).empty();
}

void rewrite(Emitter& emitter, int last_stage) {
  rewrite_with_bodies(emitter, last_stage);
  emitter.context().holds_nodes = false;
}

void rewrite_for_device(Emitter& emitter) {
  Rewrites all = rewrites_for(emitter.context());
  drop_unfit_rewrites(emitter.graph(), all);
  const bool was_in_place = std::exchange(emitter.in_place, true);
  tidy(emitter.graph());
  run_stages(emitter, all, TENON_STAGE_FUSE, INT32_MAX);
  emitter.in_place = was_in_place;
  emitter.graph().prune();
}

}  // namespace tenon
