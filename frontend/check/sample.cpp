#include "frontend/check/sample.hpp"

#include <charconv>
#include <cmath>
#include <optional>

#include "tenon/inspect.hpp"
#include "tenon/trial.hpp"

namespace tenon::checking {
namespace {

constexpr int onnx_opset = 29;    // of examples, as of the SDK's rules
constexpr int64_t free_size = 3;  // of a dimension that an example leaves open, and the length of a sequence

/// Reads an example's operands from left to right.
class Cursor {
 public:
  explicit Cursor(std::string_view chars) : rest_(chars) {}

  bool at_end() { return skip_spaces().empty(); }
  bool take(std::string_view token) {
    const bool is_next = skip_spaces().starts_with(token);
    if (is_next) rest_.remove_prefix(token.size());
    return is_next;
  }
  void expect(std::string_view token) { require(take(token), "expected '", token, "' at '", rest_, "'"); }

  double number() {
    // "0..4" is two numbers.
    const std::string_view digits = skip_spaces().substr(0, rest_.find(".."));
    double value = 0;
    const auto [stop, failure] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    require(failure == std::errc(), "expected a number at '", rest_, "'");
    rest_.remove_prefix(stop - digits.data());
    return value;
  }

  std::vector<double> numbers_until(std::string_view close) {
    std::vector<double> items;
    for (; !take(close); take(",")) items.push_back(number());
    return items;
  }

  /// Takes the bracket that opens a shape, and the element type before it if there is one.
  std::optional<DType> open_shape() {
    for (const DType dtype : any_or_string.members()) {
      if (take(to_text(dtype) + "[")) return dtype;
    }
    expect("[");
    return std::nullopt;
  }

 private:
  std::string_view skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
    return rest_;
  }

  std::string_view rest_;
};

bool picks_kernel(const OpInfo& op, const Parameter& parameter) {
  return op.type_variables.empty() ? &parameter == op.inputs.data()
                                   : parameter.type_variable == op.type_variables[0].first;
}

DType default_type(const OpInfo& op, const Parameter& parameter, DType tried) {
  const bool follows = picks_kernel(op, parameter) || floats.contains(tried);
  for (const DType dtype : {follows ? tried : DType::float32, DType::float32, DType::int64}) {
    if (parameter.types.contains(dtype)) return dtype;
  }
  return parameter.types.members().at(0);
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

struct Operand {
  ValueInfo declared;  ///< without a name if it is absent, and with data if its elements are listed
  Tensor fed;          ///< for any other
};

Operand read_operand(Cursor& cursor, const Parameter& parameter, DType dtype, Random& random) {
  if (cursor.take("_")) return {};
  dtype = cursor.open_shape().value_or(dtype);
  const std::vector<double> sizes = cursor.numbers_until("]");
  const Shape shape(sizes.begin(), sizes.end());
  if (cursor.take("{")) {
    const Tensor listed(dtype, shape);
    const std::vector<double> items = cursor.numbers_until("}");
    require(std::ssize(items) == listed.count(), items.size(), " elements do not fill the shape ", shape);
    require(!unsigned_ints.contains(dtype) || std::ranges::all_of(items, [](double item) { return item >= 0; }),
            "a negative number does not fit ", dtype);
    store_as(dtype, items.data(), listed.count(), listed.raw());
    return {{parameter.name, listed}};
  }
  double low = floats.contains(dtype) ? -1 : 0;
  double high = 1;
  if (cursor.take("in")) {
    low = cursor.number();
    cursor.expect("..");
    high = cursor.number();
  }
  std::vector<Tensor> items(parameter.has(TENON_PARAM_SEQUENCE) ? free_size : 1);
  for (Tensor& item : items) item = random_tensor(dtype, shape, random, low, high);
  Tensor type = Tensor::of_type(dtype, unknown_dims(shape.size()));
  if (parameter.has(TENON_PARAM_SEQUENCE)) type.set_kind(TENON_SEQUENCE, 0);
  return {{parameter.name, type}, type.is_sequence() ? Tensor::sequence(dtype, items) : items[0]};
}

size_t required_outputs(const OpInfo& op) {
  const auto is_optional = [](const Parameter& output) { return output.has(TENON_PARAM_OPTIONAL); };
  const size_t required = std::ranges::find_if(op.outputs, is_optional) - op.outputs.begin();
  return std::min(op.outputs.size(), std::max<size_t>(required, 1));
}

Sample node_sample(const OpInfo& op, const std::string& example, DType dtype, Random& random) {
  const size_t bracket = std::min(example.find('<'), example.size());
  std::optional<Model> attributes;
  if (bracket < example.size()) attributes = parse_graph(op, "() => () { y = Op " + example.substr(bracket) + " () }");

  Cursor cursor(std::string_view(example).substr(0, bracket));
  size_t outputs = required_outputs(op);
  std::vector<ValueInfo> operands;
  std::vector<Tensor> inputs;
  std::vector<bool> is_setting;
  std::vector<DType> types;
  for (; !cursor.at_end(); cursor.take(",")) {
    if (cursor.take("->")) {
      outputs = static_cast<size_t>(std::clamp(cursor.number(), 0.0, 1000.0));
      continue;
    }
    require(!op.inputs.empty(), "the op has no input");
    const Parameter& parameter = op.input(operands.size());
    const auto [declared, fed] = read_operand(cursor, parameter, default_type(op, parameter, dtype), random);
    operands.push_back(declared);
    if (declared.name.empty()) continue;
    if (std::ranges::count(types, declared.type.dtype()) == 0) types.push_back(declared.type.dtype());
    if (fed.dtype() == DType::undefined) continue;
    inputs.push_back(fed);
    is_setting.push_back(parameter.has(TENON_PARAM_SETTING));
  }
  const std::string label = types.empty() ? example : text(example, " (", join(types), ")");
  return {label, model_of_op(op, operands, outputs, attributes), inputs, is_setting};
}

}  // namespace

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
  return example.starts_with('(') ? graph_sample(op, example, random) : node_sample(op, example, dtype, random);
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
