// tenon packs and ops
#include <set>

#include "frontend/cli/commands.hpp"
#include "tenon/packs.hpp"
#include "tenon/support/text.hpp"

namespace tenon::cli {
namespace {

using Versions = std::map<int, OpInfo>;
using Ops = std::vector<const Versions*>;

const OpInfo& newest(const Versions& versions) { return versions.rbegin()->second; }

std::set<std::string> ops_of(const PackInfo& pack) {
  std::set<std::string> names;
  for (const OpInfo& op : pack.ops) names.insert(op.name());
  return names;
}

Json pack_json(const PackInfo& pack) {
  return Json::object({{"name", pack.name},
                       {"version", pack.version},
                       {"file", pack.file.string()},
                       {"refused", pack.refusal.empty() ? Json() : pack.refusal},
                       {"ops", Json::array(ops_of(pack))},
                       {"rewrites", pack.rewrites.size()},
                       {"options", Json::array(pack.options)}});
}

std::set<std::string> devices_of(const OpInfo& op) {
  std::set<std::string> devices;
  for (const KernelInfo& kernel : op.kernels) devices.insert(kernel.device);
  return devices;
}

/// The expansion of an optimizer or a metric is not meant to be differentiated, and seldom can be.
std::string gradient_text(const OpInfo& op) {
  const auto is_outside_the_loss = [](const std::string& role) {
    return role.starts_with("optimizer:") || role.starts_with("metric");
  };
  if (std::ranges::any_of(op.roles, is_outside_the_loss)) return "no";
  return !op.gradient_pack.empty() ? "yes" : !op.expansion_pack.empty() ? "by expansion" : "no";
}

std::string devices_text(const OpInfo& op) {
  return op.kernels.empty() && !op.expansion_pack.empty() ? "by expansion" : join(devices_of(op));
}

/// The op, its opsets, pack, gradient and devices.
Strings summary(const Versions& versions) {
  std::vector<int> opsets;
  for (const auto& [since, op] : versions) opsets.push_back(since);
  const OpInfo& op = newest(versions);
  return {op.name(), join(opsets) + "+", op.pack_name, gradient_text(op), devices_text(op)};
}

Strings traits_of(const Parameter& parameter) {
  Strings traits;
  if (parameter.has(TENON_PARAM_OPTIONAL)) traits.emplace_back("optional");
  if (parameter.has(TENON_PARAM_VARIADIC)) traits.emplace_back("variadic");
  if (parameter.has(TENON_PARAM_SEQUENCE)) traits.emplace_back("sequence");
  return traits;
}

void print_schema(const OpInfo& op) {
  print(text(op.name(), ", since opset ", op.since, ", from the pack ", op.pack_name));
  if (!op.doc.empty()) print("  " + op.doc);
  std::vector<Strings> rows;
  for (const auto& [kind, parameters] : {std::pair{"input", &op.inputs}, {"output", &op.outputs}}) {
    for (const Parameter& parameter : *parameters) {
      Strings parts = traits_of(parameter);
      parts.insert(parts.begin(), parameter.type_variable.empty() ? to_text(parameter.types) : parameter.type_variable);
      rows.push_back({kind, parameter.name, join(parts, "; ")});
    }
  }
  for (const AttributeInfo& attribute : op.attributes) {
    std::string about = attribute.type;
    if (attribute.fallback) about += " = " + *attribute.fallback;
    if (attribute.is_required) about += "; required";
    if (!attribute.choices.empty()) about += "; one of " + join(attribute.choices);
    rows.push_back({"attribute", attribute.name, about});
  }
  for (const auto& [name, types] : op.type_variables) rows.push_back({"type", name, to_text(types)});
  for (const KernelInfo& kernel : op.kernels) {
    rows.push_back({"kernel", kernel.device, text(kernel.types, "; from ", kernel.pack)});
  }
  for (const std::string& role : op.roles) rows.push_back({"role", role});
  if (!op.expansion_pack.empty()) rows.push_back({"expansion", "yes"});
  rows.push_back({"gradient", gradient_text(op)});
  print_table(rows);
}

Json parameters_json(const std::vector<Parameter>& parameters) {
  std::vector<Json> list;
  for (const Parameter& parameter : parameters) {
    Strings types;
    for (const DType dtype : parameter.types.members()) types.push_back(to_text(dtype));
    list.push_back(Json::object({{"name", parameter.name},
                                 {"type_variable", parameter.type_variable.empty() ? Json() : parameter.type_variable},
                                 {"types", Json::array(types)},
                                 {"traits", Json::array(traits_of(parameter))}}));
  }
  return Json::array(list);
}

Json schema_json(const OpInfo& op) {
  std::vector<Json> attributes;
  for (const AttributeInfo& attribute : op.attributes) {
    attributes.push_back(Json::object({{"name", attribute.name},
                                       {"type", attribute.type},
                                       {"default", attribute.fallback ? *attribute.fallback : Json()},
                                       {"required", attribute.is_required},
                                       {"choices", Json::array(attribute.choices)}}));
  }
  return Json::object({{"domain", op.domain},
                       {"name", op.op_type},
                       {"since", op.since},
                       {"pack", op.pack_name},
                       {"doc", op.doc},
                       {"inputs", parameters_json(op.inputs)},
                       {"outputs", parameters_json(op.outputs)},
                       {"attributes", Json::array(attributes)},
                       {"gradient", !op.gradient_pack.empty()},
                       {"expansion", !op.expansion_pack.empty()},
                       {"devices", Json::array(devices_of(op))},
                       {"roles", Json::array(op.roles)}});
}

void print_markdown(const Ops& ops) {
  print(text(
      "# Operators\n\n"
      "`tenon ops --markdown` writes this page, and `tenon ops NAME` shows an op's inputs, types and attributes.\n\n"
      "Each opset listed starts a schema, which holds until the next. The other columns describe the newest one, into\n"
      "which the older ones are rewritten. *By expansion* means that the op is written as other ops, and has their\n"
      "gradients and devices. The ops of `ai.tenon` are those that gradients, rewrites and training add to a graph."));
  std::map<std::string, Ops> domains;
  for (const Versions* versions : ops) domains[newest(*versions).domain].push_back(versions);
  for (const auto& [domain, members] : domains) {
    print(text("\n## ", domain.empty() ? "Standard ONNX" : domain,
               "\n\n| op | opsets | pack | gradient | devices |\n| --- | --- | --- | --- | --- |"));
    for (const Versions* versions : members) {
      Strings cells = summary(*versions);
      cells[0] = newest(*versions).op_type;
      print(text("| ", join(cells, " | "), " |"));
    }
  }
}

/// All of them, or those of this name, with or without its domain.
Ops find_ops(const Catalog& catalog, const std::string& wanted) {
  Ops found;
  Strings known;
  for (const auto& [name, versions] : catalog.ops) {
    known.push_back(name);
    if (wanted.empty() || name == wanted || newest(versions).op_type == wanted) found.push_back(&versions);
  }
  if (found.empty() && !wanted.empty()) fail("no pack has the op '", wanted, "'", suggest(wanted, known));
  return found;
}

}  // namespace

int packs_command(const Arguments& arguments) {
  const SessionOptions options = load_settings(arguments).options;
  const Catalog catalog = list_packs(options);
  std::vector<Json> list;
  std::vector<Strings> loaded;
  Strings refused;
  for (const PackInfo& pack : catalog.packs) {
    list.push_back(pack_json(pack));
    if (pack.refusal.empty()) {
      loaded.push_back({pack.name, pack.version, text(ops_of(pack).size(), " ops"), pack.file.string()});
    } else {
      refused.push_back(text(pack.file.string(), ": ", pack.refusal));
    }
  }
  if (arguments.json) {
    print_json(Json::object({{"packs", Json::array(list)},
                             {"devices", Json::array(list_devices(options))},
                             {"notes", Json::array(catalog.notes)}}));
    return 0;
  }
  print(loaded.empty() ? "packs: none" : "packs, in search order:");
  print_table(loaded);
  if (!refused.empty()) print("refused:\n  " + join(refused, "\n  "));
  if (!catalog.notes.empty()) print("notes:\n  " + join(catalog.notes, "\n  "));
  print("devices: " + join(list_devices(options)));
  return 0;
}

int ops_command(const Arguments& arguments) {
  const Catalog catalog = list_packs(load_settings(arguments).options);
  const Ops ops = find_ops(catalog, arguments.op);
  std::vector<const OpInfo*> schemas;
  for (const Versions* versions : ops) {
    for (auto version = versions->rbegin(); version != versions->rend(); ++version) schemas.push_back(&version->second);
  }
  if (arguments.markdown) {
    print_markdown(ops);
  } else if (arguments.json) {
    std::vector<Json> list;
    for (const OpInfo* op : schemas) list.push_back(schema_json(*op));
    print_json(Json::array(list));
  } else if (arguments.op.empty()) {
    std::vector<Strings> rows = {{"op", "opsets", "pack", "gradient", "devices"}};
    for (const Versions* versions : ops) rows.push_back(summary(*versions));
    print_table(rows);
  } else {
    for (const OpInfo* op : schemas) {
      if (op != schemas.front()) print("");
      print_schema(*op);
    }
  }
  return 0;
}

}  // namespace tenon::cli
