#include "tenon/inspect.hpp"

#include "core/compile/region.hpp"
#include "core/compile/rewrite.hpp"
#include "core/packs/schema.hpp"
#include "core/session/compilation.hpp"

namespace tenon {
namespace {

/// Where some of the work of a model's node is done.
struct Place {
  std::string device;
  std::string pack;
  int region = -1;
};

using Places = std::map<const ir::Origin*, Place>;

RegionReport report_region(const Region& region) {
  RegionReport report{region.pack_name, region.kernels[0].device, std::ssize(region.graph->nodes)};
  for (const ir::Value* input : region.graph->inputs) report.inputs.push_back(input->name);
  for (const ir::Output& output : region.graph->outputs) report.outputs.push_back(output.name);
  report.was_cached = region.was_cached;
  return report;
}

/// Of a node's parts, one that falls back to the CPU counts, or else the last.
Places find_places(const ir::Graph& lowered, const Context& context, Inspection& found) {
  Places places;
  std::set<const ir::Node*> varying;  // not shape arithmetic
  for (const ir::Node* node : lowered.nodes) {
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const ir::Value* input = node->inputs[i];
      if (node->reads(i) && !input->is_constant() && (input->producer == nullptr || varying.contains(input->producer)))
        varying.insert(node);
    }
    const KernelEntry* kernel = node->device_kernel != nullptr ? node->device_kernel : find_kernel(*node, "cpu");
    if (const Region* region = region_of(*node)) {
      for (const ir::Node* member : region->graph->nodes)
        places[member->origin.get()] = {kernel->device, region->pack_name, static_cast<int>(found.regions.size())};
      found.regions.push_back(report_region(*region));
    } else if (varying.contains(node) || node->device_kernel != nullptr) {
      const auto [slot, is_new] = places.try_emplace(node->origin.get());
      if (is_new || slot->second.device == context.device) slot->second = {kernel->device, kernel->pack->name};
    }
  }
  return places;
}

/// Compiles the model as a session would. A node that left no trace was folded, or fused into one of its neighbours.
void place_nodes(const ir::Graph& source, Context context, Inspection& found) {
  context.allow_fallback = true;
  context.mixed_precision = false;  // it moves nothing, but gives nodes other origins
  Compilation compilation(source, context);
  compilation.lower();
  compilation.add_source_outputs();
  compilation.finish();
  Places places = find_places(*compilation.graph, context, found);
  for (size_t i = source.nodes.size(); i-- > 0;) {
    const ir::Node& node = *source.nodes[i];
    for (const ir::Value* output : node.outputs) {
      const ir::Value* value = output != nullptr ? ir::current(compilation.bindings.at(output)) : nullptr;
      if (value == nullptr || value->producer == nullptr) continue;
      // The neighbour is the node that now makes its value, or else one that read it.
      std::vector<const ir::Node*> neighbours = {value->producer};
      for (const ir::Node* reader : output->readers()) neighbours.push_back(reader);
      for (const ir::Node* neighbour : neighbours) {
        const auto place = places.find(neighbour->origin.get());
        if (place != places.end())
          places.try_emplace(node.origin.get(), Place{place->second.device, place->second.pack});
      }
    }
    const auto place = places.find(node.origin.get());
    found.nodes[i].device = place != places.end() ? place->second.device : "cpu";
    if (place == places.end()) continue;
    found.nodes[i].pack = place->second.pack;
    found.nodes[i].region = place->second.region;
  }
}

}  // namespace

Inspection inspect(const Model& model, const SessionOptions& options) {
  const ir::Graph& source = *model.ir().graph;
  const Context context = make_context(options);
  Compilation compilation(source, context);
  compilation.context.goal = Context::Goal::save;
  const Registry& registry = *compilation.context.registry;
  const auto is_lowered = [&](const ir::Value* value) {
    return value == nullptr || value->is_constant() || compilation.bindings.contains(value);
  };
  const auto report = [&](const std::string& name, const ir::Value* value) {
    if (value == nullptr || !is_lowered(value)) return ValueInfo{name};
    return describe_value(source, name, compilation.emitter.resolve(value, compilation.bindings)->type);
  };

  Inspection found{declared_inputs(source)};
  found.missing = describe_missing_ops(source, registry);
  for (const ir::Value* initializer : source.initializers)
    found.initializers.push_back(report(initializer->name, initializer));
  for (const ir::Node* node : source.nodes) {
    const OpEntry* op = registry.find(node->domain, node->op_type, node->opset);
    bool can_lower = op != nullptr && std::all_of(node->inputs.begin(), node->inputs.end(), is_lowered);
    for (const ir::Attribute& attribute : node->attributes) {
      if (attribute.body.graph && !describe_missing_ops(*attribute.body.graph, registry).empty()) can_lower = false;
    }
    const std::vector<ir::Node*>& emitted = compilation.graph->nodes;
    const size_t earlier = emitted.size();
    if (can_lower) compilation.emitter.lower(*node, compilation.bindings);

    NodeReport& line = found.nodes.emplace_back(NodeReport{node->name, qualified(node->domain, node->op_type)});
    for (const ir::Value* input : node->inputs) line.inputs.push_back(input != nullptr ? input->name : "");
    for (const ir::Value* output : node->outputs)
      line.outputs.push_back(report(output != nullptr ? output->name : "", output));
    if (op == nullptr) continue;
    const bool is_emitted = emitted.size() > earlier && emitted.back()->op == op;
    // A kernel that accepts only some nodes is asked; a type that runs between casts has no kernel of its own.
    const KernelEntry* kernel = is_emitted ? find_kernel(*emitted.back(), "cpu") : nullptr;
    line.pack = kernel != nullptr ? kernel->pack->name : op->pack->name;
    line.device = "cpu";
  }
  for (const ir::Output& output : source.outputs) found.outputs.push_back(report(output.name, output.value));
  if (found.missing.empty() && (context.stream || needs_held_nodes(context))) place_nodes(source, context, found);
  return found;
}

std::vector<ValueInfo> inputs_of(const Model& model) { return declared_inputs(*model.ir().graph); }

}  // namespace tenon
