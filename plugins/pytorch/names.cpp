// The tracing exporter, which Optimum uses, drops the name of each parameter that it transposes, reorders or fuses.
// The node that reads it still has its module's path: "/encoder/layer.5/attention/query/MatMul".
#include <algorithm>
#include <map>

#include "rules.hpp"

namespace tenon {
namespace {

Strings split(const std::string& name, char separator) {
  Strings parts;
  for (size_t first = 0; first < name.size();) {
    const size_t end = std::min(name.find(separator, first), name.size());
    if (end > first) parts.push_back(name.substr(first, end - first));
    first = end + 1;
  }
  return parts;
}

bool is_anonymous(Value value) { return value.name().starts_with("onnx::"); }

/// The words of the path of a node's module: {"encoder", "layer", "5"}. A child of a Sequential repeats its parent's
/// name, as in "/features/features.0/Conv".
Strings scope_of(const std::string& node_name) {
  if (!node_name.starts_with('/')) return {};
  Strings words;
  std::string parent;
  for (const std::string& module : split(node_name.substr(0, node_name.rfind('/')), '/')) {
    const bool repeats = module.starts_with(parent + ".");
    for (const std::string& word : split(module.substr(repeats ? parent.size() : 0), '.')) words.push_back(word);
    parent = module;
  }
  return words;
}

bool is_subsequence(const Strings& few, const Strings& many) {
  auto next = few.begin();
  for (const std::string& word : many) {
    if (next != few.end() && *next == word) ++next;
  }
  return next == few.end();
}

/// A scope lacks the modules that were never called, such as a ModuleDict. The parameters that kept their names show
/// what is missing.
class Modules {
 public:
  /// From a parameter that a node of that scope reads.
  void learn(Strings scope, const std::string& parameter) {
    Strings path = split(parameter, '.');
    if (path.empty()) return;
    path.pop_back();
    // The exporter merges equal parameters, so this one may be another module's.
    if (!is_subsequence(scope, path)) return;
    while (!scope.empty() && scope.back() == path.back()) {
      paths_.emplace(scope, path);
      scope.pop_back();
      path.pop_back();
    }
  }

  Strings path_of(const Strings& scope) const {
    for (auto end = scope.end(); end != scope.begin(); --end) {
      const auto known = paths_.find(Strings(scope.begin(), end));
      if (known == paths_.end()) continue;
      Strings path = known->second;
      path.insert(path.end(), end, scope.end());
      return path;
    }
    return scope;
  }

 private:
  std::map<Strings, Strings> paths_;  ///< by scope
};

/// What torch.nn calls the parameters in an input of a node.
Strings parameter_names(const Node& node, const std::string& node_name, int input) {
  const std::string op(node.op_type());
  if (op == "LSTM" || op == "GRU" || op == "RNN") {
    // A module's layers are the nodes LSTM, LSTM_1 and so on.
    const Strings last = split(node_name.substr(node_name.rfind('/')), '_');
    const std::string layer = last.size() > 1 ? last[1] : "0";
    if (input == 1) return {"weight_ih_l" + layer};
    if (input == 2) return {"weight_hh_l" + layer};
    if (input == 3) return {"bias_ih_l" + layer, "bias_hh_l" + layer};
  }
  const bool has_bias = op == "Gemm" || op == "Conv" || op == "ConvTranspose";
  if (has_bias && input == 2) return {"bias"};
  const bool has_weight = has_bias || op == "PRelu" || op == "ConvInteger" || op.find("MatMul") != std::string::npos;
  if (has_weight && input < 2) return {"weight"};
  return {op};
}

/// The ops that exporters and converters put between a parameter and its reader.
bool passes_parameter(const Node& node) {
  return node.is("Identity") || node.is("Cast") || node.is("Transpose") || node.is("QuantizeLinear") ||
         node.is("DequantizeLinear");
}

/// An initializer, as an input of a node.
struct Reading {
  Value initializer;
  bool lost_name;  ///< it is anonymous, or a value on its way is
  Node node;
  int input;
};

std::vector<Reading> find_readings(const Import& model) {
  // By name, since a body reads an outer value through one of its own.
  std::map<std::string_view, Reading> sources;
  for (const Value initializer : model.initializers()) {
    sources.emplace(initializer.name(), Reading{initializer, is_anonymous(initializer), Node()});
  }
  std::vector<Reading> readings;
  for (const Node& node : model.nodes()) {
    const bool passes = passes_parameter(node);
    for (int i = 0; i < (passes ? 1 : node.input_count()); ++i) {
      const auto source = sources.find(node.input(i).name());
      if (!node.input(i) || source == sources.end()) continue;
      Reading reading{source->second.initializer, source->second.lost_name, node, i};
      if (passes) {
        reading.lost_name = reading.lost_name || is_anonymous(node.output(0));
        sources.emplace(node.output(0).name(), reading);
      } else {
        readings.push_back(reading);
      }
    }
  }
  return readings;
}

}  // namespace

void recover_names(const Import& model) {
  const std::vector<Reading> readings = find_readings(model);
  Modules modules;
  for (const Reading& reading : readings) {
    if (reading.lost_name) continue;
    modules.learn(scope_of(model.name(reading.node)), std::string(reading.initializer.name()));
  }
  for (const Reading& reading : readings) {
    const std::string node_name = model.name(reading.node);
    if (!reading.lost_name || !node_name.starts_with('/')) continue;
    const Strings path = modules.path_of(scope_of(node_name));
    for (const std::string& name : parameter_names(reading.node, node_name, reading.input)) {
      model.add_alias(reading.initializer, path.empty() ? name : text(join(path, "."), ".", name));
    }
  }
}

}  // namespace tenon
