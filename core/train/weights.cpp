#include "core/train/weights.hpp"

#include <fnmatch.h>

#include <cmath>
#include <unordered_set>

#include "core/session/compilation.hpp"
#include "core/train/initial_values.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Graph;
using ir::Node;
using ir::Value;

// What PyTorch's exporter says of an initializer, and of the graph.
constexpr const char* kind_key = "pkg.torch.export.graph_signature.InputSpec.kind";
constexpr const char* folded_key = "pkg.onnxscript.optimizer.folded_from";
constexpr const char* signature_key = "pkg.torch.export.ExportedProgram.graph_signature";

std::string lookup(const std::map<std::string, std::string>& metadata, const char* key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : found->second;
}

std::string metadata_of(const Graph& source, const std::string& name, const char* key) {
  const ir::Declaration* declared = source.declaration(name);
  return declared != nullptr ? lookup(declared->metadata, key) : "";
}

/// The names in a list that Python printed: "['fc.weight', 'val_3']".
std::vector<std::string> folded_from(const Graph& source, const std::string& name) {
  const std::string list = metadata_of(source, name, folded_key);
  std::vector<std::string> names;
  for (size_t open = list.find('\''); open != std::string::npos;) {
    const size_t close = list.find('\'', open + 1);
    if (close == std::string::npos) break;
    names.push_back(list.substr(open + 1, close - open - 1));
    open = list.find('\'', close + 1);
  }
  return names;
}

bool exported_as_no_parameter(const Graph& source, const std::string& name) {
  if (const std::string kind = metadata_of(source, name, kind_key); !kind.empty()) return kind != "PARAMETER";
  const std::vector<std::string> parts = folded_from(source, name);
  const std::string signature = lookup(source.metadata, signature_key);
  // Without the signature, a parameter is what has a module's dotted name; the exporter's own values have none.
  const auto is_parameter = [&](const std::string& part) {
    return signature.empty() ? part.find('.') != std::string::npos
                             : signature.find("PARAMETER target='" + part + "'") != std::string::npos;
  };
  return !metadata_of(source, name, folded_key).empty() && std::none_of(parts.begin(), parts.end(), is_parameter);
}

/// How values reach the loss through floats, and through what quantizers make of them.
struct Reach {
  /// Walks back from `roots`, and into bodies.
  void walk(const Graph& graph, const Registry& registry, const std::vector<const Value*>& roots) {
    as_operand.insert(roots.begin(), roots.end());
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      const OpEntry& op = *registry.find((*node)->domain, (*node)->op_type, (*node)->opset);
      bool reaches = false;
      for (size_t i = 0; i < (*node)->outputs.size() && !op.outputs.empty(); ++i) {
        const bool has_gradient = (op.output(i).types.mask & floats.mask) != 0 || op.has(TENON_OP_SURROGATE_GRADIENT);
        reaches = reaches || (any((*node)->outputs[i]) && has_gradient);
      }
      if (reaches) pass_through(**node, op, registry);
    }
  }

  void pass_through(const Node& node, const OpEntry& op, const Registry& registry) {
    for (size_t i = 0; i < node.input_count && !op.inputs.empty(); ++i) {
      const Parameter& parameter = op.input(i);
      if (node.inputs[i] == nullptr || parameter.has(TENON_PARAM_SHAPE_ONLY)) continue;
      if (parameter.has(TENON_PARAM_SETTING) || parameter.replaced_by >= 0) {
        as_setting.emplace(node.inputs[i], text("it is the ", parameter.name, " of ", node.op_type));
      } else {
        const bool is_factor = parameter.has(TENON_PARAM_SCALAR_SETTING) ||
                               (op.has(TENON_OP_IDENTITY) && !as_operand.contains(node.outputs[0]));
        (is_factor ? as_factor : as_operand).insert(node.inputs[i]);
      }
    }
    for (const ir::Attribute& attribute : node.attributes) {
      if (!attribute.body.graph) continue;
      const Graph& body = *attribute.body.graph;
      std::vector<const Value*> outputs;
      for (const ir::Output& output : body.outputs) outputs.push_back(output.value);
      walk(body, registry, outputs);
      for (size_t i = 0; i < body.captures.size(); ++i) {
        const Value* outer = ir::current(attribute.body.captured[i]);
        if (as_operand.contains(body.captures[i])) as_operand.insert(outer);
        if (as_factor.contains(body.captures[i])) as_factor.insert(outer);
      }
    }
  }

  bool any(const Value* value) const { return as_operand.contains(value) || as_factor.contains(value); }

  std::unordered_set<const Value*> as_operand;
  std::unordered_set<const Value*> as_factor;  ///< of a product, a quotient or a power
  std::unordered_map<const Value*, std::string> as_setting;
};

bool holds_infinity(const Tensor& tensor) {
  bool found = false;
  dispatch<float, double, Float16, BFloat16>(tensor.dtype(), [&](auto zero) {
    const auto* items = tensor.data<const decltype(zero)>();
    found = std::any_of(items, items + tensor.count(), [](auto item) { return std::isinf(static_cast<double>(item)); });
  });
  return found;
}

/// Empty for a weight.
std::string why_no_weight(const Graph& source, const Reach& reach, const Value& value) {
  if (!reach.any(&value))
    return reach.as_setting.contains(&value) ? reach.as_setting.at(&value) : "it does not reach the loss";
  if (value.type.rank() == 0) return "it is a scalar";
  if (exported_as_no_parameter(source, value.name)) return "the exporter marks it as no parameter";
  if (value.type.count() == 1 && !reach.as_operand.contains(&value)) return "it is one factor or exponent";
  return holds_infinity(value.type) ? "it is a mask that holds an infinity" : "";
}

/// A text model has no room for weights, so it lists them as inputs.
void turn_inputs_into_weights(Graph& source, const Setting& init) {
  std::erase_if(source.inputs, [&](Value* input) {
    const auto names_it = [&](const Setting& entry) { return matches(source, entry.key, input->name); };
    if (input->is_constant() || !input->type.has_shape() || !floats.contains(input->type.dtype()) ||
        std::none_of(init.entries().begin(), init.entries().end(), names_it)) {
      return false;
    }
    input->type = Tensor::filled(input->type.dtype(), input->type.shape(), 0);
    source.initializers.push_back(input);
    return true;
  });
}

}  // namespace

bool matches(const Graph& source, const std::string& pattern, const std::string& name) {
  std::vector<std::string> names = folded_from(source, name);
  names.push_back(name);
  return std::any_of(names.begin(), names.end(), [&](const std::string& candidate) {
    return candidate == pattern || fnmatch(pattern.c_str(), candidate.c_str(), 0) == 0;
  });
}

std::vector<WeightInfo> prepare_weights(Graph& source, const Registry& registry,
                                        const std::vector<const Value*>& loss_sources, const TrainingOptions& options,
                                        uint64_t seed) {
  const size_t stored = source.initializers.size();
  turn_inputs_into_weights(source, options.init);
  Reach reach;
  reach.walk(source, registry, loss_sources);

  std::vector<WeightInfo> infos;
  std::vector<std::pair<Value*, size_t>> weights;  // with their places in `infos`
  std::vector<std::string> names;
  for (size_t i = 0; i < source.initializers.size(); ++i) {
    Value* value = source.initializers[i];
    if (!floats.contains(value->type.dtype())) continue;
    const std::string reason = i < stored ? why_no_weight(source, reach, *value) : "";
    if (reason.empty()) {
      weights.emplace_back(value, infos.size());
      names.push_back(value->name);
    }
    infos.push_back(
        {describe_value(source, value->name, value->type), reason.empty(), reason.empty() ? "it is a weight" : reason});
  }

  const auto for_each_match = [&](const Setting& setting, const std::string& pattern, auto f) {
    bool matched = false;
    for (const auto& [value, index] : weights) {
      if (!matches(source, pattern, value->name)) continue;
      f(*value, infos[index]);
      matched = true;
    }
    if (!matched) setting.refuse("the pattern '" + pattern + "' matches no weight" + suggest(pattern, names));
  };
  for (const Setting& entry : options.init.entries()) {
    for_each_match(entry, entry.key, [&](Value& value, WeightInfo&) {
      value.type = initial_values(entry, value.name, value.type, seed);
    });
  }
  if (options.trainable) {
    for (const auto& [value, index] : weights)
      infos[index] = {infos[index].value, false, "no `trainable` pattern matches it"};
  }
  for (const Setting& pattern : options.trainable.as_list()) {
    for_each_match(pattern, pattern.as_string(), [&](Value&, WeightInfo& info) {
      info = {info.value, true, "it matches the `trainable` pattern '" + pattern.text + "'"};
    });
  }
  for (const Setting& pattern : options.freeze.as_list()) {
    for_each_match(pattern, pattern.as_string(), [&](Value&, WeightInfo& info) {
      info = {info.value, false, "it matches the `freeze` pattern '" + pattern.text + "'"};
    });
  }
  return infos;
}

}  // namespace tenon
