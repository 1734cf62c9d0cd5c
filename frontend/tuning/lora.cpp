#include "frontend/tuning/lora.hpp"

#include <fnmatch.h>

#include <cmath>
#include <set>

#include "tenon/support/text.hpp"

namespace tenon::tuning {
namespace {

// A branch's initializers are its module's name and one of these. Saved models and checkpoints hold them.
const std::string a_name = ".lora_A.weight";
const std::string b_name = ".lora_B.weight";
const std::string dropout_name = "lora.dropout";
/// What the product's own result is called.
const std::string base_name = "/without_lora";

bool is_matched(const LinearLayer& layer, const std::string& pattern) {
  const auto fits = [&](const std::string& name) { return fnmatch(pattern.c_str(), name.c_str(), 0) == 0; };
  if (ends_in_modules(layer.module, pattern) || fits(layer.module) || fits(layer.module + ".weight")) return true;
  return !layer.is_part() && (layer.weight == pattern || fits(layer.weight));
}

/// "*v_proj*" means the values' projection, though it also matches the "qkv_proj" that holds it.
std::vector<LinearLayer> matched_layers(const std::vector<LinearLayer>& layers, const Setting& pattern) {
  std::vector<LinearLayer> found;
  for (const LinearLayer& layer : layers) {
    if (!is_matched(layer, pattern.as_string())) continue;
    if (layer.is_part() && !found.empty() && !found.back().is_part() && found.back().output == layer.output)
      found.pop_back();
    found.push_back(layer);
  }
  if (!found.empty()) return found;
  std::set<std::string> kinds;
  for (const LinearLayer& layer : layers) kinds.insert(layer.module.substr(layer.module.rfind('.') + 1));
  pattern.refuse("the pattern '" + pattern.text + "' matches no linear layer" +
                 (kinds.empty() ? "; the main graph has none" : suggest(pattern.text, {kinds.begin(), kinds.end()})));
}

std::string add_dropout(ModelEditor& editor, const std::string& x, double ratio, const std::string& name) {
  constexpr int first_opset_with_inputs = 12;
  if (ratio == 0) return x;
  editor.set_initializer(dropout_name, Tensor::filled(DType::float64, {}, ratio));
  if (editor.opset() < first_opset_with_inputs)
    return editor.add_node({.op = "Dropout", .inputs = {x}, .outputs = {name}, .reals = {{"ratio", ratio}}});
  const std::string is_on = editor.set_initializer("lora.training", Tensor::filled(DType::boolean, {}, 1));
  return editor.add_node({"Dropout", {x, dropout_name, is_on}, {name}});
}

/// B, with rows of zeros for the other modules of the product.
std::string add_all_rows(ModelEditor& editor, const LinearLayer& layer, const std::string& b, int64_t rank,
                         const std::string& prefix) {
  if (!layer.is_part()) return b;
  const auto zeros = [&](int64_t rows, const char* name) {
    return editor.set_initializer(prefix + name, Tensor::filled(DType::float32, {rows, rank}, 0));
  };
  const int64_t later = layer.all_outputs - layer.first_output - layer.outputs;
  Names parts = {b};
  if (layer.first_output > 0) parts.insert(parts.begin(), zeros(layer.first_output, "earlier_rows"));
  if (later > 0) parts.push_back(zeros(later, "later_rows"));
  return editor.add_node(
      {.op = "Concat", .inputs = parts, .outputs = {prefix + "all_rows"}, .integers = {{"axis", 0}}});
}

/// Returns what the module adds to the layer's output.
std::string add_branch(ModelEditor& editor, const LinearLayer& layer, const std::string& module, const Adapter& adapter,
                       const std::string& prefix) {
  const auto typed = [&](const std::string& value, const char* name) {
    return cast_to(editor, value, layer.dtype, prefix + name);
  };
  const std::string x = add_dropout(editor, float_input(editor, layer, prefix), adapter.dropout, prefix + "dropped");
  std::string low = add_product(editor, x, typed(module + a_name, "a"), prefix + "low");
  low = editor.add_node({"Mul", {low, typed(module + scale_name, "scale")}, {prefix + "scaled"}});
  if (layer.factor != 1) {
    const std::string factor = editor.set_initializer(prefix + "alpha", Tensor::filled(layer.dtype, {}, layer.factor));
    low = editor.add_node({"Mul", {low, factor}, {prefix + "times_alpha"}});
  }
  const std::string b = add_all_rows(editor, layer, module + b_name, adapter.modules.at(module).rank(), prefix);
  return add_product(editor, low, typed(b, "b"), prefix + "change");
}

/// The modules of an adapter that one product has.
using Adapted = std::vector<std::pair<std::string, LinearLayer>>;

void add_branches(ModelEditor& editor, const Adapted& adapted, const Adapter& adapter) {
  const LinearLayer& product = adapted[0].second;
  const Names& codes = product.output_quantization;
  std::string y = product.output + base_name;
  require(!product.output.ends_with(base_name), "'", product.module,
          "' has an adapter already; start from the base model, and give that adapter as lora.from");
  editor.redirect(product.output, y);
  if (!codes.empty()) y = editor.add_node({"DequantizeLinear", {y, codes[0], codes[1]}, {y + "/floats"}});
  for (size_t i = 0; i < adapted.size(); ++i) {
    const std::string prefix = text(product.output, "/lora/", i, "/");
    const std::string change = add_branch(editor, adapted[i].second, adapted[i].first, adapter, prefix);
    const bool is_last = i + 1 == adapted.size() && codes.empty();
    y = editor.add_node({"Add", {y, change}, {is_last ? product.output : prefix + "sum"}});
  }
  if (!codes.empty()) editor.add_node({"QuantizeLinear", {y, codes[0], codes[1]}, {product.output}});
}

/// By the products' outputs.
std::map<std::string, Adapted> find_adapted(const Network& network, const Adapter& adapter) {
  const std::vector<LinearLayer> layers = find_linear_layers(network);
  std::map<std::string, Adapted> products;
  for (const auto& [name, module] : adapter.modules) {
    const std::vector<LinearLayer> own = layers_of(name, layers);
    if (own.empty()) {
      Names known;
      for (const LinearLayer& layer : layers) known.push_back(layer.module);
      fail("the adapter's module '", name, "' is no linear layer of the model", suggest(name, known));
    }
    for (const LinearLayer& layer : own) {
      require(module.a.shape()[1] == layer.inputs && module.b.shape()[0] == layer.outputs, "the adapter's '", name,
              "' has ", module.a.shape()[1], " inputs and ", module.b.shape()[0], " outputs, but the model's has ",
              layer.inputs, " and ", layer.outputs);
      products[layer.output].emplace_back(name, layer);
    }
  }
  return products;
}

/// matrix[first_row + i][first_column + j] += scale (left right)[i][j]
template <class T>
void add_low_rank(const Tensor& matrix, int64_t first_row, int64_t first_column, const Tensor& left,
                  const Tensor& right, double scale) {
  const int64_t rank = right.shape()[0];
  const int64_t columns = right.shape()[1];
  std::vector<T> change(columns);
  for (int64_t i = 0; i < left.shape()[0]; ++i) {
    std::ranges::fill(change, 0);
    for (int64_t r = 0; r < rank; ++r) {
      const auto factor = static_cast<T>(scale * left.data<float>()[i * rank + r]);
      const float* terms = right.data<float>() + r * columns;
      for (int64_t j = 0; j < columns; ++j) change[j] += factor * terms[j];
    }
    T* row = matrix.data<T>() + (first_row + i) * matrix.shape()[1] + first_column;
    std::transform(row, row + columns, change.begin(), row, std::plus());
  }
}

Tensor merged_weight(const Tensor& weight, const Adapted& adapted, const Adapter& adapter) {
  const bool is_double = weight.dtype() == DType::float64;
  const Tensor sum = halves.contains(weight.dtype()) ? weight.converted(DType::float32) : weight.clone();
  const auto add = is_double ? add_low_rank<double> : add_low_rank<float>;
  for (const auto& [name, layer] : adapted) {
    const LowRank& module = adapter.modules.at(name);
    if (layer.is_stored_by_outputs) {
      add(sum, layer.first_output, 0, module.b, module.a, module.scale);
    } else {
      add(sum, 0, layer.first_output, transposed(module.a), transposed(module.b), module.scale);
    }
  }
  return sum.converted(weight.dtype());
}

}  // namespace

Adapter new_adapter(const Network& network, const Setting& lora, const Names& except, uint64_t seed) {
  constexpr int64_t usual_rank = 8;  // PEFT's, as is its alpha
  constexpr int64_t most_rank = 1 << 16;
  const int64_t rank = lora["rank"] ? lora["rank"].as_integer() : usual_rank;
  if (rank < 1 || rank > most_rank) lora["rank"].refuse(text("is ", rank, "; expected 1 to ", most_rank));
  const double alpha = lora["alpha"] ? lora["alpha"].as_real() : usual_rank;
  if (!std::isfinite(alpha) || alpha <= 0) lora["alpha"].refuse(text("is ", alpha, "; expected a positive number"));
  if (lora["weights"].as_list().empty())
    lora.refuse("give 'weights', the layers to adapt, or 'from', an adapter's folder");

  const std::vector<LinearLayer> layers = find_linear_layers(network);
  Adapter adapter;
  for (const Setting& pattern : lora["weights"].as_list()) {
    for (const LinearLayer& layer : matched_layers(layers, pattern)) {
      if (std::ranges::count(except, layer.weight) > 0) continue;
      adapter.modules[layer.module] = {fresh_parameter({rank, layer.inputs}, layer.inputs, layer.module, seed),
                                       Tensor::filled(DType::float32, {layer.outputs, rank}, 0),
                                       alpha / static_cast<double>(rank)};
    }
  }
  if (adapter.modules.empty()) lora["weights"].refuse("matches only the new head, which trains whole");
  return adapter;
}

Edited with_branches(const Network& network, const Adapter& adapter) {
  require(adapter.dropout >= 0 && adapter.dropout < 1, "the dropout is ", adapter.dropout,
          ", but must be at least 0 and below 1");
  ModelEditor editor(network.model);
  Names weights;
  for (const auto& [name, module] : adapter.modules) {
    weights.push_back(editor.set_initializer(name + a_name, module.a));
    weights.push_back(editor.set_initializer(name + b_name, module.b));
    editor.set_initializer(name + scale_name, Tensor::filled(DType::float32, {}, module.scale));
  }
  for (const auto& [output, adapted] : find_adapted(network, adapter)) add_branches(editor, adapted, adapter);
  return {editor.finish(), weights};
}

bool is_of_adapter(const std::string& initializer) {
  return initializer.ends_with(a_name) || initializer.ends_with(b_name) || initializer.ends_with(scale_name);
}

Adapter adapter_in(const Tensors& initializers) {
  Adapter adapter;
  const auto copy = [&](const std::string& name) { return initializers.at(name).converted(DType::float32).clone(); };
  for (const auto& [name, scale] : initializers) {
    if (!name.ends_with(scale_name) || scale.count() != 1) continue;
    const std::string module = name.substr(0, name.size() - scale_name.size());
    if (!initializers.contains(module + a_name) || !initializers.contains(module + b_name)) continue;
    const LowRank found{copy(module + a_name), copy(module + b_name), scale.to_vector<double>()[0]};
    if (found.a.rank() == 2 && found.b.rank() == 2 && found.rank() == found.b.shape()[1])
      adapter.modules[module] = found;
  }
  const auto ratio = initializers.find(dropout_name);
  if (ratio != initializers.end() && ratio->second.count() == 1) adapter.dropout = ratio->second.to_vector<double>()[0];
  return adapter;
}

Model merged(const Network& network) {
  const Adapter adapter = adapter_in(network.initializers);
  std::map<std::string, std::vector<Adapted>> by_weight;
  for (const auto& [output, adapted] : find_adapted(network, adapter)) {
    const LinearLayer& layer = adapted[0].second;
    if (layer.is_plain && output.ends_with(base_name)) by_weight[layer.weight].push_back(adapted);
  }
  ModelEditor editor(network.model);
  for (const auto& [weight, products] : by_weight) {
    const auto module_of = [](const Adapted& adapted) { return adapted[0].first; };
    const auto alike = static_cast<size_t>(std::ranges::count(products, module_of(products[0]), module_of));
    if (alike < network.readers(weight).size()) continue;
    editor.set_initializer(weight, merged_weight(network.initializers.at(weight), products[0], adapter));
    for (const Adapted& adapted : products) {
      const std::string& base = adapted[0].second.output;
      editor.redirect(base, base.substr(0, base.size() - base_name.size()));
    }
  }
  return editor.finish();
}

}  // namespace tenon::tuning
