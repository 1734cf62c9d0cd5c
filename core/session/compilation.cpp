#include "core/session/compilation.hpp"

#include "core/compile/placement.hpp"
#include "core/compile/rewrite.hpp"
#include "core/packs/schema.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

// Rules emit the newest opset. This is the oldest that has all the attributes and types which they use without
// needing a later schema.
constexpr int oldest_saved_opset = 22;

void read_pack_options(const Setting& given, Context& context) {
  std::vector<std::string> packs;
  for (const LoadedPack* pack : context.registry->used()) {
    if (pack->options.empty()) continue;
    packs.push_back(pack->name);
    std::vector<std::string> keys;
    for (const AttributeSchema& schema : pack->options) {
      const Setting& setting = given[pack->name][schema.value.name];
      context.options[pack].push_back(setting ? to_attribute(setting, schema) : schema.value);
      keys.push_back(schema.value.name);
    }
    given[pack->name].allow_only(keys);
  }
  given.allow_only(packs);
}

}  // namespace

int64_t ir_version_for(int opset) {
  return opset >= 28 ? 14 : opset >= 25 ? 13 : opset == 24 ? 12 : opset == 23 ? 11 : 10;
}

Context make_context(const SessionOptions& options) {
  Context context{Registry::discover(options.plugins, options.packs), lowercase(options.device)};
  context.optimize = options.optimize;
  context.allow_fallback = options.allow_fallback;
  context.mixed_precision = options.mixed_precision;
  if (context.device != "cpu") {
    context.stream = context.registry->open_device(options.device);
    context.device = context.stream->name();
  }
  require(options.memory_limit >= 0, "memory_limit is ", options.memory_limit, ", but must not be negative");
  if (options.memory_limit > 0) context.limit = std::make_shared<MemoryLimit>(options.memory_limit, !context.stream);
  read_pack_options(options.pack_options, context);
  return context;
}

Model load_model(const std::filesystem::path& file, const SessionOptions& options) {
  const bool maps = options.memory_limit > 0 && lowercase(options.device) == "cpu";
  const MappingScope outside(maps ? least_outside_bytes : MappingScope::never);
  return Model::load(file);
}

ir::Attribute to_attribute(const Setting& setting, const AttributeSchema& schema) {
  ir::Attribute made{schema.value.name, schema.value.type};
  const auto integer = [](const Setting& item) -> int64_t {
    const bool is_word =
        !item.text.empty() && std::string_view("tfyno").find(lowercase(item.text)[0]) != std::string_view::npos;
    return is_word ? static_cast<int64_t>(item.as_boolean()) : item.as_integer();
  };
  switch (made.type) {
    case TENON_ATTRIBUTE_INT: made.ints = {integer(setting)}; break;
    case TENON_ATTRIBUTE_FLOAT: made.floats = {setting.as_real()}; break;
    case TENON_ATTRIBUTE_STRING: made.chars = setting.as_string(); break;
    case TENON_ATTRIBUTE_INTS:
      for (const Setting& item : setting.as_list()) made.ints.push_back(integer(item));
      break;
    case TENON_ATTRIBUTE_FLOATS:
      for (const Setting& item : setting.as_list()) made.floats.push_back(item.as_real());
      break;
    case TENON_ATTRIBUTE_STRINGS:
      for (const Setting& item : setting.as_list()) made.add_string(item.as_string());
      break;
    default: setting.refuse(text("a ", ir::attribute_type_name(made.type), " cannot be given here"));
  }
  if (schema.choices.empty()) return made;
  for (const std::string& choice : schema.choices) {
    if (lowercase(choice) == lowercase(made.chars)) return {made.name, made.type, {}, {}, choice};
  }
  setting.refuse("'" + made.chars + "' is not known" + suggest(made.chars, schema.choices));
}

ValueInfo describe_value(const ir::Graph& source, const std::string& name, const Tensor& type) {
  ValueInfo info{name, Tensor::of_type(*type.abi())};
  const ir::Declaration* declared = source.declaration(name);
  if (declared != nullptr && declared->type.rank() == type.rank()) info.symbols = declared->symbols;
  return info;
}

std::vector<ValueInfo> declared_inputs(const ir::Graph& source, bool initialized) {
  std::vector<ValueInfo> infos;
  for (const ir::Value* input : source.inputs) {
    if (input->is_constant() == initialized) infos.push_back(describe_value(source, input->name, input->type));
  }
  return infos;
}

Compilation::Compilation(const ir::Graph& source_graph, Context shared, const std::set<std::string>& variables)
    : source(source_graph), context(std::move(shared)), emitter(context, graph) {
  context.holds_nodes = needs_held_nodes(context);
  graph->name = source.name;
  act_as("the session");
  for (const ir::Value* input : source.inputs) {
    by_name_[input->name] = input;
    if (input->is_constant()) continue;
    const DType dtype = input->type.dtype();
    require(any_or_string.contains(dtype), "the input '", input->name, "' has the type ", dtype,
            ", which is not supported");
    bindings[input] = emitter.input(input->name, input->type);
  }
  for (const ir::Value* initializer : source.initializers) by_name_[initializer->name] = initializer;
  for (const ir::Node* node : source.nodes) {
    for (const ir::Value* output : node->outputs) {
      if (output != nullptr) by_name_[output->name] = output;
    }
  }
  for (const ir::Output& output : source.outputs) by_name_[output.name] = output.value;
  for (const std::string& name : variables) add_variable(name, find_source(name, "the variable").type);
}

ir::Value* Compilation::add_variable(const std::string& name, const Tensor& type) {
  const ir::Value& initializer = find_source(name, "the variable");
  ir::Value* variable = emitter.input(name, type);
  variable->is_variable = true;
  bindings[&initializer] = emitter.cast(variable, initializer.type.dtype());
  return variable;
}

void Compilation::lower(const Interception& intercept) {
  const std::string missing = describe_missing_ops(source, *context.registry);
  require(missing.empty(), missing);
  for (const ir::Node* node : source.nodes) lower(*node, intercept);
}

void Compilation::lower(const ir::Node& node, const Interception& intercept) {
  emitter.lower(node, bindings);
  for (const ir::Value* output : node.outputs) {
    if (output != nullptr && intercept) bindings[output] = intercept(*output, bindings[output]);
  }
}

const ir::Value& Compilation::find_source(const std::string& name, const std::string& wanted_as) const {
  if (const auto found = by_name_.find(name); found != by_name_.end()) return *found->second;
  std::set<std::string> known;
  for (const auto& [other, value] : by_name_) known.insert(other);
  fail(wanted_as, " '", name, "' is not a value of the model", suggest(name, {known.begin(), known.end()}));
}

ir::Value* Compilation::find(const std::string& name, const std::string& wanted_as) {
  return emitter.resolve(&find_source(name, wanted_as), bindings);
}

void Compilation::add_source_outputs() {
  for (const ir::Output& output : source.outputs)
    graph->add_output(output.name, emitter.resolve(output.value, bindings));
}

bool Compilation::take_unexpected_state(Tensors& variables) const {
  const size_t known = variables.size();
  for (const ir::Value* initializer : source.initializers) {
    if (context.unexpected_state.contains(initializer->name)) variables[initializer->name] = initializer->type.clone();
  }
  return variables.size() > known;
}

void Compilation::act_as(std::string label) {
  emitter.agent = {std::make_shared<ir::Origin>(ir::Origin{std::move(label)})};
}

std::shared_ptr<Program> Compilation::finish() {
  follow_priorities(*graph);
  rewrite(emitter);
  return to_program(false);
}

std::shared_ptr<Program> Compilation::to_program(bool variables_on_device) {
  if (context.stream) {
    place(emitter, variables_on_device);
  } else if (context.limit) {
    divide_into_phases(*graph, context.thrift);
  }
  return std::make_shared<Program>(graph, context.registry, context.stream, context.limit);
}

Model Compilation::to_model(const ir::Model& like) {
  graph->prune();
  auto model = std::make_shared<ir::Model>(like);
  model->graph = graph;
  model->opsets = {{"", std::max(oldest_saved_opset, like.opsets.contains("") ? like.opsets.at("") : 0)}};
  graph->visit([&](const ir::Node& node) {
    int& opset = model->opsets[node.domain];
    opset = std::max({opset, node.op->since, node.opset});
  });
  model->ir_version = std::max(like.ir_version, ir_version_for(model->opsets[""]));
  for (const ValueInfo& input : declared_inputs(source)) graph->declarations[input.name] = {input.type, input.symbols};
  for (const ir::Output& output : graph->outputs) {
    const ValueInfo info = describe_value(source, output.name, output.value->type);
    const ir::Declaration* declared = source.declaration(output.name);
    const bool knows_more = declared != nullptr && info.type.rank() < 0 && is_compatible(declared->type, info.type);
    graph->declarations.try_emplace(output.name, knows_more ? *declared : ir::Declaration{info.type, info.symbols});
  }
  return Model(model);
}

}  // namespace tenon
