// tenon inspect
#include "tenon/inspect.hpp"

#include <set>

#include "frontend/cli/commands.hpp"
#include "tenon/tuning.hpp"

namespace tenon::cli {
namespace {

/// By initializer.
using Verdicts = std::map<std::string, WeightInfo>;

std::string symbol_of(const ValueInfo& value, int axis) {
  return axis < std::ssize(value.symbols) ? value.symbols[axis] : "";
}

/// "float32[batch, 3]"
std::string type_text(const ValueInfo& value) {
  const Tensor& type = value.type;
  if (type.dtype() == DType::undefined) return "?";
  if (type.rank() < 0 || type.is_sequence() || type.is_optional()) return to_text(type);
  Strings sizes;
  for (const Dim size : type.dims()) {
    const std::string symbol = symbol_of(value, static_cast<int>(sizes.size()));
    sizes.push_back(size.known() || symbol.empty() ? to_text(size) : symbol);
  }
  return text(type.dtype(), sizes);
}

void print_values(const char* title, const std::vector<ValueInfo>& values, const Verdicts& verdicts = {}) {
  std::vector<Strings> rows;
  for (const ValueInfo& value : values) {
    Strings& row = rows.emplace_back(Strings{value.name, type_text(value)});
    if (const auto found = verdicts.find(value.name); found != verdicts.end()) {
      row.insert(row.end(), {found->second.trains ? "trains" : "stays", found->second.reason});
      if (!found->second.aliases.empty()) row.push_back("also named " + join(found->second.aliases));
    }
  }
  if (!rows.empty()) print(text(title, ":"));
  print_table(rows);
}

void print_regions(const std::vector<RegionReport>& regions) {
  std::vector<Strings> rows;
  for (const RegionReport& region : regions) {
    rows.push_back({to_text(rows.size()), region.pack, region.device, text(region.nodes, " nodes"),
                    region.was_cached ? "cached" : "compiled",
                    text("(", join(region.inputs), ") -> ", join(region.outputs))});
  }
  if (!rows.empty()) print("regions:");
  print_table(rows);
}

void print_as_text(const Inspection& inspection, const Verdicts& verdicts) {
  print_values("inputs", inspection.inputs);
  print_values("outputs", inspection.outputs);
  print_values("initializers", inspection.initializers, verdicts);
  std::vector<Strings> rows;
  for (const NodeReport& node : inspection.nodes) {
    Strings outputs;
    for (const ValueInfo& output : node.outputs) {
      if (!output.name.empty()) outputs.push_back(text(output.name, ": ", type_text(output)));
    }
    const std::string pack = node.region < 0 ? node.pack : text(node.pack, ", region ", node.region);
    rows.push_back({node.name, node.op, pack.empty() ? "missing" : pack, node.device,
                    text("(", join(node.inputs), ") -> ", join(outputs))});
  }
  print("nodes:");
  print_table(rows);
  print_regions(inspection.regions);

  int64_t weights = 0;
  int64_t elements = 0;
  for (const auto& [name, verdict] : verdicts) {
    weights += verdict.trains ? 1 : 0;
    elements += verdict.trains ? verdict.value.type.count() : 0;
  }
  if (!verdicts.empty()) print(text(weights, " weights train, with ", elements, " elements"));
}

Json values_json(const std::vector<ValueInfo>& values, const Verdicts& verdicts = {}) {
  std::vector<Json> list;
  for (const ValueInfo& value : values) {
    std::vector<Json> sizes;
    for (const Dim size : value.type.dims()) {
      const std::string symbol = symbol_of(value, static_cast<int>(sizes.size()));
      sizes.push_back(size.known() ? Json(size.raw()) : symbol.empty() ? Json() : Json(symbol));
    }
    Json::Members members = {{"name", value.name},
                             {"type", to_text(value.type.dtype())},
                             {"shape", value.type.rank() < 0 ? Json() : Json::array(sizes)}};
    if (value.type.is_sequence()) members.emplace_back("sequence", true);
    if (value.type.is_optional()) members.emplace_back("optional", true);
    if (const auto found = verdicts.find(value.name); found != verdicts.end()) {
      members.insert(members.end(), {{"trains", found->second.trains},
                                     {"reason", found->second.reason},
                                     {"aliases", Json::array(found->second.aliases)}});
    }
    list.push_back(Json::object(members));
  }
  return Json::array(list);
}

void print_as_json(const Inspection& inspection, const Verdicts& verdicts) {
  std::vector<Json> nodes;
  std::set<std::string> missing;
  for (const NodeReport& node : inspection.nodes) {
    if (node.pack.empty()) missing.insert(node.op);
    nodes.push_back(Json::object({{"name", node.name},
                                  {"op", node.op},
                                  {"pack", node.pack.empty() ? Json() : node.pack},
                                  {"device", node.device},
                                  {"region", node.region < 0 ? Json() : Json(int64_t{node.region})},
                                  {"inputs", Json::array(node.inputs)},
                                  {"outputs", values_json(node.outputs)}}));
  }
  std::vector<Json> regions;
  for (const RegionReport& region : inspection.regions) {
    regions.push_back(Json::object({{"pack", region.pack},
                                    {"device", region.device},
                                    {"nodes", region.nodes},
                                    {"inputs", Json::array(region.inputs)},
                                    {"outputs", Json::array(region.outputs)},
                                    {"cached", region.was_cached}}));
  }
  print_json(Json::object({{"inputs", values_json(inspection.inputs)},
                           {"outputs", values_json(inspection.outputs)},
                           {"initializers", values_json(inspection.initializers, verdicts)},
                           {"nodes", Json::array(nodes)},
                           {"regions", Json::array(regions)},
                           {"missing", Json::array(missing)}}));
}

/// A label of these lines, which Graphviz shows as they are.
std::string dot_label(const Strings& lines) {
  std::string label;
  for (const char c : join(lines, "\n")) {
    if (c == '"' || c == '\\') label += '\\';
    label += c == '\n' ? "\\n" : c == '&' ? "&amp;" : std::string(1, static_cast<unsigned char>(c) < ' ' ? ' ' : c);
  }
  return text("label=\"", label, "\"");
}

void print_as_dot(const Inspection& inspection) {
  print("digraph model {\n  node [fontname=Helvetica]; edge [fontname=Helvetica, fontsize=10];");
  int vertices = 0;
  const auto add_vertex = [&](const Strings& lines, const char* look) {
    print(text("  v", vertices, " [", dot_label(lines), ", ", look, "];"));
    return vertices++;
  };
  // The vertex that gives each value, and the label of its edges.
  std::map<std::string, std::pair<int, std::string>> sources;
  const auto add_edge = [&](const std::string& name, int to) {
    const auto source = sources.find(name);
    if (name.empty() || source == sources.end()) return;
    print(text("  v", source->second.first, " -> v", to, " [", dot_label({source->second.second}), "];"));
  };
  for (const ValueInfo& value : inspection.inputs) {
    sources[value.name] = {add_vertex({value.name, type_text(value)}, "shape=ellipse"), ""};
  }
  for (const ValueInfo& value : inspection.initializers) {
    sources[value.name] = {add_vertex({value.name, type_text(value)}, "shape=plaintext"), ""};
  }
  for (const NodeReport& node : inspection.nodes) {
    const int vertex = add_vertex(node.name.empty() ? Strings{node.op} : Strings{node.op, node.name},
                                  node.pack.empty() ? "shape=box, color=red" : "shape=box");
    for (const std::string& input : node.inputs) add_edge(input, vertex);
    for (const ValueInfo& output : node.outputs) sources[output.name] = {vertex, type_text(output)};
  }
  for (const ValueInfo& value : inspection.outputs) add_edge(value.name, add_vertex({value.name}, "shape=ellipse"));
  print("}");
}

std::vector<WeightInfo> initializers_of(const Model& model, const SessionFile& settings) {
  if (!settings.training.loss) return judge_weights(model, settings.options, settings.training);
  return TrainingSession(model, settings.options, alone(settings.training)).initializers();
}

}  // namespace

int inspect_command(const Arguments& arguments) {
  SessionFile settings = load_settings(arguments);
  const Tuning tuning(load_adapted_model(settings), settings.options, settings.training);
  const Model& model = tuning.model;
  settings.training = tuning.training;
  Inspection inspection = inspect(model, settings.options);
  Verdicts verdicts;
  if (inspection.missing.empty()) {
    for (const WeightInfo& weight : initializers_of(model, settings)) {
      verdicts[weight.value.name] = weight;
      // `init` makes weights of inputs.
      if (std::erase_if(inspection.inputs, [&](const ValueInfo& input) { return input.name == weight.value.name; })) {
        inspection.initializers.push_back(weight.value);
      }
    }
  }
  if (arguments.dot) {
    print_as_dot(inspection);
  } else {
    (arguments.json ? print_as_json : print_as_text)(inspection, verdicts);
  }
  require(inspection.missing.empty(), inspection.missing);
  return 0;
}

}  // namespace tenon::cli
