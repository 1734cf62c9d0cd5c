#include "frontend/tuning/head.hpp"

#include <set>

#include "tenon/support/text.hpp"

namespace tenon::tuning {
namespace {

/// The elements of the initializer that a value is, perhaps in another type; otherwise 0.
int64_t stored_count(const Network& network, std::string value) {
  while (is_one_of(network.producer(value), {"Identity", "Cast", "QuantizeLinear", "DequantizeLinear"}))
    value = network.producer(value)->inputs[0];
  return network.initializers.contains(value) ? network.initializers.at(value).count() : 0;
}

/// Takes in the bias that is added to a layer's result, and the rounding of either, whose ranges are the old layer's.
LinearLayer with_its_tail(const Network& network, LinearLayer layer) {
  while (const NodeOutline* next = network.only_reader(layer.output)) {
    const bool is_sum = is_one_of(next, {"Add", "QLinearAdd"});
    const std::string other = input_of(*next, next->inputs[0] != layer.output ? 0 : next->op == "Add" ? 1 : 3);
    if (is_sum && !layer.has_bias && stored_count(network, other) == layer.outputs) {
      layer.has_bias = true;
    } else if (is_one_of(next, {"DequantizeLinear"})) {
      layer.output_quantization.clear();
    } else if (is_one_of(next, {"QuantizeLinear"}) &&
               is_one_of(network.only_reader(next->outputs[0]), {"DequantizeLinear"})) {
      layer.output_quantization = {next->op};
    } else {
      break;
    }
    layer.output = next->outputs[0];
  }
  require(layer.output_quantization.empty(), "the layer '", layer.module,
          "' gives quantized numbers, and so cannot be replaced");
  return layer;
}

void require_free_size(const Network& network, const LinearLayer& layer) {
  std::set<std::string> later = {layer.output};
  for (const NodeOutline& node : network.nodes) {
    if (std::ranges::none_of(node.inputs,
                             [&](const std::string& input) { return !input.empty() && later.contains(input); }))
      continue;
    later.insert(node.outputs.begin(), node.outputs.end());
    for (const std::string& input : node.inputs) {
      const auto stored = network.initializers.find(input);
      const bool is_weight = stored != network.initializers.end() && floats.contains(stored->second.dtype());
      require(!is_weight || layer.outputs == 1 || stored->second.count() != layer.outputs, "the layer '", layer.module,
              "' is no classifier: '", input, "' comes after it, and needs its ", layer.outputs, " outputs");
    }
  }
}

LinearLayer last_layer_before(const Network& network, const Setting& output) {
  if (network.producer(output.as_string()) == nullptr)
    output.refuse("no node of the model makes '" + output.text + "'" +
                  suggest(output.text, output_names(network.model)));
  std::set<std::string> earlier = {output.text};
  for (auto node = network.nodes.rbegin(); node != network.nodes.rend(); ++node) {
    const auto is_earlier = [&](const std::string& value) { return !value.empty() && earlier.contains(value); };
    if (std::ranges::any_of(node->outputs, is_earlier)) earlier.insert(node->inputs.begin(), node->inputs.end());
  }
  std::vector<LinearLayer> layers = find_linear_layers(network);
  std::erase_if(layers, [&](const LinearLayer& layer) { return layer.is_part() || !earlier.contains(layer.output); });
  if (layers.empty()) output.refuse("no linear layer comes before '" + output.text + "'");
  return layers.back();
}

}  // namespace

Edited with_new_head(const Network& network, const Setting& head, uint64_t seed) {
  head.allow_only({"output", "classes"});
  if (!head["classes"]) head.refuse("the key 'classes' is missing");
  const int64_t classes = head["classes"].as_integer();
  if (classes < 1) head["classes"].refuse(text("is ", classes, "; expected at least 1"));
  const Names outputs = output_names(network.model);
  if (!head["output"] && outputs.size() != 1) head.refuse("the key 'output' is missing");
  const LinearLayer layer = last_layer_before(network, head["output"] ? head["output"] : Setting(outputs[0]));
  return within([&] { return head.where; },
                [&] {
                  const auto fresh = [&](const Shape& shape, const char* name) {
                    return fresh_parameter(shape, layer.inputs, name, seed);
                  };
                  const bool has_bias = with_its_tail(network, layer).has_bias;
                  return with_layer_replaced(network, layer, fresh({classes, layer.inputs}, "weight"),
                                             has_bias ? fresh({classes}, "bias") : Tensor());
                });
}

Edited with_layer_replaced(const Network& network, const LinearLayer& product, const Tensor& weight,
                           const Tensor& bias) {
  const LinearLayer layer = with_its_tail(network, product);
  const int64_t outputs = weight.shape()[0];
  if (outputs != layer.outputs) require_free_size(network, layer);
  ModelEditor editor(network.model);
  std::string prefix = layer.output + "/new/";
  while (editor.has(prefix + "product_matrix")) prefix += "new/";
  const std::string x = float_input(editor, layer, prefix);
  const std::string y = add_product(editor, x, editor.set_initializer(prefix + "weight", weight.converted(layer.dtype)),
                                    prefix + "product");
  if (bias.has_value()) {
    editor.add_node({"Add", {y, editor.set_initializer(prefix + "bias", bias.converted(layer.dtype))}, {layer.output}});
  } else {
    editor.redirect(y, layer.output);
  }
  editor.resize(layer.output, layer.outputs, outputs);

  // The old parameters' names are free now, unless other nodes read them too.
  editor.prune();
  Names weights;
  for (const std::string parameter : {"weight", "bias"}) {
    if (!editor.has(prefix + parameter)) continue;
    std::string name = (layer.module == layer.weight ? "head" : layer.module) + "." + parameter;
    while (editor.has(name)) name.insert(0, "new_");
    editor.rename(prefix + parameter, name);
    weights.push_back(name);
  }
  return {editor.finish(), weights};
}

}  // namespace tenon::tuning
