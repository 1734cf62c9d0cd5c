#include "core/compile/region.hpp"

#include <unordered_set>

#include "core/compile/derived_shapes.hpp"
#include "core/compile/fold.hpp"
#include "core/compile/region_cache.hpp"
#include "core/packs/host.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

/// The values of the outer graph that a region reads, and those of its own that the outer graph reads.
struct Border {
  Values inputs;
  Values outputs;
};

Border copy_nodes(const std::vector<Node*>& nodes, ir::Graph& into) {
  const std::unordered_set<const Node*> members(nodes.begin(), nodes.end());
  const auto is_outside = [&](const ir::Use& use) { return !members.contains(use.node); };
  Border border;
  Bindings copies = {{nullptr, nullptr}};
  for (const Node* original : nodes) {
    Node node = *original;
    for (Value*& input : node.inputs) {
      if (!copies.contains(input) && input->is_constant()) {
        copies[input] = into.add_value(input->name, input->type);
      } else if (!copies.contains(input)) {
        copies[input] = into.add_input(input->name, Tensor::of_type(*input->type.abi()));
        border.inputs.push_back(input);
      }
      input = copies[input];
    }
    for (Value*& output : node.outputs) {
      if (output == nullptr) continue;
      copies[output] = into.add_value(output->name, Tensor::of_type(*output->type.abi()));
      if (output->is_result || std::ranges::any_of(output->uses, is_outside)) {
        into.add_output(output->name, copies[output]);
        border.outputs.push_back(output);
      }
      output = copies[output];
    }
    into.add_node(std::move(node));
  }
  return border;
}

std::string compile_region(const ir::Graph& graph, const TenonRegionCompiler& compiler, const Emitter& emitter) {
  struct Writer : TenonRegion {
    std::string bytes;
  };
  const std::vector<const TenonNode*> nodes(graph.nodes.begin(), graph.nodes.end());
  const std::vector<TenonValue*> inputs(graph.inputs.begin(), graph.inputs.end());
  std::vector<TenonValue*> outputs;
  for (const ir::Output& output : graph.outputs) outputs.push_back(output.value);
  Writer writer = {};
  writer.size = sizeof(TenonRegion);
  writer.node_count = static_cast<int32_t>(nodes.size());
  writer.input_count = static_cast<int32_t>(inputs.size());
  writer.output_count = static_cast<int32_t>(outputs.size());
  writer.nodes = nodes.data();
  writer.inputs = inputs.data();
  writer.outputs = outputs.data();
  writer.editor = &emitter;
  writer.write = [](TenonRegion* handle, const void* bytes, size_t count) {
    return guarded([&] { static_cast<Writer*>(handle)->bytes.append(static_cast<const char*>(bytes), count); });
  };
  check(compiler.compile(compiler.user, &writer));
  return std::move(writer.bytes);
}

void load_region(Region& region, const TenonRegionCompiler& compiler, const Tensor& bytes) {
  void* stream = region.stream ? region.stream->stream() : nullptr;
  void* loaded = nullptr;
  check(compiler.load(compiler.user, stream, bytes.raw(), bytes.bytes(), &loaded));
  region.bytes = bytes.owner();
  region.loaded = std::shared_ptr<void>(loaded, compiler.release);
}

void load_or_compile(Region& region, const TenonRegionCompiler& compiler, const Emitter& emitter) {
  const RegionCache cache(*region.graph, *region.pack, emitter.context());
  try {
    if (const std::optional<Tensor> bytes = cache.read()) {
      load_region(region, compiler, *bytes);
      region.was_cached = true;
      return;
    }
  } catch (const Error& error) {
    log::warning(text("'", cache.file().string(), "' is compiled again: ", error.what()));
  }
  const std::string bytes = compile_region(*region.graph, compiler, emitter);
  const Tensor aligned_bytes(DType::uint8, {std::ssize(bytes)});
  std::ranges::copy(bytes, reinterpret_cast<char*>(aligned_bytes.raw()));
  load_region(region, compiler, aligned_bytes);
  cache.write(bytes);
}

/// Shapes need only their types.
void free_weights(ir::Graph& graph) {
  for (const Node* node : graph.nodes) {
    for (Value* input : node->inputs) {
      if (input == nullptr || !input->is_constant() || input->type.bytes() <= small_constant_bytes) continue;
      input->drop_data();
      graph.captures.push_back(input);
    }
  }
}

Values lower_region(Emitter& emitter, const Node& node, const Values& inputs) {
  ir::Body body{{}, region_of(node)->graph};
  for (const Value* weight : body.graph->captures) body.captured.push_back(emitter.input(weight->name, weight->type));
  return emitter.inline_body(body, inputs);
}

TenonStatus expand_region(void* /*user*/, TenonRuleCall* call) {
  return guarded([&] {
    const auto& node = *static_cast<const Node*>(call->node);
    std::ranges::copy(lower_region(*static_cast<Emitter*>(call->editor), node, node.inputs), call->results);
  });
}

Node node_for(const std::shared_ptr<Region>& region, const std::vector<Node*>& nodes, const Border& border,
              Emitter& emitter) {
  Node node{{}, "", "", region->op_type, region->since, border.inputs, border.inputs.size()};
  for (const Value* output : border.outputs)
    node.outputs.push_back(emitter.graph().add_value(output->name, Tensor::of_type(*output->type.abi())));
  node.op = region.get();
  node.region = region;
  node.infer_shapes = DerivedShapes(emitter.context(), node, lower_region);
  node.origin = emitter.agent.origin;
  node.position = nodes.back()->position;
  return node;
}

}  // namespace

void replace_by_region(Emitter& emitter, const LoadedPack& pack, const std::vector<Node*>& nodes) {
  const Context& context = emitter.context();
  const TenonRegionCompiler& compiler = pack.region_compiler.value();
  const auto region = std::make_shared<Region>();
  region->op_type = "Region";
  region->since = 1;
  region->pack = &pack;
  region->pack_name = pack.name;
  region->inputs = region->outputs = {{"values", "", any_or_string, TENON_PARAM_VARIADIC}};
  region->stream = context.stream;
  const Border border = copy_nodes(nodes, *region->graph);
  load_or_compile(*region, compiler, emitter);
  region->kernels.push_back({compiler.device, any_or_string, &pack, region->loaded.get(), nullptr, compiler.prepare});
  if (context.training) {
    // Should a gradient be asked for that passes it, as that of an input does, the region falls apart again.
    region->rules[TENON_RULE_EXPANSION] = {expand_region, nullptr, &pack};
  } else {
    free_weights(*region->graph);
  }
  const Node* added = emitter.graph().add_node(node_for(region, nodes, border, emitter));
  for (size_t i = 0; i < border.outputs.size(); ++i) emitter.graph().replace(border.outputs[i], added->outputs[i]);
}

}  // namespace tenon
