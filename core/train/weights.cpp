#include "core/train/weights.hpp"

#include <fnmatch.h>

#include <cmath>
#include <unordered_set>

#include "core/onnx/importers.hpp"
#include "core/packs/schema.hpp"
#include "core/session/compilation.hpp"
#include "core/tensor/weights.hpp"
#include "core/train/initial_values.hpp"
#include "core/train/stops.hpp"
#include "tenon/inspect.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Graph;
using ir::Node;
using ir::Value;

/// An initializer's own name, and its aliases.
std::vector<std::string> names_for(const Graph& source, const std::string& name) {
  std::vector<std::string> names = {name};
  if (const auto found = source.aliases.find(name); found != source.aliases.end()) {
    names.insert(names.end(), found->second.begin(), found->second.end());
  }
  return names;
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

  bool any(const Value* value) const {
    return value != nullptr && (as_operand.contains(value) || as_factor.contains(value)) &&
           !stopped.contains(value->name);
  }

  std::set<std::string> stopped;
  std::unordered_set<const Value*> as_operand;
  std::unordered_set<const Value*> as_factor;  ///< of a product, a quotient or a power
  std::unordered_map<const Value*, std::string> as_setting;
};

bool holds_infinity(const Tensor& stored) {
  const Tensor tensor = aligned(stored);
  bool found = false;
  dispatch<float, double, Float16, BFloat16>(tensor.dtype(), [&](auto zero) {
    const auto* items = tensor.data<const decltype(zero)>();
    found = std::any_of(items, items + tensor.count(), [](auto item) { return std::isinf(static_cast<double>(item)); });
  });
  release_pages(stored);
  return found;
}

/// Empty for a weight.
std::string why_no_weight(const Value& value, const Reach& reach, const ImportMarks& marks) {
  if (!reach.any(&value))
    return reach.as_setting.contains(&value) ? reach.as_setting.at(&value) : "it does not reach the loss";
  if (value.type.rank() == 0) return "it is a scalar";
  if (marks.no_weight.contains(&value)) return marks.no_weight.at(&value);
  if (value.type.count() == 1 && !reach.as_operand.contains(&value)) return "it is one factor or exponent";
  return holds_infinity(value.type) ? "it is a mask that holds an infinity" : "";
}

bool matches_name(const std::string& pattern, const std::string& name) {
  return name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool is_named_in_full(const Graph& source, const Value& value, const std::vector<Setting>& patterns) {
  const std::vector<std::string> names = names_for(source, value.name);
  return std::ranges::any_of(patterns, [&](const Setting& each) { return std::ranges::count(names, each.text) > 0; });
}

/// As many as a warning has room for.
std::string first_few(std::vector<std::string> items) {
  constexpr size_t most_named = 5;
  const std::string more = items.size() > most_named ? text("; and ", items.size() - most_named, " more") : "";
  items.resize(std::min(items.size(), most_named));
  return join(items, "; ") + more;
}

void warn_of_merged(const Graph& source, const ImportMarks& marks, const std::unordered_set<const Value*>& trained) {
  std::vector<std::string> found;
  std::string remedy;
  for (const Value* weight : source.initializers) {
    if (!trained.contains(weight) || !marks.merged.contains(weight)) continue;
    found.push_back(text("'", weight->name, "'"));
    remedy = marks.merged.at(weight);
  }
  if (found.empty()) return;
  log::warning(text("each of these weights stands for several equal parameters, which now train as one: ",
                    first_few(found), ". ", remedy));
}

/// Names the values through which a gradient now reaches a weight, though the producer let none pass.
void warn_of_lost_stops(const Graph& source, const Registry& registry, const Reach& reach, const ImportMarks& marks,
                        std::unordered_set<const Value*> trained) {
  std::vector<std::string> found;
  for (const Node* node : source.nodes) {
    const OpEntry& op = *registry.find(node->domain, node->op_type, node->opset);
    bool depends = false;
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const bool is_read = i >= node->input_count || op.inputs.empty() || !op.input(i).has(TENON_PARAM_SHAPE_ONLY);
      depends = depends || (is_read && trained.contains(node->inputs[i]));
    }
    for (const Value* output : node->outputs) {
      if (!depends || !reach.any(output)) continue;
      trained.insert(output);
      const auto mark = marks.lost_gradient.find(output);
      if (mark != marks.lost_gradient.end()) found.push_back(text("'", output->name, "', from ", mark->second));
    }
  }
  if (found.empty()) return;
  log::warning(text("gradients pass values that seem to have had none before the export: ", first_few(found),
                    ". List them under `stop_gradient`, or the weights before them under `freeze`"));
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
  return std::ranges::any_of(names_for(source, name),
                             [&](const std::string& candidate) { return matches_name(pattern, candidate); });
}

PreparedWeights prepare_weights(Graph& source, const Registry& registry, const std::vector<const Value*>& loss_sources,
                                const TrainingOptions& options, uint64_t seed) {
  const ImportMarks marks = apply_import_rules(source, registry);
  const bool ties_weights = !options.tie_weights || options.tie_weights.as_boolean();
  std::vector<Tie> ties = ties_weights ? tie_embeddings(source, registry) : std::vector<Tie>();
  const size_t stored = source.initializers.size();
  turn_inputs_into_weights(source, options.init);
  Reach reach;
  reach.walk(source, registry, loss_sources);

  const std::vector<Setting> trainable = options.trainable.as_list();
  std::vector<WeightInfo> infos;
  std::vector<std::pair<Value*, size_t>> weights;  // with their places in `infos`
  for (size_t i = 0; i < source.initializers.size(); ++i) {
    Value* value = source.initializers[i];
    if (!floats.contains(value->type.dtype())) continue;
    const bool is_chosen = i >= stored || is_named_in_full(source, *value, trainable);
    const std::string refusal = is_chosen ? "" : why_no_weight(*value, reach, marks);
    if (refusal.empty()) weights.emplace_back(value, infos.size());
    const std::vector<std::string> names = names_for(source, value->name);
    infos.push_back({.value = describe_value(source, value->name, value->type),
                     .trains = refusal.empty(),
                     .reason = refusal.empty() ? "it is a weight" : refusal,
                     .aliases = {names.begin() + 1, names.end()}});
  }

  const auto for_each_match = [&](const Setting& setting, const std::string& pattern, auto f) {
    bool matched = false;
    for (const auto& [value, index] : weights) {
      if (!matches(source, pattern, value->name)) continue;
      f(*value, infos[index]);
      matched = true;
    }
    if (matched) return;
    std::vector<std::string> known;
    for (const auto& [value, index] : weights) std::ranges::copy(names_for(source, value->name), back_inserter(known));
    setting.refuse("the pattern '" + pattern + "' matches no weight" + suggest(pattern, known));
  };
  const auto decide = [](WeightInfo& info, bool trains, std::string reason) {
    info.trains = trains;
    info.reason = std::move(reason);
  };
  for (const Setting& entry : options.init.entries()) {
    for_each_match(entry, entry.key, [&](Value& value, WeightInfo&) {
      value.type = initial_values(entry, value.name, value.type, seed);
    });
  }
  if (options.trainable) {
    for (const auto& [value, index] : weights) decide(infos[index], false, "no `trainable` pattern matches it");
  }
  std::set<std::string> chosen_by_alias;
  for (const Setting& pattern : trainable) {
    for_each_match(pattern, pattern.as_string(), [&](Value& value, WeightInfo& info) {
      if (!matches_name(pattern.text, value.name)) chosen_by_alias.insert(value.name);
      decide(info, true, "it matches the `trainable` pattern '" + pattern.text + "'");
    });
  }
  for (const Setting& pattern : options.freeze.as_list()) {
    for_each_match(pattern, pattern.as_string(), [&](Value&, WeightInfo& info) {
      decide(info, false, "it matches the `freeze` pattern '" + pattern.text + "'");
    });
  }

  Reach unstopped{.stopped = find_stopped(source, options.stop_gradient)};
  unstopped.walk(source, registry, loss_sources);
  std::unordered_set<const Value*> trained;
  for (const auto& [value, index] : weights) {
    if (reach.any(value) && !unstopped.any(value))
      decide(infos[index], false, "`stop_gradient` keeps the loss from it");
    if (infos[index].trains) trained.insert(value);
  }
  warn_of_merged(source, marks, trained);
  if (!marks.lost_gradient.empty()) warn_of_lost_stops(source, registry, unstopped, marks, std::move(trained));
  for (const Tie& tie : ties) {
    const Tensor& table = (*std::ranges::find(source.initializers, tie.table, &Value::name))->type;
    const Dims dims = tie.is_transposed ? Dims{table.shape()[1], table.shape()[0]} : table.dims();
    infos.push_back({{tie.copy, Tensor::of_type(table.dtype(), dims)}, false, "it is tied to '" + tie.table + "'"});
  }
  return {std::move(infos), std::move(ties), std::move(unstopped.stopped), std::move(chosen_by_alias)};
}

std::vector<WeightInfo> judge_weights(const Model& model, const SessionOptions& options,
                                      const TrainingOptions& training) {
  const std::shared_ptr<Graph> source = ir::clone(*model.ir().graph);
  const std::shared_ptr<const Registry> registry = Registry::discover(options.plugins, options.packs);
  const std::string missing = describe_missing_ops(*source, *registry);
  require(missing.empty(), missing);
  std::vector<const Value*> outputs;
  for (const ir::Output& output : source->outputs) outputs.push_back(output.value);
  return prepare_weights(*source, *registry, outputs, training, options.seed).infos;
}

}  // namespace tenon
