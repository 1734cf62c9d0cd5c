// Elementwise ops, chains of them, casts and dropout.
#include "plugins/common/chains.hpp"
#include "plugins/gpu/launch.hpp"

namespace tenon::gpu {
namespace {

struct Entry {
  const char* op_type;
  int op;
  TypeSet types;
  int arity = 1;
};

// The types are those that the CPU has kernels for too, since it folds constants and shape arithmetic.
constexpr TypeSet ring = computed_types | DType::int32;
constexpr Entry entries[] = {
    {"Where", op_where, computed_types | DType::int32 | DType::boolean, 3},
    {"Clip", op_clip, computed_types, 3},
    {"Add", op_add, ring, 2},
    {"Sub", op_sub, ring, 2},
    {"Mul", op_mul, ring, 2},
    {"Div", op_div, computed_types, 2},
    {"Min", op_min, computed_types, 2},
    {"Max", op_max, computed_types, 2},
    {"Neg", op_neg, ring},
    {"Abs", op_abs, computed_types},
    {"Sign", op_sign, computed_types},
    {"Relu", op_relu, computed_types},
    {"Equal", op_equal, computed_types | DType::boolean, 2},
    {"Less", op_less, computed_types, 2},
    {"Greater", op_greater, computed_types, 2},
    {"LessOrEqual", op_less_or_equal, computed_types, 2},
    {"GreaterOrEqual", op_greater_or_equal, computed_types, 2},
    {"And", op_and, DType::boolean, 2},
    {"Or", op_or, DType::boolean, 2},
    {"Xor", op_xor, DType::boolean, 2},
    {"Not", op_not, DType::boolean},
    {"Pow", op_pow, reals, 2},
    {"Reciprocal", op_reciprocal, reals},
    {"Sqrt", op_sqrt, reals},
    {"Exp", op_exp, reals},
    {"Log", op_log, reals},
    {"Erf", op_erf, reals},
    {"Sin", op_sin, reals},
    {"Cos", op_cos, reals},
    {"Floor", op_floor, reals},
    {"Ceil", op_ceil, reals},
    {"Round", op_round, reals},
    {"IsNaN", op_is_nan, reals},
    {"IsInf", op_is_inf, reals},
    {"Sigmoid", op_sigmoid, reals},
    {"Tanh", op_tanh, reals},
    {"Softplus", op_softplus, reals},
    {"Swish", op_swish, reals},
    {"Gelu", op_gelu, reals},
    {"ai.tenon.GeluSlope", op_gelu_slope, DType::float32},
    {"Elu", op_elu, reals},
    {"LeakyRelu", op_leaky_relu, reals},
    {"PRelu", op_prelu, reals, 2},
    {"HardSigmoid", op_hard_sigmoid, reals},
    {"HardSwish", op_hard_swish, reals},
};

std::array<double, 2> read_parameters(const AttributeReader& node) {
  if (node.has_attribute("approximate")) return {node.attribute<std::string_view>("approximate") == "tanh" ? 1.0 : 0};
  if (node.has_attribute("detect_negative")) {
    return {node.attribute<bool>("detect_negative") ? 1.0 : 0, node.attribute<bool>("detect_positive") ? 1.0 : 0};
  }
  return {node.attribute_or("alpha", 0.0), node.attribute_or("beta", 0.0)};
}

Formula read_formula(const Prepare& p, int op) {
  const auto [alpha, beta] = read_parameters(p);
  Formula formula{.op = op, .output_type = static_cast<int>(p.output(0).dtype()), .alpha = alpha, .beta = beta};
  for (int i = 0; i < p.input_count(); ++i) formula.input_types[i] = static_cast<int>(p.input(i).dtype());
  return formula;
}

/// Of the three inputs from `first` on, as they broadcast to the output.
Layout broadcast_layout(const Prepare& p, int first) {
  const Shape shape = p.output(0).shape();
  const auto strides = [&](int i) {
    const bool varies = p.input(i) && p.input(i).count() > 1;
    return broadcast_strides(varies ? p.input(i).shape() : Shape(), shape);
  };
  return make_layout(shape, {strides(first), strides(first + 1), strides(first + 2)});
}

void allow_in_place(const Prepare& p) {
  for (int i = 0; i < p.input_count(); ++i) {
    if (p.input(i).dtype() == p.output(0).dtype() && p.input(i).count() == p.output(0).count()) p.may_overwrite(0, i);
  }
}

Run prepare_elementwise(Prepare& p, int op) {
  allow_in_place(p);
  const Layout layout = broadcast_layout(p, 0);
  const Kernel kernel(p, "elementwise", computed_as(p.input(p.input_count() - 1).dtype()));
  return [=, formula = read_formula(p, op)](Call& call) {
    kernel.items(layout.count, {layout, formula, call.input(0), call.input(1), call.input(2), call.output(0)});
  };
}

/// Null if a chain cannot hold the op. It would give IsInf other parameters than the kernel takes.
const Entry* find_link(const std::string& name) {
  const Entry* found = std::find_if(std::begin(entries), std::end(entries), [&](auto& e) { return e.op_type == name; });
  return found != std::end(entries) && found->op != op_is_inf ? found : nullptr;
}

constexpr ChainFusion::Kernel chain_kernel = {
    .max_links = CHAIN_LINKS,
    .max_inputs = CHAIN_INPUTS,
    .has_op = [](const std::string& name) { return find_link(name) != nullptr; },
    .parameters = [](const Node& link) { return read_parameters(link); }};

bool fits_chain_kernel(const Node& node) {
  const auto ops = node.attribute<Strings>("ops");
  return node.input_count() <= CHAIN_INPUTS && ops.size() <= CHAIN_LINKS &&
         std::all_of(ops.begin(), ops.end(), chain_kernel.has_op);
}

/// The shape rule has checked the operands.
Chain read_chain(const Prepare& p) {
  const auto operands = p.attribute<Ints>("operands");
  const auto parameters = p.attribute<Floats>("parameters");
  Chain chain{.inputs = p.input_count(), .output_type = static_cast<int>(p.output(0).dtype())};
  for (int i = 0; i < p.input_count(); ++i) chain.input_types[i] = static_cast<int>(p.input(i).dtype());
  auto operand = operands.begin();
  auto parameter = parameters.begin();
  for (const std::string& name : p.attribute<Strings>("ops")) {
    const Entry& entry = *find_link(name);
    Link& link = chain.links[chain.length++];
    link.op = entry.op;
    for (int k = 0; k < entry.arity; ++k) link.operands[k] = static_cast<int>(*operand++);
    link.alpha = static_cast<float>(*parameter++);
    link.beta = static_cast<float>(*parameter++);
  }
  return chain;
}

Run prepare_chain(Prepare& p) {
  allow_in_place(p);
  const Layout first = broadcast_layout(p, 0);
  const Layout second = broadcast_layout(p, 3);
  return [=, chain = read_chain(p), kernel = Kernel(p, "chain")](Call& call) {
    kernel.items(first.count, {first, second, chain, call.input(0), call.input(1), call.input(2), call.input(3),
                               call.input(4), call.input(5), call.output(0)});
  };
}

/// The kernel reaches the 16-bit floats through float32, which would round wider types twice.
bool casts_exactly(const Node& node) {
  const auto to = node.attribute<DType>("to");
  const DType from = node.input(0).dtype();
  return convertible_types.contains(to) && (!halves.contains(to) || from == DType::float32 || bits_of(from) <= 16);
}

Run prepare_dropout(Prepare& p) {
  return [kernel = Kernel(p, "dropout", p.input(0).dtype())](Call& call) {
    const bool training = call.input(2) && call.input(2).scalar<bool>();
    const double ratio = !training ? 0 : call.input(1) ? call.input(1).scalar<double>() : 0.5;
    require(ratio >= 0 && ratio < 1, "ratio is ", ratio, ", but must be in [0, 1)");
    const auto seed = bit_cast<int64_t>(static_cast<double>(call.attribute_or<int64_t>("seed", 0)));
    const auto threshold = static_cast<uint64_t>(ratio * 0x1p64);
    const int64_t count = call.input(0).count();
    kernel.items(count, {count, call.random_key(), seed, threshold, 1 / (1 - ratio), call.input(0), call.output(0),
                         call.output(1)});
  };
}

}  // namespace

TENON_OPS(pack) {
  pack.relies_on("math");
  for (const Entry& entry : entries) {
    add_kernel(pack, entry.op_type, entry.types, [op = entry.op](Prepare& p) { return prepare_elementwise(p, op); });
  }
  add_kernel(
      pack, "Cast", convertible_types, [](Prepare& p) { return prepare_elementwise(p, op_cast); }, {}, casts_exactly);
  add_kernel(pack, "Dropout", reals, prepare_dropout, {1, 2});
  add_kernel(pack, "ai.tenon.Chain", DType::float32 | DType::boolean, prepare_chain, {}, fits_chain_kernel);
  pack.rewrite("elementwise chains", "*", chain_stage, ChainFusion(chain_kernel));
}

}  // namespace tenon::gpu
