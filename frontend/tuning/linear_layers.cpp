#include "frontend/tuning/linear_layers.hpp"

#include <cmath>
#include <optional>
#include <random>

#include "tenon/support/text.hpp"

namespace tenon::tuning {
namespace {

/// Follows a product's right side back to its initializer. The layer then has the sizes of a float or 8-bit matrix.
std::optional<LinearLayer> layer_of_weight(const Network& network, std::string value, bool is_transposed) {
  LinearLayer layer{.is_stored_by_outputs = is_transposed, .is_plain = true};
  std::optional<DType> dtype;
  for (const NodeOutline* node = network.producer(value); node != nullptr; node = network.producer(value)) {
    if (!is_one_of(node, {"Identity", "Cast", "Transpose", "DequantizeLinear", "QuantizeLinear"})) return std::nullopt;
    const bool quantizes = node->op.ends_with("Linear");
    const auto scales = network.initializers.find(input_of(*node, 1));
    if (!dtype && node->op == "Cast") dtype = static_cast<DType>(integer_of(*node, "to"));
    if (!dtype && quantizes && scales != network.initializers.end()) dtype = scales->second.dtype();
    if (node->op == "Transpose") layer.is_stored_by_outputs = !layer.is_stored_by_outputs;
    // The tracing exporter stores equal parameters once, and gives them their names again in this way.
    if (node->op == "Identity" && layer.module.empty() && value.ends_with(".weight")) layer.module = value;
    layer.is_plain = layer.is_plain && !quantizes && network.only_reader(value) != nullptr;
    value = node->inputs[0];
  }
  const auto stored = network.initializers.find(value);
  if (stored == network.initializers.end()) return std::nullopt;
  const Tensor& matrix = stored->second;
  layer.weight = value;
  layer.is_plain = layer.is_plain && floats.contains(matrix.dtype());
  layer.dtype = dtype.value_or(floats.contains(matrix.dtype()) ? matrix.dtype() : DType::float32);
  if (matrix.rank() != 2) return layer;
  layer.inputs = matrix.shape()[layer.is_stored_by_outputs ? 1 : 0];
  layer.outputs = matrix.shape()[layer.is_stored_by_outputs ? 0 : 1];
  return layer;
}

/// Takes the floats that DynamicQuantizeLinear made the layer's input of. False if there are none.
bool take_unquantized_input(const Network& network, LinearLayer& layer) {
  const NodeOutline* quantizer = network.producer(layer.input);
  if (!is_one_of(quantizer, {"DynamicQuantizeLinear"})) return false;
  layer.input = quantizer->inputs[0];
  return true;
}

/// Takes the floats that a Cast and a Mul make of the layer's sums. False if there are none.
bool take_scaled_output(const Network& network, LinearLayer& layer) {
  const NodeOutline* cast = network.only_reader(layer.output);
  const NodeOutline* scaling = is_one_of(cast, {"Cast"}) ? network.only_reader(cast->outputs[0]) : nullptr;
  if (!is_one_of(scaling, {"Mul"})) return false;
  layer.output = scaling->outputs[0];
  return true;
}

std::optional<LinearLayer> layer_of_product(const Network& network, const NodeOutline& node) {
  const bool takes_codes = is_one_of(&node, {"QLinearMatMul", "QGemm"});
  const bool has_blocks = is_one_of(&node, {"MatMulNBits", "MatMulBnb4"});
  const bool is_dynamic = is_one_of(&node, {"MatMulInteger", "MatMulIntegerToFloat"});
  if (!takes_codes && !has_blocks && !is_dynamic &&
      !is_one_of(&node, {"MatMul", "Gemm", "FusedMatMul", "DynamicQuantizeMatMul"})) {
    return std::nullopt;
  }
  auto layer = layer_of_weight(network, input_of(node, takes_codes ? 3 : 1), integer_of(node, "transB") != 0);
  if (!layer || (has_blocks && integer_of(node, "transB", 1) == 0)) return std::nullopt;
  layer->input = node.inputs[0];
  layer->output = node.outputs[0];
  layer->transposes_input = integer_of(node, "transA") != 0;
  if (node.op == "FusedMatMul" && (layer->transposes_input || integer_of(node, "transBatchA") != 0))
    return std::nullopt;
  if (node.reals.contains("alpha")) layer->factor = node.reals.at("alpha");
  const std::map<std::string, size_t> bias_inputs = {
      {"Gemm", 2}, {"DynamicQuantizeMatMul", 4}, {"MatMulNBits", 5}, {"MatMulIntegerToFloat", 6}, {"QGemm", 6}};
  layer->has_bias = bias_inputs.contains(node.op) && !input_of(node, bias_inputs.at(node.op)).empty();
  if (has_blocks) {
    layer->inputs = integer_of(node, "K");
    layer->outputs = integer_of(node, "N");
    const auto scales = network.initializers.find(input_of(node, 2));
    if (scales != network.initializers.end()) layer->dtype = scales->second.dtype();
  }
  if (takes_codes) {
    layer->input_quantization = {input_of(node, 1), input_of(node, 2)};
    const size_t scale = node.op == "QGemm" ? 7 : 6;
    if (!input_of(node, scale).empty()) layer->output_quantization = {input_of(node, scale), input_of(node, scale + 1)};
  }
  if (is_dynamic && !take_unquantized_input(network, *layer)) return std::nullopt;
  if (node.op == "MatMulInteger" && !take_scaled_output(network, *layer)) return std::nullopt;
  layer->all_outputs = layer->outputs;
  return layer->inputs > 0 && layer->outputs > 0 ? layer : std::nullopt;
}

std::string replaced(std::string name, std::string_view from, std::string_view to) {
  const size_t at = name.find(from);
  return at == std::string::npos ? name : name.replace(at, from.size(), to);
}

/// Quantizers append to a weight's name. onnxruntime-genai's builder writes "attn.q_proj.MatMul.weight".
std::string module_of(const Network& network, const NodeOutline& node, const LinearLayer& layer) {
  const std::vector<const NodeOutline*> readers = network.readers(layer.weight);
  const bool is_table =
      std::ranges::any_of(readers, [](const NodeOutline* each) { return is_one_of(each, {"Gather"}); });
  if (is_table) {
    std::string scope = node.name.starts_with('/') ? node.name.substr(1, node.name.rfind('/') - 1) : "lm_head";
    std::ranges::replace(scope, '/', '.');
    return scope;
  }
  Names names = {layer.module, layer.weight};
  std::ranges::copy(network.aliases(layer.weight), std::back_inserter(names));
  for (const std::string& name : names) {
    const size_t end = name.rfind(".weight");
    if (end == std::string::npos) continue;
    const std::string module = name.substr(0, end);
    return module.ends_with(".MatMul") ? replaced(replaced(module, ".MatMul", ""), ".attn.", ".self_attn.") : module;
  }
  return layer.weight;
}

/// The builder also joins the three projections of an attention. Its heads tell their sizes.
void add_projections(const Network& network, LinearLayer joined, std::vector<LinearLayer>& layers) {
  constexpr std::string_view suffix = "qkv_proj";
  if (!joined.module.ends_with(suffix)) return;
  const NodeOutline* attention = network.only_reader(joined.output);
  while (is_one_of(attention, {"Add"})) attention = network.only_reader(attention->outputs[0]);
  if (!is_one_of(attention, {"GroupQueryAttention"})) return;
  const int64_t query_heads = integer_of(*attention, "num_heads");
  const int64_t key_heads = integer_of(*attention, "kv_num_heads");
  if (std::min(query_heads, key_heads) <= 0 || std::max(query_heads, key_heads) > joined.outputs) return;
  const std::string parent = joined.module.substr(0, joined.module.size() - suffix.size());
  for (const std::string name : {"q_proj", "k_proj", "v_proj"}) {
    joined.module = parent + name;
    joined.outputs = joined.all_outputs / (query_heads + 2 * key_heads) * (name == "q_proj" ? query_heads : key_heads);
    layers.push_back(joined);
    joined.first_output += joined.outputs;
  }
}

}  // namespace

std::vector<LinearLayer> find_linear_layers(const Network& network) {
  std::vector<LinearLayer> layers;
  for (const NodeOutline& node : network.nodes) {
    std::optional<LinearLayer> layer = layer_of_product(network, node);
    // An adapter's own products are no layers of the model.
    if (!layer || layer->output.find("/lora/") != std::string::npos) continue;
    layer->module = module_of(network, node, *layer);
    layers.push_back(*layer);
    add_projections(network, *layer, layers);
  }
  return layers;
}

std::vector<LinearLayer> layers_of(const std::string& module, const std::vector<LinearLayer>& layers) {
  const bool has_exact = std::ranges::count(layers, module, &LinearLayer::module) > 0;
  std::vector<LinearLayer> found;
  for (const LinearLayer& layer : layers) {
    const bool is_alike = ends_in_modules(module, layer.module) || ends_in_modules(layer.module, module);
    if (has_exact ? layer.module != module : !is_alike) continue;
    if (!found.empty() && found[0].module != layer.module)
      fail("the module '", module, "' could be '", found[0].module, "' or '", layer.module, "'");
    found.push_back(layer);
  }
  return found;
}

std::string float_input(ModelEditor& editor, const LinearLayer& layer, const std::string& prefix) {
  std::string x = layer.input;
  if (const Names& parameters = layer.input_quantization; !parameters.empty())
    x = editor.add_node({"DequantizeLinear", {x, parameters[0], parameters[1]}, {prefix + "floats"}});
  return layer.transposes_input ? editor.add_node({"Transpose", {x}, {prefix + "rows"}}) : x;
}

std::string add_product(ModelEditor& editor, const std::string& x, const std::string& weight, const std::string& name) {
  return editor.add_node({"MatMul", {x, editor.add_node({"Transpose", {weight}, {name + "_matrix"}})}, {name}});
}

std::string cast_to(ModelEditor& editor, const std::string& value, DType dtype, const std::string& name) {
  if (dtype == DType::float32) return value;
  return editor.add_node(
      {.op = "Cast", .inputs = {value}, .outputs = {name}, .integers = {{"to", static_cast<int64_t>(dtype)}}});
}

Tensor fresh_parameter(const Shape& shape, int64_t inputs, const std::string& name, uint64_t seed) {
  std::vector<uint32_t> words = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)};
  for (const char letter : name) words.push_back(static_cast<uint8_t>(letter));
  std::seed_seq sequence(words.begin(), words.end());
  std::mt19937 random(sequence);
  const double bound = 1 / std::sqrt(static_cast<double>(inputs));
  Tensor made(DType::float32, shape);
  // The standard fixes the engine's numbers, but not those of its distributions.
  std::generate_n(made.data<float>(), made.count(),
                  [&] { return bound * (static_cast<double>(random()) * 0x1p-31 - 1); });
  return made;
}

}  // namespace tenon::tuning
