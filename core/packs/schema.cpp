#include "core/packs/schema.hpp"

#include <bit>

#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using TypeBindings = std::vector<std::pair<const std::string*, const ir::Value*>>;

std::string domain_label(const ir::Node& node) { return node.domain.empty() ? "ai.onnx" : node.domain; }

bool is_variadic(const std::vector<Parameter>& parameters) {
  return !parameters.empty() && parameters.back().has(TENON_PARAM_VARIADIC);
}

const ir::Value* bound(const TypeBindings& bindings, const Parameter& parameter) {
  for (const auto& [variable, value] : bindings) {
    if (*variable == parameter.type_variable) return value;
  }
  return nullptr;
}

void check_attributes(const ir::Node& node) {
  for (const ir::Attribute& given : node.attributes) {
    const AttributeSchema* schema = node.op->attribute(given.name);
    if (schema == nullptr) {
      if (given.is_annotation()) continue;
      std::vector<std::string> known;
      for (const AttributeSchema& other : node.op->attributes) known.push_back(other.value.name);
      fail(node.op_type, " (", domain_label(node), ", opset ", node.opset, ") has no attribute '", given.name, "'",
           suggest(given.name, known));
    }
    if (schema->is_hint()) continue;
    require(given.type == schema->value.type, "the attribute '", given.name, "' has the type ",
            ir::attribute_type_name(given.type), ", but ", ir::attribute_type_name(schema->value.type), " is expected");
    const std::vector<std::string>& choices = schema->choices;
    if (!choices.empty() && std::find(choices.begin(), choices.end(), given.chars) == choices.end()) {
      fail("the attribute '", given.name, "' is '", given.chars, "', but one of ", join(choices), " is expected");
    }
  }
  for (const AttributeSchema& schema : node.op->attributes) {
    const bool is_required = (schema.flags & TENON_PARAM_REQUIRED) != 0;
    require(!is_required || node.attribute(schema.value.name) != nullptr, "the attribute '", schema.value.name,
            "' is missing");
  }
}

void check_input(const Parameter& parameter, const ir::Value& value, TypeBindings& bindings) {
  const Tensor& type = value.type;
  if (!parameter.has(TENON_PARAM_ANY_KIND)) {
    const bool wants_sequence = parameter.has(TENON_PARAM_SEQUENCE);
    require(type.is_sequence() == wants_sequence && !type.is_optional(), "its input ", parameter.name, " is ", type,
            ", but a ", wants_sequence ? "sequence" : "tensor", " is expected");
  }
  require(!type.is_maps() || parameter.has(TENON_PARAM_ANY_KIND), "its input ", parameter.name, " cannot be a ", type);
  require(parameter.types.contains(type.dtype()), "its input ", parameter.name, " has the type ", type.dtype(),
          ", but one of these is expected: ", parameter.types);
  if (parameter.type_variable.empty()) return;
  if (const ir::Value* earlier = bound(bindings, parameter)) {
    require(earlier->type.dtype() == type.dtype(), "its input ", parameter.name, " has the type ", type.dtype(),
            ", but must have that of an earlier input, ", earlier->type.dtype());
  } else {
    bindings.emplace_back(&parameter.type_variable, &value);
  }
}

}  // namespace

const Tensor* unknown_to(const LoadedPack& pack, const ir::Node& node) {
  for (const auto* values : {&node.inputs, &node.outputs}) {
    for (const ir::Value* value : *values) {
      if (value != nullptr && !pack.knows(value->type)) return &value->type;
    }
  }
  return nullptr;
}

void require_known(const LoadedPack& pack, const ir::Node& node) {
  if (const Tensor* type = unknown_to(pack, node)) {
    fail("pack ", pack.name, " is for version 1.", pack.needed_minor, " of the pack interface, which has no ", *type);
  }
}

void check_signature(const ir::Node& node) {
  const OpEntry& op = *node.op;
  check_attributes(node);
  require(node.input_count <= op.inputs.size() || is_variadic(op.inputs), "it has ", node.input_count,
          " inputs, but takes at most ", op.inputs.size());
  require(node.outputs.size() <= op.outputs.size() || is_variadic(op.outputs), "it has ", node.outputs.size(),
          " outputs, but makes at most ", op.outputs.size());
  for (size_t i = 0; i < std::max(node.input_count, op.inputs.size()); ++i) {
    const bool is_present = i < node.input_count && node.inputs[i] != nullptr;
    require(is_present || op.input(i).has(TENON_PARAM_OPTIONAL), "its input ", op.input(i).name, " is missing");
  }
}

std::vector<Tensor> check_against_schema(const ir::Node& node) {
  const OpEntry& op = *node.op;
  check_signature(node);
  TypeBindings bindings;
  for (size_t i = 0; i < node.input_count; ++i) {
    if (node.inputs[i] != nullptr) check_input(op.input(i), *node.inputs[i], bindings);
  }

  size_t count = node.outputs.size();
  for (size_t i = count; i < op.outputs.size(); ++i) {
    if (!op.outputs[i].has(TENON_PARAM_OPTIONAL | TENON_PARAM_VARIADIC)) count = i + 1;
  }
  std::vector<Tensor> types;
  for (size_t i = 0; i < count; ++i) {
    const Parameter& parameter = op.output(i);
    const ir::Value* like = bound(bindings, parameter);
    const bool has_one_type = std::has_single_bit(parameter.types.mask);
    Tensor& type = types.emplace_back(Tensor::of_type(like != nullptr ? like->type.dtype()
                                                      : has_one_type  ? parameter.types.members()[0]
                                                                      : DType::undefined));
    if (parameter.has(TENON_PARAM_SEQUENCE)) type.set_kind(TENON_SEQUENCE, 0);
  }
  return types;
}

DType kernel_type(const ir::Node& node) {
  const OpEntry& op = *node.op;
  const auto picks = [&](const Parameter& parameter, size_t i) {
    return op.type_variables.empty() ? i == 0 : parameter.type_variable == op.type_variables[0].first;
  };
  for (size_t i = 0; i < node.input_count; ++i) {
    if (node.inputs[i] != nullptr && picks(op.input(i), i)) return node.inputs[i]->type.dtype();
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i] != nullptr && picks(op.output(i), i)) return node.outputs[i]->type.dtype();
  }
  return DType::undefined;
}

const KernelEntry* find_kernel(const ir::Node& node, std::string_view device) {
  const DType dtype = kernel_type(node);
  for (const KernelEntry& kernel : node.op->kernels) {
    if (!kernel.serves(device, dtype) || unknown_to(*kernel.pack, node) != nullptr) continue;
    if (kernel.accepts == nullptr || kernel.accepts(kernel.user, &node) != 0) return &kernel;
  }
  return nullptr;
}

std::string describe_missing_ops(const ir::Graph& graph, const Registry& registry) {
  std::map<std::string, std::string> missing;
  std::map<std::string, int> newest;
  graph.visit([&](const ir::Node& node) {
    if (!newest.contains(node.domain)) newest[node.domain] = registry.newest_opset(node.domain);
    const std::string domain = domain_label(node);
    require(newest[node.domain] == 0 || node.opset <= newest[node.domain], "the model needs opset ", node.opset, " of ",
            domain, ", and the newest that the packs know is ", newest[node.domain],
            "; upgrade Tenon or the pack, export the model again at opset ", newest[node.domain],
            ", or convert it with onnx.version_converter");
    if (registry.find(node.domain, node.op_type, node.opset) != nullptr) return;
    missing.emplace(qualified(node.domain, node.op_type),
                    text(node.op_type, " (", domain, ", opset ", node.opset, "; first at ", node.origin->label, ")"));
  });
  if (missing.empty()) return "";
  std::string message = missing.size() == 1 ? "an op is missing; no pack offers:" : "ops are missing; no pack offers:";
  for (const auto& [op, line] : missing) message += "\n  " + line;
  return message;
}

}  // namespace tenon
