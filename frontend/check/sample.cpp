#include "frontend/check/sample.hpp"

#include <cmath>
#include <optional>

#include "tenon/inspect.hpp"
#include "tenon/trial.hpp"

namespace tenon::checking {
namespace {

constexpr int onnx_opset = 29;    // of examples, as of the SDK's rules
constexpr int64_t free_size = 3;  // of a dimension that an example leaves open, and the length of a sequence

bool picks_kernel(const OpInfo& op, const Parameter& parameter) {
  return op.type_variables.empty() ? &parameter == op.inputs.data()
                                   : parameter.type_variable == op.type_variables[0].first;
}

/// A model in ONNX's text syntax, which may use the op's domain.
Model parse_graph(const OpInfo& op, const std::string& graph) {
  const std::string own = op.domain.empty() ? "" : text(", \"", op.domain, "\": ", op.since);
  return Model::from_text(text("<ir_version: 10, opset_import: [\"\": ", onnx_opset, own, "]> example ", graph));
}

Sample graph_sample(const OpInfo& op, const std::string& example, Random& random) {
  Sample sample{example.substr(0, example.find('\n')), parse_graph(op, example)};
  for (const ValueInfo& input : inputs_of(sample.model)) {
    Shape shape;
    for (const Dim dim : input.type.dims()) shape.push_back(dim.known() ? dim.raw() : free_size);
    const DType dtype = input.type.dtype();
    sample.inputs.push_back(random_tensor(dtype, shape, random, floats.contains(dtype) ? -1 : 0));
    sample.is_setting.push_back(false);
  }
  return sample;
}

/// How a model takes an operand.
struct Given {
  ValueInfo declared;  ///< without a name if it is absent, and with data if its elements are listed
  Tensor fed;          ///< for any other
};

Given make_operand(const Operand& operand, const Parameter& parameter, DType dtype, Random& random) {
  if (!operand.is_present) return {};
  if (const auto& items = operand.elements) {
    const Tensor listed(dtype, operand.shape);
    require(std::ssize(*items) == listed.count(), items->size(), " elements do not fill the shape ", operand.shape);
    require(!unsigned_ints.contains(dtype) || std::ranges::all_of(*items, [](double item) { return item >= 0; }),
            "a negative number does not fit ", dtype);
    store_as(dtype, items->data(), listed.count(), listed.raw());
    return {{parameter.name, listed}};
  }
  const auto [low, high] = operand.range.value_or(default_range(dtype));
  std::vector<Tensor> items(parameter.has(TENON_PARAM_SEQUENCE) ? free_size : 1);
  for (Tensor& item : items) item = random_tensor(dtype, operand.shape, random, low, high);
  Tensor type = Tensor::of_type(dtype, unknown_dims(operand.shape.size()));
  if (parameter.has(TENON_PARAM_SEQUENCE)) type.set_kind(TENON_SEQUENCE, 0);
  return {{parameter.name, type}, type.is_sequence() ? Tensor::sequence(dtype, items) : items[0]};
}

Sample node_sample(const OpInfo& op, const std::string& notation, DType dtype, Random& random) {
  const Example example = Example::read(notation);
  const std::string listed = example.attribute_list();
  std::optional<Model> attributes;
  if (!listed.empty()) attributes = parse_graph(op, "() => () { y = Op" + listed + " () }");

  std::vector<ValueInfo> operands;
  std::vector<Tensor> inputs;
  std::vector<bool> is_setting;
  std::vector<DType> types;
  for (const Operand& operand : example.operands) {
    require(!op.inputs.empty(), "the op has no input");
    const Parameter& parameter = op.input(operands.size());
    const auto [declared, fed] = make_operand(operand, parameter, type_of(operand, op, parameter, dtype), random);
    operands.push_back(declared);
    if (declared.name.empty()) continue;
    if (std::ranges::count(types, declared.type.dtype()) == 0) types.push_back(declared.type.dtype());
    if (fed.dtype() == DType::undefined) continue;
    inputs.push_back(fed);
    is_setting.push_back(parameter.has(TENON_PARAM_SETTING));
  }
  const std::string label = types.empty() ? notation : text(notation, " (", join(types), ")");
  const size_t outputs = example.outputs.value_or(required_outputs(op));
  return {label, model_of_op(op, operands, outputs, attributes), inputs, is_setting, listed};
}

}  // namespace

DType type_of(const Operand& operand, const OpInfo& op, const Parameter& parameter, DType tried) {
  if (operand.dtype) return *operand.dtype;
  const bool follows = picks_kernel(op, parameter) || floats.contains(tried);
  for (const DType dtype : {follows ? tried : DType::float32, DType::float32, DType::int64}) {
    if (parameter.types.contains(dtype)) return dtype;
  }
  return parameter.types.members().at(0);
}

size_t required_outputs(const OpInfo& op) {
  const auto is_optional = [](const Parameter& output) { return output.has(TENON_PARAM_OPTIONAL); };
  const size_t required = std::ranges::find_if(op.outputs, is_optional) - op.outputs.begin();
  return std::min(op.outputs.size(), std::max<size_t>(required, 1));
}

Tensor scaled(const Tensor& tensor, const std::function<double()>& factor) {
  if (!is_real(tensor)) return tensor;
  std::vector<double> items = tensor.to_vector<double>();
  for (double& item : items) item *= factor();
  Tensor made(tensor.dtype(), tensor.shape());
  store_as(made.dtype(), items.data(), made.count(), made.raw());
  return made;
}

std::vector<Tensor> halved(std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) tensor = scaled(tensor, [] { return 0.5; });
  return tensors;
}

Tensor random_tensor(DType dtype, const Shape& shape, Random& random, double low, double high) {
  if (dtype == DType::string) {
    constexpr std::string_view words[] = {"", "a", "b", "ab a", " \u00E9B "};
    std::vector<std::string_view> items(shape.product());
    for (std::string_view& item : items) item = words[random() % std::size(words)];
    return {shape, items};
  }
  Tensor tensor(dtype, shape);
  if (!(numbers | DType::boolean).contains(dtype)) {
    // The top bit stays clear, so that an 8-bit float is a number.
    const unsigned mask = (1U << std::min(bits_of(dtype), 6)) - 1;
    std::generate_n(tensor.raw(), tensor.bytes(), [&] { return static_cast<std::byte>(random() & mask); });
    return tensor;
  }
  const bool is_float = floats.contains(dtype);
  if (!is_float && !signed_ints.contains(dtype)) low = std::max(low, 0.0);
  std::uniform_real_distribution<double> uniform(is_float ? low : std::floor(low),
                                                 is_float ? high : std::floor(high) + 1);
  std::vector<double> items(tensor.count());
  for (double& item : items) item = is_float ? uniform(random) : std::floor(uniform(random));
  store_as(dtype, items.data(), tensor.count(), tensor.raw());
  return tensor;
}

std::vector<DType> types_to_try(const OpInfo& op) {
  const auto picker = std::ranges::find_if(op.inputs, [&](const Parameter& input) { return picks_kernel(op, input); });
  if (picker == op.inputs.end()) return {DType::float32, DType::float64};
  TypeSet wanted = DType::float32 | DType::float64 | DType::int64;
  for (const KernelInfo& kernel : op.kernels) wanted = wanted | kernel.types;
  const TypeSet allowed(wanted.mask & picker->types.mask & any_or_string.mask);
  return (allowed.mask != 0 ? allowed : picker->types).members();
}

Sample make_sample(const OpInfo& op, const std::string& example, DType dtype) {
  Random random(example.size());
  return is_graph(example) ? graph_sample(op, example, random) : node_sample(op, example, dtype, random);
}

std::vector<std::vector<std::string>> guess_examples(const OpInfo& op, bool large) {
  // Odd sizes leave a remainder after whole vectors.
  std::vector<const char*> shapes = {"[4, 4]", "[2, 3, 37]", "[2, 4, 5, 6]", "[7]", "[]", "[0, 3]"};
  if (large) shapes = {"[67, 1031]"};
  const char* const ranges[] = {" in -1..1", " in 0.1..0.9", " in 1.1..2"};
  std::vector<std::vector<std::string>> guesses;
  const auto guess = [&](const char* shape, const char* other_shape, size_t outputs) {
    std::vector<std::string> alternatives;
    for (const char* range : ranges) {
      std::vector<std::string> operands;
      for (const Parameter& input : op.inputs) {
        const std::string operand = text(picks_kernel(op, input) ? shape : other_shape, range);
        const bool is_variadic = input.has(TENON_PARAM_VARIADIC);
        operands.insert(operands.end(), is_variadic ? 2 : 1,
                        input.has(TENON_PARAM_OPTIONAL) && !is_variadic ? "_" : operand);
      }
      while (!operands.empty() && operands.back() == "_") operands.pop_back();
      alternatives.push_back(join(operands) + (outputs != required_outputs(op) ? text(" -> ", outputs) : ""));
    }
    if (std::ranges::find(guesses, alternatives) == guesses.end()) guesses.push_back(alternatives);
  };
  for (const char* shape : shapes) {
    for (const char* other_shape : {shape, "[]"}) {
      for (const size_t outputs : {required_outputs(op), op.outputs.size()}) guess(shape, other_shape, outputs);
    }
  }
  return guesses;
}

}  // namespace tenon::checking
